"""Sparse attention's indexer: it scores each whole block of a row's sequence, and lists the slots of the best ones.

The indexer's store holds each token's raw key in K's place. In V's place it holds the key of the block that ends with
that token. The usual attention kernel then reads each row's own list.
"""

import math
from typing import Any

import numpy as np

from workbench.backends.numba.rowwise import load_some, rms_scale
from workbench.backends.numba.simd import LANES, first_lane, fma, load, prefetch, splat, store, store_some, sum_of_lanes
from workbench.backends.numba.tasks import rows_of, task
from workbench.jit import helper

SCORED_BLOCKS = 256  # in one piece of work
AHEAD = 4  # blocks whose keys are asked for early


@helper
def rotate(x: Any, row: int, size: int, heads: int, position: int, frequencies: Any) -> None:
    """Apply RoPE in place, to the first `heads` heads of a row."""
    for pair in range(size // 2):
        if frequencies[pair]:
            cosine = math.cos(position * frequencies[pair])
            sine = math.sin(position * frequencies[pair])
            for at in range(2 * pair, heads * size, size):
                a = x[row, at]
                b = x[row, at + 1]
                x[row, at] = a * cosine - b * sine
                x[row, at + 1] = a * sine + b * cosine


@task
def store_raw_keys(piece: int, _thread: int, keys: Any, slots: Any, size: int, raw: Any) -> None:
    for row in rows_of(piece, len(slots)):
        for i in range(0, size, LANES):
            store_some(raw, 0, slots[row] * size + i, load(keys, row, i), size - i)


@task
def prepare_rows(piece: int, _thread: int, q: Any, step: Any, shape: Any, norm: Any, cache: Any, out: Any) -> None:
    """Store the key of the block that ends with each row, and write the row's rotated queries to `out`."""
    positions, slots, visible, spans = step
    heads, size, block = shape
    weight, eps, frequencies = norm
    raw, pooled = cache
    for row in rows_of(piece, len(positions)):
        if len(slots):
            for i in range(0, size, LANES):
                total = splat(0.0)
                for at in range(max(spans[row, 0], spans[row, 1] - block), spans[row, 1]):
                    total = total + load(raw, 0, visible[at] * size + i)
                store(out, row, i, total * splat(1 / block))
            scale = rms_scale(out, row, 0, size, eps)
            for i in range(0, size, LANES):
                store(out, row, i, load(out, row, i) * scale * load(weight, 0, i))
            rotate(out, row, size, 1, positions[row] - (block - 1), frequencies)
            for i in range(0, size, LANES):
                store_some(pooled, 0, slots[row] * size + i, load(out, row, i), size - i)
        for i in range(0, heads * size, LANES):
            store(out, row, i, load(q, row, i))
        rotate(out, row, size, heads, positions[row], frequencies)


@task
def score_blocks(piece: int, _thread: int, q: Any, step: Any, shape: Any, pooled: Any, pieces: int, out: Any) -> None:
    """A block's score is the sum over the heads of max(q·k, 0). This is the work that still grows with depth."""
    visible, spans = step
    heads, size, block = shape
    row, part = divmod(piece, pieces)
    blocks = (spans[row, 1] - spans[row, 0]) // block
    last_of_first = spans[row, 0] + block - 1
    whole = size // LANES * LANES
    for number in range(part * SCORED_BLOCKS, min(blocks, (part + 1) * SCORED_BLOCKS)):
        key = visible[last_of_first + number * block] * size
        later = visible[last_of_first + min(number + AHEAD, blocks - 1) * block] * size
        for i in range(0, size, 2 * LANES):
            prefetch(pooled, 0, later + i)
        score = np.float32(0)
        for head in range(heads):
            total = splat(0.0)
            for i in range(0, whole, LANES):
                total = fma(load(q, row, head * size + i), load(pooled, 0, key + i), total)
            if whole < size:
                rest = load_some(q, row, head * size + whole, size - whole)
                total = fma(rest, load_some(pooled, 0, key + whole, size - whole), total)
            dot = first_lane(sum_of_lanes(total))
            score += dot if dot > 0 else np.float32(0)
        out[row, number] = score


@task
def list_best(row: int, _thread: int, scores: Any, step: Any, block: int, best: int, spans: Any, out: Any) -> None:
    """List the slots of a row's `best` blocks and of its unfinished one, in position order. Ties go to earlier blocks.

    `scores` are the bits of floats that are not negative, which are in the same order as those floats. So the lowest
    score that is chosen can be found bit by bit, by counting.
    """
    visible, whole_spans = step
    start = whole_spans[row, 0]
    blocks = (whole_spans[row, 1] - start) // block
    own = scores[row]
    lowest = np.int32(0)
    for bit in range(30, -1 if blocks > best else 30, -1):
        candidate = np.int32(lowest | (1 << bit))
        count = np.int32(0)
        for number in range(blocks):
            count = np.int32(count + np.int32(own[number] >= candidate))
        if count >= best:
            lowest = candidate
    ties = best
    for number in range(blocks):
        ties -= own[number] > lowest
    at = spans[row, 0]
    for number in range(blocks):
        if own[number] > lowest or (own[number] == lowest and ties > 0):
            ties -= own[number] == lowest
            for cell in range(block):
                out[at + cell] = visible[start + number * block + cell]
            at += block
    for cell in range(start + blocks * block, whole_spans[row, 1]):
        out[at] = visible[cell]
        at += 1
