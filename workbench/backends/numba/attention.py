"""Rotary positions, the write to the KV cache, and attention over each sequence's list of cells.

Attention takes KEYS cells at a time and keeps a running softmax, so it never holds a whole row of
scores. Tile edges depend only on the place in the list, and a hidden key gets a weight of exactly 0,
so a query's result does not depend on the other rows of its step or on where its cells lie.
"""

import math
from typing import Any

from numba import float32, int64, prange

from workbench.backends.numba.rowwise import exp
from workbench.backends.numba.simd import (
    LANES,
    TARGET,
    broadcast,
    fma,
    if_less,
    lane_numbers,
    load,
    max_of_lanes,
    prefetch,
    registers,
    splat,
    store,
    sum_of_lanes,
    swap_pairs,
    transpose,
)
from workbench.backends.protocol import ALIGNMENT
from workbench.jit import cached, helper, inlined

KEYS = ALIGNMENT  # cells per tile
KEY_VECTORS = KEYS // LANES
QUERIES = 4  # queries per register tile
WIDTH = TARGET.attention_width
TILE = QUERIES * WIDTH
BLOCK_ROWS = 16  # rows whose queries share one pass over K and V
HIDDEN = -3e38  # the score of a key that a query may not see


@cached(TARGET.name)
def fill_rotations(positions: Any, frequencies: Any, gains: Any, cosines: Any, sines: Any) -> None:
    """The tables that `rope` takes. Angles are float64: at a large position, float32 would lose them."""
    for row in range(len(positions)):
        for pair in range(len(frequencies)):
            angle = positions[row] * frequencies[pair]
            cosines[row, 2 * pair] = cosines[row, 2 * pair + 1] = gains[pair] * math.cos(angle)
            sines[row, 2 * pair] = -gains[pair] * math.sin(angle)
            sines[row, 2 * pair + 1] = gains[pair] * math.sin(angle)


@cached(TARGET.name, fastmath={"reassoc"})
def norm_heads(qkv: Any, rows: int, weight: Any, heads: int, size: int, eps: float) -> None:
    """In place. The compiler may reorder this sum to vectorise it, but does so alike for every row."""
    for row in range(rows):
        for start in range(0, heads * size, size):
            head = qkv[row, start : start + size]
            own = weight[0, start : start + size]
            squares = float32(0)
            for i in range(size):
                squares += head[i] * head[i]
            scale = float32(1 / math.sqrt(squares / size + eps))
            for i in range(size):
                head[i] *= scale * own[i]


@cached(TARGET.name)
def rope(qkv: Any, cosines: Any, sines: Any, rows: int, rotated: int, heads: int, size: int, out: Any) -> None:
    """In the first `rotated` of `heads` heads, each pair (a, b) becomes (a cos − b sin, a sin + b cos).

    A head's last vector may reach into the next head, which is written after it.
    """
    for row in range(rows):
        for start in range(0, rotated * size, size):
            for i in range(0, size, LANES):
                values = load(qkv, row, start + i)
                store(out, row, start + i, fma(values, load(cosines, row, i), swap_pairs(values) * load(sines, row, i)))
        for i in range(rotated * size, heads * size, LANES):
            store(out, row, i, load(qkv, row, i))


@inlined
def store_some(array: Any, row: int, column: int, vector: Any, count: int, spare: Any) -> None:
    """Write only the first `count` lanes, by way of a spare array of the same type."""
    if count >= LANES:
        store(array, row, column, vector)
    else:
        store(spare, 0, 0, vector)
        for lane in range(count):
            array[row, column + lane] = spare[0, lane]


@cached(TARGET.name)
def store_kv(qkv: Any, cells: Any, keys: Any, values: Any, heads: int, size: int, spare: Any) -> None:
    """`keys` and `values` are float16 [kv head][cell][size]; a row of `qkv` is all Q, then all K, then all V."""
    kv_heads = len(keys)
    for row in range(len(cells)):
        for head in range(kv_heads):
            for i in range(0, size, LANES):
                key = load(qkv, row, (heads + head) * size + i)
                store_some(keys, head, cells[row] * size + i, key, size - i, spare)
                value = load(qkv, row, (heads + kv_heads + head) * size + i)
                store_some(values, head, cells[row] * size + i, value, size - i, spare)


@helper
def gather_keys(keys: Any, values: Any, head: int, size: int, cells: Any, out: Any) -> None:
    """out[i][j] = value i of the key in cells[j], so that a vector's lanes are different keys."""
    square = registers(LANES, splat(0.0))
    for j in range(0, len(cells), LANES):
        for i in range(0, size, LANES):
            for lane in range(LANES):
                at = cells[min(j + lane, len(cells) - 1)] * size + i
                square[lane] = load(keys, head, at)
                prefetch(values, head, at)  # `accumulate_values` needs them next
            transpose(square)
            for lane in range(LANES):
                store(out, i + lane, j, square[lane])


