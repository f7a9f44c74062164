"""The innermost loops of a matmul, for float weights and for quantised ones.

A tile is a few rows of x by a few panels of weights, with all its sums in registers. Each vector of weights that it
loads is used once per row: that reuse is the whole gain of batched prefill.

It differs from the tiles of the track's stage 5 in two ways. A vector's lanes are neighbouring *outputs*, which
`packing.py` calls a panel, and not neighbouring inputs. And for quantised weights, x is rounded to integers too, with
one scale for each block of weights. For one row and one lane, `quantised_tile` is this:

    total = 0.0
    for block in blocks:                      # of 32 inputs, or of 256 in a K-quant
        of_block = 0.0
        for group in block:                   # of 32 or 16 inputs
            exact = -zero * sum(x_quants[group])
            for step in group:                # of 4 or 2 inputs: one instruction
                exact += dot(q[step], x_quants[step])
            of_block += exact * sub_scale[group]
        total += of_block * scale[block] * x_scales[block]
        for group in block:
            total += minimum[block] * sub_minimum[group] * sum(x[group])

Outside the K-quants, a block is one group, and has no sub-scales. The two sums over x are the same for every output,
so `quantise_rows` has worked them out already.

A tile's `place` is (row, panel, gap, last). Its panels lie `gap` apart. Past `last`, the last panel is computed again
and discarded.

A tile also asks memory early for the weights that come `panels_ahead` panels, or `ahead` bytes, later. When several
tiles of rows use the same panels, they take turns at asking, so that memory is busy all the time and not only during
the first tile. A tile's `turn` is (its number among those tiles, their count).
"""

from typing import Any

from workbench.backends.numba.buffers import CACHE_LINE
from workbench.backends.numba.quants import MINIMUM, SCALE, Arithmetic, quant_reader, sub_scale_reader
from workbench.backends.numba.simd import (
    LANES,
    add_halves,
    broadcast,
    dot_bytes_in_halves,
    fma,
    load,
    prefetch,
    registers,
    splat,
    store,
    to_floats,
    unrolled,
)
from workbench.jit import helper, inlined, named
from workbench.model.formats import Format


@helper
def write_sums(sums: Any, height: int, width: int, output: Any, row: int, panel: int, gap: int, last: int) -> None:
    """Add the bias. Unless `residual_scale` is 0, the result is then multiplied by it and added to the residual."""
    out, first_column, bias, residual, residual_scale = output
    for p in range(width):
        own = panel + p * gap
        column = first_column + own * LANES
        for r in range(height if own <= last else 0):
            total = sums[r * width + p]
            if len(bias):
                total = total + load(bias, 0, own * LANES)
            if residual_scale:
                total = fma(total, splat(residual_scale), load(residual, row + r, column))
            store(out, row + r, column, total)


@inlined
def prefetch_output(output: Any, height: int, width: int, row: int, panel: int, gap: int) -> None:
    """A store that misses the cache would hold up all later stores, and so the next tile."""
    out, first_column, _, residual, residual_scale = output
    for r in range(height):
        for p in range(width):
            prefetch(out, row + r, first_column + (panel + p * gap) * LANES)
            if residual_scale:
                prefetch(residual, row + r, first_column + (panel + p * gap) * LANES)


