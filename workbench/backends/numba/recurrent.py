"""The kernels of recurrent layers. They work token by token, so no result depends on where a step ends.

`states` has a flat state in each row: see `host_states.py`. Its last row is the state of 0s. `order` lists the step's
rows, sequence by sequence. `targets` has, for each row, the slot that gets the state after it, or -1.
"""

import math
from typing import Any

from workbench.backends.numba.elementwise import activated
from workbench.backends.numba.rowwise import load_some
from workbench.backends.numba.simd import (
    LANES,
    broadcast,
    first_lane,
    fma,
    load,
    registers,
    splat,
    store,
    store_some,
    sum_of_lanes,
)
from workbench.backends.numba.tasks import rows_of, task
from workbench.jit import helper, inlined

VECTORS = 4  # of a state's columns that are worked on at once. They stay in the CPU's nearest cache between two passes.


@task
def convolve(piece: int, _thread: int, x: Any, taps: Any, step: Any, shape: Any, states: Any, out: Any) -> None:
    """Rows do not depend on each other's results here, so they are shared among the threads like any others."""
    order, ranks, sources, targets = step
    channels, tap_count, spacing, activation = shape
    history = (tap_count - 1) * spacing
    for at in rows_of(piece, len(order)):
        row = order[at]
        rank = ranks[at]  # how many rows of its sequence come before it in the step
        source = sources[at] % len(states)
        for i in range(0, channels, LANES):
            total = splat(0.0)
            for tap in range(tap_count):
                back = history - tap * spacing
                if back <= rank:
                    value = load(x, order[at - back], i)
                else:
                    value = load(states, source, (history + rank - back) * channels + i)
                total = fma(value, load(taps, 0, tap * channels + i), total)
            store(out, row, i, activated(total, activation))
        for back in range(history - 1, -1 if targets[row] >= 0 else history, -1):
            for i in range(
                0, channels, LANES
            ):  # a last vector may reach into the next input, which is written after it
                if back <= rank:
                    value = load(x, order[at - back], i)
                else:
                    value = load(states, source, (history + rank - back) * channels + i)
                store(states, targets[row], (history - 1 - back) * channels + i, value)


@inlined
def inverse_length(x: Any, row: int, start: int, size: int, eps: float) -> float:
    squares = splat(0.0)
    for i in range(0, size, LANES):
        values = load_some(x, row, start + i, size - i)
        squares = fma(values, values, squares)
    return 1 / math.sqrt(first_lane(sum_of_lanes(squares)) + eps)


@helper
def delta_token(qkv: Any, row: int, starts: Any, factors: Any, size: int, states: Any, slots: Any, out: Any) -> None:
    """One head's step of the delta rule. Each column of the state is independent of the others."""
    q, k, v, result = starts
    q_scale, k_scale, beta, decay = factors
    source, source_start, target, target_start = slots
    is_whole = size % (VECTORS * LANES) == 0
    found = registers(VECTORS, splat(0.0))
    correction = registers(VECTORS, splat(0.0))
    for column in range(0, size, VECTORS * LANES):
        for w in range(VECTORS):
            found[w] = splat(0.0)
        for i in range(size):
            key = broadcast(qkv, row, k + i)
            for w in range(VECTORS):
                found[w] = fma(load(states, source, source_start + i * size + column + w * LANES), key, found[w])
        for w in range(VECTORS):
            error = fma(found[w], splat(-decay * k_scale), load(qkv, row, v + column + w * LANES))
            correction[w] = error * splat(beta * k_scale)
            found[w] = splat(0.0)
        for i in range(size):
            key = broadcast(qkv, row, k + i)
            query = broadcast(qkv, row, q + i)
            for w in range(VECTORS):
                at = i * size + column + w * LANES
                value = fma(key, correction[w], load(states, source, source_start + at) * splat(decay))
                found[w] = fma(value, query, found[w])
                if is_whole:
                    store(states, target, target_start + at, value)
                elif column + w * LANES < size:
                    store_some(states, target, target_start + at, value, size - column - w * LANES)
        for w in range(VECTORS):
            left = size - column - w * LANES
            if left > 0:
                store_some(out, row, result + column + w * LANES, found[w] * splat(q_scale), left)


@task
def delta_rule(
    piece: int, thread: int, qkv: Any, gates: Any, step: Any, shape: Any, eps: float, states: Any, out: Any
) -> None:
    """One value head of one sequence. Between two kept states, the head's state lives in this thread's scratch row."""
    beta_alpha, decays, biases = gates
    order, runs, targets = step
    key_heads, heads, size = shape
    sequence, head = divmod(piece, heads)
    source = runs[sequence, 2] % len(states)
    source_start = head * size * size
    q = head % key_heads * size
    k = key_heads * size + q
    starts = (q, k, (2 * key_heads + head) * size, head * size)
    for at in range(runs[sequence, 0], runs[sequence, 1]):
        row = order[at]
        alpha = float(beta_alpha[row, heads + head] + biases[0, head])
        decay = math.exp(decays[0, head] * (max(alpha, 0.0) + math.log1p(math.exp(-abs(alpha)))))  # of a softplus
        beta = 1 / (1 + math.exp(-float(beta_alpha[row, head])))
        q_scale = inverse_length(qkv, row, q, size, eps) / math.sqrt(size)
        factors = (q_scale, inverse_length(qkv, row, k, size, eps), beta, decay)
        is_kept = targets[row] >= 0
        target = targets[row] if is_kept else len(states) - 2 - thread
        target_start = head * size * size if is_kept else 0
        delta_token(qkv, row, starts, factors, size, states, (source, source_start, target, target_start), out)
        source = target
        source_start = target_start