@helper
def score(queries: Any, first: int, size: int, key_tile: Any, count: int, scores: Any) -> None:
    """scores[q][j] = queries[first + q] · key j, for the first `count` keys."""
    # Nested short loops unroll. One flat loop over a tile would not, and its sums would stay in memory.
    sums = registers(TILE, splat(0.0))
    k = registers(WIDTH, splat(0.0))
    for j in range(0, count, WIDTH * LANES):
        for at in range(TILE):
            sums[at] = splat(0.0)
        for i in range(size):
            for v in range(WIDTH):
                k[v] = load(key_tile, i, j + v * LANES)
            for q in range(QUERIES):
                value = broadcast(queries, first + q, i)
                for v in range(WIDTH):
                    sums[q * WIDTH + v] = fma(k[v], value, sums[q * WIDTH + v])
        for at in range(TILE):
            store(scores, at // WIDTH, j + at % WIDTH * LANES, sums[at])


@inlined
def online_softmax(scores: Any, q: int, start: int, stop: int, state: Any, query: int) -> None:
    """Turn one query's scores into weights, of which only those in [start, stop) are not 0.

    Its state is three vectors: the highest score so far, the sum of its weights lane by lane, and how
    much this tile's new highest score shrinks everything earlier.
    """
    masked = registers(KEY_VECTORS, splat(0.0))
    before = load(state, query, 0)
    highest = before
    for v in range(KEY_VECTORS):
        masked[v] = load(scores, q, v * LANES)
        if start > 0 or stop < KEYS:
            places = lane_numbers() + splat(float(v * LANES))
            hidden = splat(-math.inf)
            masked[v] = if_less(
                places, splat(float(start)), hidden, if_less(places, splat(float(stop)), masked[v], hidden)
            )
        highest = if_less(highest, masked[v], masked[v], highest)
    highest = max_of_lanes(highest)
    shrink = exp(before - highest)
    total = load(state, query, LANES) * shrink
    for v in range(KEY_VECTORS):
        weights = exp(masked[v] - highest)
        store(scores, q, v * LANES, weights)
        total = total + weights
    store(state, query, 0, highest)
    store(state, query, LANES, total)
    store(state, query, 2 * LANES, shrink)


@helper
def accumulate_values(
    weights: Any, keys: Any, values: Any, head: int, size: int, cells: Any, state: Any, mixed: Any, first: int
) -> None:
    """mixed[first + q] = itself, shrunk, + Σ weights[q][j] · the value in cells[j]."""
    sums = registers(TILE, splat(0.0))
    v = registers(WIDTH, splat(0.0))
    for i in range(0, size, WIDTH * LANES):
        for at in range(TILE):
            query = first + at // WIDTH
            sums[at] = load(mixed, query, i + at % WIDTH * LANES) * load(state, query, 2 * LANES)
        for j in range(len(cells)):
            for w in range(WIDTH):
                at = cells[j] * size + i + w * LANES
                v[w] = load(values, head, at)
                if w % 2 == 0:
                    prefetch(keys, head, at + KEYS * size)  # the next tile's cells most likely follow these
            for q in range(QUERIES):
                weight = broadcast(weights, q, j)
                for w in range(WIDTH):
                    sums[q * WIDTH + w] = fma(v[w], weight, sums[q * WIDTH + w])
        for at in range(TILE):
            store(mixed, first + at // WIDTH, i + at % WIDTH * LANES, sums[at])


@helper
def attend_block(inputs: Any, head: int, first_row: int, stop_row: int, shape: Any, scratch: Any, out: Any) -> None:
    """Some rows of one sequence, and all the query heads that share one K/V head."""
    qkv, keys, values, visible, spans, origins = inputs
    queries, mixed, state, key_tile, scores = scratch
    group, size, scale = shape
    count = (stop_row - first_row) * group
    for query in range(count + -count % QUERIES):  # the last query repeats, to fill the register tile
        row, member = divmod(first_row * group + min(query, count - 1), group)
        for i in range(0, size, LANES):
            q = load(qkv, row, (head * group + member) * size + i)
            store(queries, query, i, q * splat(scale))
            store(mixed, query, i, splat(0.0))
        store(state, query, 0, splat(HIDDEN))
        store(state, query, LANES, splat(0.0))

    start = spans[first_row, 0]
    stop = spans[stop_row - 1, 1]
    for tile in range(start - (start - origins[first_row]) % KEYS, stop, KEYS):
        cells = visible[tile : min(tile + KEYS, stop)]
        gather_keys(keys, values, head, size, cells, key_tile)
        for first in range(0, count, QUERIES):
            score(queries, first, size, key_tile, len(cells), scores)
            for q in range(QUERIES):
                row = first_row + min(first + q, count - 1) // group
                online_softmax(
                    scores, q, spans[row, 0] - tile, spans[row, 1] - tile, state, first + q
                )  # the causal mask
            accumulate_values(scores, keys, values, head, size, cells, state, mixed, first)

    for query in range(count):
        row, member = divmod(first_row * group + query, group)
        total = sum_of_lanes(load(state, query, LANES))
        for i in range(0, size, LANES):
            store_some(out, row, (head * group + member) * size + i, load(mixed, query, i) / total, size - i, scores)


@cached(TARGET.name, parallel=True)
def attend(inputs: Any, blocks: Any, shape: Any, scratch: Any, out: Any, threads: int) -> None:
    """`blocks` holds the first row of each block, then the number of rows. `scratch` has a slice per thread."""
    qkv, keys, values, visible, spans, origins = inputs
    queries, mixed, state, key_tile, scores = scratch
    group, size, scale = shape
    kv_heads = len(keys)
    for t in prange(threads):
        # Later rows see more keys, so tasks are dealt out like cards.
        for task in range(int64(t), (len(blocks) - 1) * kv_heads, threads):
            block, head = divmod(task, kv_heads)
            own = (queries[t], mixed[t], state[t], key_tile[t], scores[t])
            shared = (qkv, keys, values, visible, spans, origins)
            attend_block(shared, head, blocks[block], blocks[block + 1], (group, size, scale), own, out)
