"""The work on one row of activations just before a matmul: normalise or gate it, then quantise it."""

import math
from typing import Any

import numpy as np

from workbench.backends.numba.simd import (
    LANES,
    TARGET,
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
    to_floats,
    to_nearest_ints,
)
from workbench.jit import cached, helper, inlined
from workbench.model.tensors import Q8_BLOCK

PLAIN, NORM, SWIGLU = range(3)
Q8_OFFSET = TARGET.q8_offset
EXP_LIMIT = 87.0  # float32 ends at about e⁸⁸


@inlined
def exp(x: Any) -> Any:
    """eˣ = 2ⁿ · eʳ, with r small enough for seven terms of its series. Very negative x gives exactly 0."""
    low = splat(-EXP_LIMIT)
    high = splat(EXP_LIMIT)
    bounded = if_less(x, low, low, if_less(high, x, high, x))
    n = to_nearest_ints(bounded * splat(1 / math.log(2)))
    # ln 2 comes in two parts, the first short enough that its product is exact.
    r = fma(to_floats(n), splat(0.693359375 - math.log(2)), fma(to_floats(n), splat(-0.693359375), bounded))
    series = fma(fma(fma(splat(1 / 720), r, splat(1 / 120)), r, splat(1 / 24)), r, splat(1 / 6))
    series = fma(fma(fma(series, r, splat(1 / 2)), r, splat(1.0)), r, splat(1.0))
    return if_less(x, low, splat(0.0), series * power_of_two(n))


@helper
def transform(pre_op: int, x: Any, weight: Any, eps: float, row: int, width: int, out: Any) -> None:
    """out[row] = x[row] as it is, normalised, or gated."""
    if pre_op == NORM:
        squares = splat(0.0)
        for i in range(0, width, LANES):
            values = if_less(lane_numbers(), splat(float(width - i)), load(x, row, i), splat(0.0))  # 0 past the end
            squares = fma(values, values, squares)
        scale = splat(1 / np.sqrt(first_lane(sum_of_lanes(squares)) / width + eps))
        for i in range(0, width, LANES):
            store(out, row, i, load(x, row, i) * scale * load(weight, 0, i))
    elif pre_op == SWIGLU:
        for i in range(0, width, LANES):
            gate = load(x, row, i)
            up = load(x, row, width + i)
            store(out, row, i, gate / (splat(1.0) + exp(splat(0.0) - gate)) * up)
    else:
        for i in range(0, width, LANES):
            store(out, row, i, load(x, row, i))


@cached(TARGET.name)
def transform_rows(pre_op: int, x: Any, weight: Any, eps: float, rows: int, width: int, out: Any) -> None:
    """The same without a matmul after it."""
    for row in range(rows):
        transform(pre_op, x, weight, eps, row, width, out)


@helper
def quantise(x: Any, row: int, width: int, quants: Any, scales: Any, offsets: Any) -> None:
    """Round each block of 32 values to integers in [-127, 127] times one scale, as Q8_0 does to weights."""
    for block in range(width // Q8_BLOCK):
        largest = splat(0.0)
        for v in range(Q8_BLOCK // LANES):
            largest = larger_magnitude(largest, load(x, row, block * Q8_BLOCK + v * LANES))
        # The second term is 0, or NaN if any lane is: a broken activation must reach the logits.
        scale = (max_of_lanes(largest) + sum_of_lanes(largest * splat(0.0))) * splat(1 / 127)
        inverse = if_less(splat(1e-35), scale, splat(1.0) / scale, splat(0.0))
        total = splat(0)
        for v in range(Q8_BLOCK // LANES):
            rounded = to_nearest_ints(load(x, row, block * Q8_BLOCK + v * LANES) * inverse)
            store(quants, row, block * Q8_BLOCK + v * LANES, rounded)
            total = total + rounded
        scales[row, block] = first_lane(scale)
        offsets[row, block] = -Q8_OFFSET * first_lane(sum_of_lanes(total))  # cancels the weights' offset
