"""The work on single rows of activations: normalise or gate them, quantise them for a matmul, add them."""

import math
from typing import Any

import numpy as np

from workbench.backends.numba.simd import (
    LANES,
    ROUNDER,
    first_lane,
    fma,
    if_less,
    lane_numbers,
    larger_magnitude,
    load,
    max_of_lanes,
    power_of_two,
    splat,
    store,
    sum_of_lanes,
    to_nearest_ints,
)
from workbench.backends.numba.tasks import rows_of, task
from workbench.jit import helper, inlined

PLAIN, NORM, SWIGLU, GEGLU = range(4)
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # gelu(x) is x × sigmoid(this × (x + GELU_CUBE × x³))
GELU_CUBE = 0.044715
LOG2_E = 1 / math.log(2)
SERIES = tuple(math.log(2) ** n / math.factorial(n) for n in range(7))  # of 2ʳ


@inlined
def exp2(x: Any) -> Any:
    """2ˣ = 2ⁿ · 2ʳ for x < 127, with r small enough for seven terms of its series. From −127 down it is exactly 0."""
    bounded = if_less(x, splat(-127.0), splat(-127.0), x)
    n = to_nearest_ints(bounded)
    r = bounded - (bounded + splat(ROUNDER) - splat(ROUNDER))
    series = fma(fma(fma(splat(SERIES[6]), r, splat(SERIES[5])), r, splat(SERIES[4])), r, splat(SERIES[3]))
    series = fma(fma(fma(series, r, splat(SERIES[2])), r, splat(SERIES[1])), r, splat(SERIES[0]))
    return series * power_of_two(n)


@inlined
def load_some(array: Any, row: int, column: int, count: int) -> Any:
    """A vector whose lanes past the first `count` are 0."""
    return if_less(lane_numbers(), splat(float(count)), load(array, row, column), splat(0.0))


@inlined
def rms_scale(x: Any, row: int, start: int, width: int, eps: float) -> Any:
    """1 / sqrt(mean(x²) + eps) of `width` values, in every lane."""
    squares = splat(0.0)
    for i in range(0, width, LANES):
        values = load_some(x, row, start + i, width - i)
        squares = fma(values, values, squares)
    return splat(1 / np.sqrt(first_lane(sum_of_lanes(squares)) / width + eps))


@helper
def transform(source: Any, row: int, out: Any, out_row: int) -> None:
    """One row as it is, normalised, or gated. If there are `picks`, they say which row of x that is."""
    pre_op, x, picks, weight, eps, width = source
    row = picks[row] if len(picks) else row
    if pre_op == NORM:
        scale = rms_scale(x, row, 0, width, eps)
        for i in range(0, width, LANES):
            store(out, out_row, i, load(x, row, i) * scale * load(weight, 0, i))
    elif pre_op != PLAIN:
        for i in range(0, width, LANES):
            gate = load(x, row, i)
            up = load(x, row, width + i)
            exponent = gate * splat(-LOG2_E)
            if pre_op == GEGLU:
                exponent = exponent * fma(gate * gate, splat(GELU_SLOPE * GELU_CUBE), splat(GELU_SLOPE))
            exponent = if_less(splat(126.0), exponent, splat(126.0), exponent)
            store(out, out_row, i, gate / (splat(1.0) + exp2(exponent)) * up)
    else:
        for i in range(0, width, LANES):
            store(out, out_row, i, load(x, row, i))


@task
def transform_rows(piece: int, _thread: int, source: Any, rows: int, out: Any) -> None:
    for row in rows_of(piece, rows):
        transform(source, row, out, row)


@inlined
def scale_and_inverse(largest: Any) -> tuple[Any, Any]:
    """The scale at which the largest of these magnitudes is 127, and what to multiply by to get there."""
    # The second term is 0, or NaN if any lane is: a broken activation must reach the logits.
    scale = (max_of_lanes(largest) + sum_of_lanes(largest * splat(0.0))) * splat(1 / 127)
    return scale, if_less(splat(1e-35), scale, splat(1.0) / scale, splat(0.0))


@task
def quantise_rows(piece: int, thread: int, source: Any, rows: int, sizes: Any, spare: Any, out: Any) -> None:
    """Transform each row, and round each block of it to integers in [-127, 127] times one scale.

    The blocks and groups are as long as those of the weights. Each group also gets its sum, in the two forms that a
    tile needs: −zero × the sum of its integers, and the sum of its rounded values.
    """
    quants, scales, offsets, sums = out
    block_size, group_size, zero = sizes
    groups = block_size // group_size
    for row in rows_of(piece, rows):
        transform(source, row, spare, thread)
        for block in range(source[-1] // block_size):
            largest = splat(0.0)
            for i in range(block * block_size, (block + 1) * block_size, LANES):
                largest = larger_magnitude(largest, load(spare, thread, i))
            scale, inverse = scale_and_inverse(largest)
            scales[row, block] = first_lane(scale)
            for group in range(block * groups, (block + 1) * groups):
                totals = splat(0)
                for i in range(group * group_size, (group + 1) * group_size, LANES):
                    rounded = to_nearest_ints(load(spare, thread, i) * inverse)
                    store(quants, row, i, rounded)
                    totals = totals + rounded
                total = first_lane(sum_of_lanes(totals))
                offsets[row, group] = -zero * total
                sums[row, group] = first_lane(scale) * np.float32(total)


@task
def add_rows(piece: int, _thread: int, x: Any, y: Any, scale: float, rows: int, width: int, out: Any) -> None:
    for row in rows_of(piece, rows):
        for i in range(0, width, LANES):
            store(out, row, i, fma(load(y, row, i), splat(scale), load(x, row, i)))


@task
def pick_rows(piece: int, _thread: int, x: Any, wanted: Any, width: int, out: Any) -> None:
    for row in rows_of(piece, len(wanted)):
        for i in range(0, width, LANES):
            store(out, row, i, load(x, wanted[row], i))
