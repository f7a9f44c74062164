"""out = x @ weights.T, tile by tile.

A tile is a few tokens by a few panels, with all its sums in registers. Each vector of weights that
it loads is used once per token: that reuse is the whole gain of batched prefill.
"""

from collections.abc import Callable
from typing import Any

from numba import int64, prange

from workbench.backends.numba.rowwise import quantise, transform
from workbench.backends.numba.simd import (
    GROUP,
    LANES,
    TARGET,
    broadcast,
    dot,
    fma,
    load,
    load_quants,
    prefetch,
    registers,
    splat,
    store,
    to_floats,
)
from workbench.backends.numba.targets import Tile
from workbench.jit import cached, helper, inlined
from workbench.model.tensors import Q8_BLOCK

STREAMS = 4  # panels that a one-token tile reads at once: several streams keep more memory requests in flight
MANY_ROWS = 64  # from here on, memory keeps up without being asked ahead
AHEAD = 1024  # weights between the one in use and the one being asked for
FEW_ROWS = 4  # up to here, waking the threads would cost more than preparing the rows


def _named(function: Any, *constants: int) -> Any:
    """Machine code is linked by name, so each shape needs its own."""
    function.__qualname__ = "_".join(map(str, (function.__qualname__, *constants)))
    return function


@inlined
def write_sum(out: Any, row: int, panel: int, total: Any, bias: Any, add: float) -> None:
    """With an `add` other than 0, the result is multiplied by it and added to what `out` holds."""
    if len(bias):
        total = total + load(bias, 0, panel * LANES)
    store(out, row, panel * LANES, fma(total, splat(add), load(out, row, panel * LANES)) if add else total)


@helper
def copy_rows(source: Any, out: Any, first: int, stop: int, panels: int) -> None:
    for row in range(first, stop):
        for panel in range(panels):
            store(out, row, panel * LANES, load(source, row, panel * LANES))


