"""out = x @ weights.T: how it is cut into pieces for the threads, and a piece into the tiles of `tiles.py`."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from workbench.backends.numba.quants import unpacker
from workbench.backends.numba.simd import LANES, TARGET
from workbench.backends.numba.targets import Tile
from workbench.backends.numba.tasks import task
from workbench.backends.numba.tiles import float_tile, quantised_tile
from workbench.backends.protocol import Ints
from workbench.jit import named
from workbench.model.formats import FORMATS, LOW_BIT, Format, Type

STREAMS = 4  # panels that a one-token tile reads at once: several streams keep more memory requests in flight
AHEAD = 4096  # bytes, over all streams, between the weights in use and those being asked for
BAND_ROWS = 192  # at most, so that a piece's activations stay in the core's own cache; a multiple of every tile
MANY_ROWS = 64  # from here on, memory keeps up without being asked ahead
PIECE_WORK = 1 << 17  # at least, in rows × bytes of weights: starting a piece costs a wait for memory
PIECES_PER_THREAD = 16  # at most


@register_jitable
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def tall_tile(weights: Format) -> Tile:
    return TARGET.integer_tile if weights.integers else TARGET.float_tile


@functools.lru_cache(64)
def dense_bands(rows: int) -> Ints:
    """A band is (first row, stop, expert): at most BAND_ROWS rows that meet the same weights."""
    return np.array([(first, min(first + BAND_ROWS, rows), 0) for first in range(0, rows, BAND_ROWS)], np.int64)


class Cut(NamedTuple):
    """For each band, the `panels` of one expert or matrix go into `parts`, whose edges are multiples of `unit`."""

    panels: int
    parts: int
    unit: int


def cut(weights: Format, rows: int, panels: int, weight_bytes: int, threads: int, matrices: int = 1) -> Cut:
    """For so many matrices of that size, each of which gets about `rows` rows."""
    unit = tall_tile(weights)[1] if rows >= 4 else 1
    per_thread = matrices * min(rows, BAND_ROWS) * weight_bytes // (threads * PIECE_WORK)
    parts = ceil_div(threads * max(1, min(per_thread, PIECES_PER_THREAD)), matrices)
    return Cut(panels, min(parts, ceil_div(panels, unit)), unit)


@functools.cache
def matmul_kernel(kind: Type) -> Any:
    """The task for one format. It is compiled when a model first needs it."""
    weights = FORMATS[kind]
    make_tile: Any = functools.partial(quantised_tile if weights.integers else float_tile, weights)
    height, width = tall_tile(weights)
    # With many rows, it pays to give each low-bit integer a byte of its own first, once for all of them.
    unpacks = kind in LOW_BIT
    unpack: Any = unpacker(weights) if unpacks else None
    # The fewer rows share a weight, the more a tile waits for memory. So the smaller ones ask for weights early.
    tall = make_tile(height, width, unpacked=True) if unpacks else make_tile(height, width)
    four = make_tile(4, width, panels_ahead=width)
    streams = STREAMS // 2 if weights.has_sub_scales else STREAMS  # a K-quant's panel lies in three arrays
    pair = make_tile(2, streams, ahead=AHEAD // streams)
    single = make_tile(1, streams, ahead=AHEAD // streams)

    def matmul(piece: int, thread: int, matrix: Any, x: Any, target: Any, bands: Any, cut: Any, spare: Any) -> None:
        """Some panels for a band of rows. A panel comes from memory once, and from the cache after that."""
        panels, parts, unit = cut
        band, part = divmod(piece, parts)
        first_row = bands[band, 0]
        stop_row = bands[band, 1]
        rows = stop_row - first_row
        origin = bands[band, 2] * panels  # the experts' panels lie one after another, and all write the same columns
        out, first_column, bias, residual, residual_scale = target
        output = (out, first_column - origin * LANES, bias, residual, residual_scale)
        units = ceil_div(panels, unit) if rows else 0
        first = origin + units * part // parts * unit
        stop = origin + min(units * (part + 1) // parts * unit, panels)
        # The rows go to the tall tile, what is left of them to the tile of four, and then to the small ones.
        after_tall = stop_row - rows % height if rows >= MANY_ROWS else first_row
        after_fours = stop_row - (stop_row - after_tall) % 4

        # A strip is streams panels, `gap` apart.
        if after_fours > first_row:
            gap = 1
            strips = range(first, stop, streams)
        else:  # only memory matters, and it is fastest on long runs: each stream takes its own part of the panels
            gap = ceil_div(stop - first, streams)
            strips = range(first, first + gap, 1)
        for strip in strips:
            for panel in range(strip, min(strip + streams, stop), width):
                for_tall = matrix
                if unpacks:
                    for p in range(width if after_tall > first_row else 0):
                        unpack(matrix[0], min(panel + p, stop - 1), spare[thread], p)
                    for_tall = (spare[thread], matrix[1], matrix[2])
                for row in range(first_row, after_tall, height):
                    tall(for_tall, x, output, row, panel, 1, stop - 1)
                for row in range(after_tall, after_fours, 4):
                    four(matrix, x, output, row, panel, 1, stop - 1)
            if stop_row - after_fours >= 2:
                pair(matrix, x, output, after_fours, strip, gap, stop - 1)
            if (stop_row - after_fours) % 2:
                single(matrix, x, output, stop_row - 1, strip, gap, stop - 1)

    return task(named(matmul, kind.name))