def float_tile(weights: Format, height: int, width: int, panels_ahead: int = 0, ahead: int = 0) -> Any:
    """For F32, F16 and BF16 weights."""
    size = height * width
    values_ahead = ahead // weights.block_bytes

    def tile(matrix: Any, _spare: Any, x: Any, output: Any, place: Any, turn: Any) -> None:
        row, panel, gap, last = place
        next_turn, turns = turn
        values = matrix[0]
        sums = registers(size, splat(0.0))
        w = registers(width, splat(0.0))
        for at in range(size):
            sums[at] = splat(0.0)
        prefetch_output(output, height, width, row, panel, gap)
        for i in range(values.shape[1] // LANES):
            for p in range(width):
                w[p] = load(values, min(panel + p * gap, last), i * LANES)
            if ahead or i == next_turn:
                for p in range(width):
                    prefetch(values, panel + p * gap + panels_ahead, i * LANES + values_ahead)
                next_turn += turns
            for r in range(height):
                activation = broadcast(x, row + r, i)
                for p in range(width):
                    sums[r * width + p] = fma(w[p], activation, sums[r * width + p])
        results = registers(size, splat(0.0))  # a copy in memory, so that `sums` can stay in registers
        for at in range(size):
            results[at] = sums[at]
        write_sums(results, height, width, output, row, panel, gap, last)

    return inlined(named(tile, weights.kind.name, height, width, panels_ahead, ahead))


def integer_adder(weights: Format, height: int, width: int, unpacked: bool) -> Any:
    """`add(quants, x, exact, place, block, group)` adds one group's Σ q × x to each of a tile's `exact` sums."""
    size = height * width
    block_size = weights.block
    group_size = weights.group
    arithmetic = Arithmetic.of(weights)
    dot = arithmetic.dot
    inputs = arithmetic.inputs
    steps = arithmetic.steps
    runs = group_size // inputs // steps
    variant = (weights.kind.name, height, width, unpacked)
    read_quants = quant_reader(weights, unpacked)

    def add_step(step: int, quants: Any, x: Any, sums: Any, place: Any, block: int, group: int) -> None:
        row, panel, gap, last = place
        w = registers(width, splat(0))
        for p in range(width):
            w[p] = read_quants(quants, min(panel + p * gap, last), block, group, step)
        for r in range(height):
            activations = broadcast(x, row + r, block * block_size + group * group_size + step * inputs)
            for p in range(width):
                sums[r * width + p] = dot(w[p], activations, sums[r * width + p])

    add_steps = unrolled(steps, inlined(named(add_step, *variant)))  # so many, from the one that it is given on

    def add_directly(quants: Any, x: Any, exact: Any, place: Any, block: int, group: int) -> None:
        for run in range(runs):
            add_steps(run * steps, quants, x, exact, place, block, group)

    def add_run_in_halves(run: int, quants: Any, x: Any, exact: Any, place: Any, block: int, group: int) -> None:
        halves = registers(size, splat(0))  # two 16-bit sums in each lane
        for at in range(size):
            halves[at] = splat(0)
        add_steps(run * steps, quants, x, halves, place, block, group)
        for at in range(size):
            exact[at] = exact[at] + add_halves(halves[at])

    add_runs = unrolled(runs, inlined(named(add_run_in_halves, *variant)))

    def add_in_halves(quants: Any, x: Any, exact: Any, place: Any, block: int, group: int) -> None:
        add_runs(0, quants, x, exact, place, block, group)

    return inlined(named(add_in_halves if dot is dot_bytes_in_halves else add_directly, *variant))


def prefetcher(weights: Format, width: int, panels_ahead: int, ahead: int) -> Any:
    """`ask(matrix, panel, gap, group)` asks memory for a later group's integers, and for a later block's scales."""
    groups = weights.block // weights.group
    group_bytes = weights.group * weights.bits // 8 * LANES
    count = 1 + weights.has_minimum
    sub_scale_bytes = (1 if weights.has_nibble_sub_scales else count) * LANES
    groups_ahead = ahead // group_bytes

    def ask(matrix: Any, panel: int, gap: int, group: int) -> None:
        for p in range(width):
            later = panel + p * gap + panels_ahead
            for line in range(0, group_bytes, CACHE_LINE):
                prefetch(matrix[0], later, group * group_bytes + line + ahead)
            if groups > 1 and group % 2 == 0:
                prefetch(matrix[1], later, (group + groups_ahead) // groups * count * LANES)
                prefetch(matrix[2], later, (group + groups_ahead) * sub_scale_bytes)

    return inlined(named(ask, weights.kind.name, width, panels_ahead, ahead))


def quantised_tile(
    weights: Format, height: int, width: int, panels_ahead: int = 0, ahead: int = 0, unpacked: bool = False
) -> Any:
    """For every quantised format. With `unpacked`, it reads the integers that `unpacker` has put in `spare`."""
    size = height * width
    groups = weights.block // weights.group  # in a block
    has_minimum = weights.has_minimum
    count = 1 + has_minimum
    zero = Arithmetic.of(weights).zero
    add_integers = integer_adder(weights, height, width, unpacked)
    read_sub_scale = sub_scale_reader(weights)
    ask_ahead = prefetcher(weights, width, panels_ahead, ahead)

    def tile(matrix: Any, spare: Any, x: Any, output: Any, place: Any, turn: Any) -> None:
        row, panel, gap, last = place
        next_turn, turns = turn
        _, scales, sub_scales = matrix
        quants = spare if unpacked else matrix[0]
        x_quants, x_scales, x_offsets, x_sums = x  # the offsets are −zero × Σ x
        place = (row, 0, 1, width - 1) if unpacked else place
        sums = registers(size, splat(0.0))
        of_block = registers(size, splat(0.0))
        exact = registers(size, splat(0))
        for at in range(size):
            sums[at] = splat(0.0)
        prefetch_output(output, height, width, row, panel, gap)
        for block in range(scales.shape[1] // (count * LANES)):
            for at in range(size):
                of_block[at] = splat(0.0)
            for member in range(groups):
                group = block * groups + member
                if ahead or group == next_turn:
                    ask_ahead(matrix, panel, gap, group)
                    next_turn += turns

                # The integers: Σ q × x − zero × Σ x.
                for r in range(height):
                    for p in range(width):
                        exact[r * width + p] = broadcast(x_offsets, row + r, group) if zero else splat(0)
                add_integers(quants, x_quants, exact, place, block, member)

                # The group's sub-scale.
                for p in range(width):
                    sub_scale = read_sub_scale(sub_scales, min(panel + p * gap, last), group, SCALE)
                    for r in range(height):
                        at = r * width + p
                        floats = to_floats(exact[at])
                        of_block[at] = fma(floats, sub_scale, of_block[at]) if groups > 1 else floats

            # The block's scales, and its groups' minimums.
            for p in range(width):
                w_scale = load(scales, min(panel + p * gap, last), (block * count + SCALE) * LANES)
                for r in range(height):
                    at = r * width + p
                    sums[at] = fma(of_block[at], w_scale * broadcast(x_scales, row + r, block), sums[at])
            for member in range(groups if has_minimum else 0):
                group = block * groups + member
                for p in range(width):
                    own = min(panel + p * gap, last)
                    minimum = load(scales, own, (block * count + MINIMUM) * LANES)
                    minimum = minimum * read_sub_scale(sub_scales, own, group, MINIMUM)
                    for r in range(height):
                        sums[r * width + p] = fma(minimum, broadcast(x_sums, row + r, group), sums[r * width + p])
        results = registers(size, splat(0.0))  # a copy in memory, so that `sums` can stay in registers
        for at in range(size):
            results[at] = sums[at]
        write_sums(results, height, width, output, row, panel, gap, last)

    # As a call, a tile would get some 90 words of arguments, which takes a tenth of its time.
    return inlined(named(tile, weights.kind.name, height, width, panels_ahead, ahead, unpacked))
