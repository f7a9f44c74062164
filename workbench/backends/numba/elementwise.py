"""Small kernels of the newer kinds of layer, in which each row stands alone. `protocol.py` says what each computes."""

import math
from typing import Any

import numpy as np

from workbench.backends.numba.rowwise import GELU_CUBE, GELU_SLOPE, LOG2_E, exp2, load_some
from workbench.backends.numba.simd import (
    LANES,
    broadcast,
    first_lane,
    fma,
    if_less,
    lane_numbers,
    load,
    splat,
    store,
    sum_of_lanes,
)
from workbench.backends.numba.tasks import rows_of, task
from workbench.jit import inlined

ACTIVATIONS = ("none", "sigmoid", "silu", "gelu")
NONE, SIGMOID, SILU, GELU = range(4)
CAPPED_PIECE = 8192  # logits


@inlined
def sigmoid(x: Any) -> Any:
    exponent = x * splat(-LOG2_E)
    return splat(1.0) / (splat(1.0) + exp2(if_less(splat(126.0), exponent, splat(126.0), exponent)))


@inlined
def activated(x: Any, activation: int) -> Any:
    if activation == SIGMOID:
        return sigmoid(x)
    if activation == SILU:
        return x * sigmoid(x)
    if activation == GELU:
        return x * sigmoid(x * fma(x * x, splat(GELU_SLOPE * GELU_CUBE), splat(GELU_SLOPE)))
    return x


@task
def columns(piece: int, _thread: int, x: Any, rows: int, start: int, width: int, factor: float, out: Any) -> None:
    for row in rows_of(piece, rows):
        for i in range(0, width, LANES):
            store(out, row, i, load(x, row, start + i) * splat(factor))


@task
def gated(piece: int, _thread: int, x: Any, gates: Any, rows: int, width: int, activation: int, out: Any) -> None:
    for row in rows_of(piece, rows):
        for i in range(0, width, LANES):
            store(out, row, i, load(x, row, i) * activated(load(gates, row, i), activation))


@task
def spread(piece: int, _thread: int, x: Any, gates: Any, shape: Any, has_gates: bool, out: Any) -> None:
    """A part's last vector may reach into the next part, which is written after it."""
    rows, parts, width = shape
    for row in rows_of(piece, rows):
        for part in range(parts):
            factor = sigmoid(broadcast(gates, row, part)) if has_gates else splat(1.0)
            for i in range(0, width, LANES):
                store(out, row, part * width + i, load(x, row, i) * factor)


@task
def mean_of_parts(piece: int, _thread: int, x: Any, shape: Any, out: Any) -> None:
    rows, parts, width = shape
    for row in rows_of(piece, rows):
        for i in range(0, width, LANES):
            total = splat(0.0)
            for part in range(parts):
                total = total + load(x, row, part * width + i)
            store(out, row, i, total * splat(1 / parts))


@task
def match_parts(piece: int, _thread: int, keys: Any, queries: Any, shape: Any, out: Any) -> None:
    rows, parts, width = shape
    for row in rows_of(piece, rows):
        for part in range(parts):
            total = splat(0.0)
            for i in range(0, width, LANES):
                key = load_some(keys, row, part * width + i, width - i)
                total = fma(key, load_some(queries, row, part * width + i, width - i), total)
            dot = first_lane(sum_of_lanes(total)) / math.sqrt(width)
            out[row, part] = np.sign(dot) * math.sqrt(max(abs(dot), 1e-6))


@task
def scale_start(piece: int, _thread: int, x: Any, factors: Any, shape: Any, out: Any) -> None:
    """Multiply the first `count` values of each row by that row's factor."""
    rows, count, width = shape
    for row in rows_of(piece, rows):
        for i in range(0, width, LANES):
            factor = if_less(lane_numbers(), splat(float(count - i)), broadcast(factors, row, 0), splat(1.0))
            store(out, row, i, load(x, row, i) * factor)


@task
def capped(piece: int, _thread: int, x: Any, width: int, cap: float, out: Any) -> None:
    """cap × tanh(x / cap), where tanh(t) is 2 × sigmoid(2t) − 1. A row is cut into pieces, because logits are many."""
    row, part = divmod(piece, -(-width // CAPPED_PIECE))
    for i in range(part * CAPPED_PIECE, min(width, (part + 1) * CAPPED_PIECE), LANES):
        store(out, row, i, fma(sigmoid(load(x, row, i) * splat(2 / cap)), splat(2 * cap), splat(-cap)))