def float_tile(height: int, width: int, panels_ahead: int = 0, ahead: int = 0) -> Any:
    """The tile for F32, F16 and BF16 weights. Its panels lie `gap` apart.

    Past `last`, the last panel is computed again and discarded.
    """

    def tile(weights: Any, x: Any, out: Any, row: int, panel: int, gap: int, last: int, add: float) -> None:
        values = weights[0]
        inputs = x[0]
        sums = registers(size, splat(0.0))
        w = registers(width, splat(0.0))
        for at in range(size):
            sums[at] = splat(0.0)
        for i in range(values.shape[1] // LANES):
            for p in range(width):
                w[p] = load(values, min(panel + p * gap, last), i * LANES)
                if panels_ahead or ahead:
                    prefetch(values, panel + p * gap + panels_ahead, i * LANES + ahead)
            for r in range(height):
                activation = broadcast(inputs, row + r, i)
                for p in range(width):
                    sums[r * width + p] = fma(w[p], activation, sums[r * width + p])
        for at in range(size):
            if panel + at % width * gap <= last:
                write_sum(out, row + at // width, panel + at % width * gap, sums[at], weights[2], add)

    size = height * width
    return helper(_named(tile, height, width, panels_ahead, ahead))


def q8_tile(height: int, width: int, panels_ahead: int = 0, ahead: int = 0) -> Any:
    """The tile for Q8_0: exact integer sums within a block, then one multiplication by the two scales."""

    def tile(weights: Any, x: Any, out: Any, row: int, panel: int, gap: int, last: int, add: float) -> None:
        values, scales, _ = weights
        _, quants, x_scales, offsets = x
        sums = registers(size, splat(0.0))
        exact = registers(size, splat(0))
        w = registers(width, splat(0))
        for at in range(size):
            sums[at] = splat(0.0)
        for block in range(scales.shape[1] // LANES):
            for at in range(size):
                exact[at] = broadcast(offsets, row + at // width, block) if offset else splat(0)
            for step in range(Q8_BLOCK // GROUP):
                i = block * Q8_BLOCK + step * GROUP
                for p in range(width):
                    w[p] = load_quants(values, min(panel + p * gap, last), i * LANES)
                    if panels_ahead or ahead:
                        prefetch(values, panel + p * gap + panels_ahead, i * LANES + ahead)
                for r in range(height):
                    activations = broadcast(quants, row + r, i)
                    for p in range(width):
                        exact[r * width + p] = dot(w[p], activations, exact[r * width + p])
            for p in range(width):
                w_scale = load(scales, min(panel + p * gap, last), block * LANES)
                for r in range(height):
                    scale = w_scale * broadcast(x_scales, row + r, block)
                    sums[r * width + p] = fma(to_floats(exact[r * width + p]), scale, sums[r * width + p])
        for at in range(size):
            if panel + at % width * gap <= last:
                write_sum(out, row + at // width, panel + at % width * gap, sums[at], weights[2], add)

    size = height * width
    offset = TARGET.q8_offset
    return helper(_named(tile, height, width, panels_ahead, ahead))


def _matmul(make_tile: Callable[..., Any], shape: Tile, quantised: bool) -> Any:
    height, width = shape
    # The fewer rows share a weight, the more a tile waits for memory. So the smaller ones ask for weights early.
    tall = make_tile(height, width)
    four = make_tile(4, width, panels_ahead=width)
    pair = make_tile(2, STREAMS, ahead=AHEAD)
    single = make_tile(1, STREAMS, ahead=AHEAD)

    def prepare(pre_op: int, source: Any, norm: Any, eps: float, x: Any, first: int, stop: int, inputs: int) -> None:
        for row in range(first, stop):
            transform(pre_op, source, norm, eps, row, inputs, x[0])
            if quantised:
                quantise(x[0], row, inputs, x[1], x[2], x[3])

    def multiply(weights: Any, x: Any, out: Any, rows: int, first: int, stop: int, add: float) -> None:
        """Panels [first, stop) for all rows. A panel comes from memory once, and from the cache after that."""
        after_tall = rows - rows % height if rows >= MANY_ROWS else 0
        after_fours = rows - (rows - after_tall) % 4
        # Memory is fastest on long runs. So with only the small tiles, each stream takes its own part of the panels.
        gap = 1 if after_fours else max(1, -((first - stop) // STREAMS))
        for strip in range(first, stop, STREAMS) if after_fours else range(first, min(first + gap, stop), 1):
            for panel in range(strip, min(strip + STREAMS, stop), width):
                for row in range(0, after_tall, height):
                    tall(weights, x, out, row, panel, 1, stop - 1, add)
                for row in range(after_tall, after_fours, 4):
                    four(weights, x, out, row, panel, 1, stop - 1, add)
            if rows - after_fours >= 2:
                pair(weights, x, out, after_fours, strip, gap, stop - 1, add)
            if (rows - after_fours) % 2:
                single(weights, x, out, rows - 1, strip, gap, stop - 1, add)

    for function in (prepare, multiply):
        function.__qualname__ += make_tile.__name__
    prepare = helper(prepare)
    multiply = helper(multiply)

    def matmul(
        pre_op: int,
        source: Any,
        norm: Any,
        eps: float,
        x: Any,
        weights: Any,
        out: Any,
        rows: int,
        residual: Any,
        add: float,
        threads: int,
    ) -> None:
        """Prepare `source` into the scratch arrays `x`, then give each thread a share of the panels.

        With an `add` other than 0, `out` becomes residual + add × the product.
        """
        panels = weights[0].shape[0]
        inputs = weights[0].shape[1] // LANES
        residual_panels = panels if add else 0
        if rows <= FEW_ROWS:
            prepare(pre_op, source, norm, eps, x, 0, rows, inputs)
            copy_rows(residual, out, 0, rows, residual_panels)
        else:
            for t in prange(threads):
                first = rows * int64(t) // threads
                stop = rows * (int64(t) + 1) // threads
                prepare(pre_op, source, norm, eps, x, first, stop, inputs)
                copy_rows(residual, out, first, stop, residual_panels)
        for t in prange(threads):
            thread = int64(t)
            multiply(weights, x, out, rows, panels * thread // threads, panels * (thread + 1) // threads, add)

    matmul.__qualname__ = f"matmul_{make_tile.__name__}"
    return cached(TARGET.name, parallel=True)(matmul)


matmul_floats = _matmul(float_tile, TARGET.float_tile, quantised=False)
matmul_q8 = _matmul(q8_tile, TARGET.q8_tile, quantised=True)
