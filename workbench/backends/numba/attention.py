"""Attention over each sequence's list of cells: flash attention, split along the cache.

It takes KEYS cells at a time and keeps a running softmax, so it never holds a whole row of scores. Each SEGMENT of
cells starts afresh, and the segments' partial results are merged in order. So different threads can take them.

The edges of tiles and segments depend only on the place in the list, and a hidden key gets a weight of exactly 0. So a
query's result does not depend on the threads, on the other rows of its step, or on where its cells lie.
"""

import math
from typing import Any

from workbench.backends.numba import few_queries, integer_scores
from workbench.backends.numba.attention_plan import KEYS, NO_SLOT, SEGMENT
from workbench.backends.numba.buffers import CACHE_LINE
from workbench.backends.numba.few_queries import HIGHEST, MIXED, SHRINK, TOTAL
from workbench.backends.numba.kv_kernels import gather_keys, gather_values
from workbench.backends.numba.rowwise import LOG2_E, exp2
from workbench.backends.numba.simd import (
    LANES,
    TARGET,
    broadcast,
    fma,
    if_less,
    item_bytes,
    lane_numbers,
    load,
    max_of_lanes,
    prefetch,
    registers,
    splat,
    store,
    store_some,
    sum_of_lanes,
    unrolled,
)
from workbench.backends.numba.tasks import task
from workbench.jit import helper, inlined, named

KEY_VECTORS = KEYS // LANES
HIDDEN = -3e38  # the highest score of a query that has seen no key yet


def product_tile(height: int, width: int) -> Any:
    """Both of attention's matmuls: queries × keys, and weights × values."""
    size = height * width

    def add_step(i: int, a: Any, row: int, b: Any, column: int, sums: Any) -> None:
        v = registers(width, splat(0.0))
        for w in range(width):
            v[w] = load(b, i, column + w * LANES)
        for r in range(height):
            factor = broadcast(a, row + r, i)
            for w in range(width):
                sums[r * width + w] = fma(v[w], factor, sums[r * width + w])

    add_steps = unrolled(2, inlined(named(add_step, height, width)))

    def product(a: Any, first: int, stop: int, b: Any, inner: int, columns: int, out: Any, mixes: bool) -> None:
        """out = a @ b for rows [first, stop), rounded up to whole tiles, and an `inner` size rounded up to pairs.

        If it `mixes` values, `out` holds partial results: they are shrunk, and the product is added to them.
        """
        sums = registers(size, splat(0.0))
        start = MIXED if mixes else 0
        for column in range(0, columns, width * LANES):
            for row in range(first, stop, height):
                for r in range(height):
                    for w in range(width):
                        sums[r * width + w] = splat(0.0)
                if mixes:
                    for r in range(height):
                        for w in range(width):
                            before = load(out, row + r, start + column + w * LANES)
                            sums[r * width + w] = before * load(out, row + r, SHRINK)
                for i in range(0, inner, 2):
                    add_steps(i, a, row, b, column, sums)
                for w in range(width):
                    for r in range(height):
                        store(out, row + r, start + column + w * LANES, sums[r * width + w])

    return helper(named(product, height, width))


TALL = TARGET.attention_tile[0]
tall_product = product_tile(*TARGET.attention_tile)
pair_product = product_tile(2, 4)


@helper
def multiply(a: Any, rows: int, b: Any, inner: int, columns: int, out: Any, mixes: bool) -> None:
    after_tall = rows - rows % TALL
    tall_product(a, 0, after_tall, b, inner, columns, out, mixes)
    pair_product(a, after_tall, rows, b, inner, columns, out, mixes)


@inlined
def hide(scores: Any, query: int, start: int, stop: int) -> None:
    """Leave a query only its scores in [start, stop)."""
    for v in range(KEY_VECTORS):
        places = lane_numbers() + splat(float(v * LANES))
        score = if_less(places, splat(float(stop)), load(scores, query, v * LANES), splat(-math.inf))
        store(scores, query, v * LANES, if_less(places, splat(float(start)), splat(-math.inf), score))


@helper
def online_softmax(scores: Any, queries: int, partial: Any) -> None:
    """Turn a tile's scores into weights. In two short loops, the CPU can work on several queries at once."""
    for query in range(queries):
        before = load(partial, query, HIGHEST)
        highest = before
        for v in range(KEY_VECTORS):
            score = load(scores, query, v * LANES)
            highest = if_less(highest, score, score, highest)
        highest = max_of_lanes(highest)
        store(partial, query, HIGHEST, highest)
        store(partial, query, SHRINK, before - highest)  # as an exponent, until the second loop
    for query in range(queries):
        highest = load(partial, query, HIGHEST)
        shrink = exp2(load(partial, query, SHRINK))
        total = load(partial, query, TOTAL) * shrink
        for v in range(KEY_VECTORS):
            weights = exp2(load(scores, query, v * LANES) - highest)
            store(scores, query, v * LANES, weights)
            total = total + weights
        store(partial, query, TOTAL, total)
        store(partial, query, SHRINK, shrink)


@inlined
def clear(partial: Any, row: int, size: int) -> None:
    store(partial, row, HIGHEST, splat(HIDDEN))
    for i in range(TOTAL, MIXED + size, LANES):
        store(partial, row, i, splat(0.0))


@helper
def merge(earlier: Any, row: int, later: Any, later_row: int, size: int) -> None:
    """Bring two partial results to the same highest score, and add the later one to the earlier one."""
    a = load(earlier, row, HIGHEST)
    b = load(later, later_row, HIGHEST)
    highest = if_less(a, b, b, a)
    a_shrink = exp2(a - highest)
    b_shrink = exp2(b - highest)
    store(earlier, row, HIGHEST, highest)
    for i in range(TOTAL, MIXED + size, LANES):
        store(earlier, row, i, fma(load(later, later_row, i), b_shrink, load(earlier, row, i) * a_shrink))


@inlined
def ask_for_heads(x: Any, first_row: int, rows: int, head: int, shape: Any) -> None:
    """Prefetch the columns of one K/V head's queries. The rows lie too far apart for the hardware prefetcher."""
    _, group, size, _ = shape
    for row in range(first_row, first_row + rows):
        for column in range(head * group * size, (head + 1) * group * size, CACHE_LINE // 4):
            prefetch(x, row, column)


@helper
def write_rows(results: Any, first_row: int, rows: int, head: int, shape: Any, out: Any) -> None:
    """Divide each query's sum by the total of its weights, and write it to its place in `out`."""
    _, group, size, _ = shape
    for query in range(rows * group):
        row, member = divmod(query, group)
        inverse = splat(1.0) / sum_of_lanes(load(results, query, TOTAL))
        for i in range(0, size, LANES):
            mixed = load(results, query, MIXED + i) * inverse
            store_some(out, first_row + row, (head * group + member) * size + i, mixed, size - i)


@inlined
def add_tile(tile: int, stop: int, visible: Any, spans: Any, group: int, cache: Any, scratch: Any, out: Any) -> None:
    """Attend to the tile of cells that starts at visible[tile], and update the partial results in `out`.

    `spans` has the range of `visible` that each row may attend to.
    """
    keys, values, head, size = cache
    queries, rounded, key_tile, value_tile, scores = scratch
    count = len(spans) * group
    cells = visible[tile : min(tile + KEYS, stop)]
    later = visible[tile + KEYS : min(tile + 2 * KEYS, stop)] if tile + KEYS < stop else cells  # to prefetch
    are_few = few_queries.suits(count, keys, size)

    # Queries × keys.
    if item_bytes(keys[0]) == 1:
        integer_scores.ask_for_scales(keys, values, head, size, later)
        integer_scores.score(rounded, count, keys, values, head, size, cells, scores)
    elif are_few:
        few_queries.score(count, (queries, keys, values, head, size, cells, scores))
    else:
        gather_keys(keys, values, head, size, cells, key_tile)
        multiply(queries, count, key_tile, size, len(cells), scores, False)

    # The mask, and the softmax.
    for row in range(len(spans)):
        first_seen = spans[row, 0] - tile
        stop_seen = spans[row, 1] - tile
        if first_seen > 0 or stop_seen < KEYS:
            for query in range(row * group, (row + 1) * group):
                hide(scores, query, first_seen, stop_seen)
    online_softmax(scores, count, out)

    # Weights × values.
    if are_few:
        few_queries.mix(count, (scores, keys, values, head, size, cells, later, out))
    else:
        gather_values(keys, values, head, size, cells, value_tile)
        multiply(scores, count, value_tile, len(cells), size, out, True)


@task
def attend(
    piece: int, thread: int, qkv: Any, keys: Any, values: Any, step: Any, shape: Any, scratch: Any, outputs: Any
) -> None:
    """One part of the plan, for the query heads that share one K/V head. `scratch` has a slice for each thread."""
    visible, spans, parts = step
    partials, out = outputs
    kv_heads, group, size, scale = shape
    queries = scratch[0][thread]  # (queries, size)
    key_tile = scratch[1][thread]  # (size, KEYS)
    value_tile = scratch[2][thread]  # (KEYS, size)
    scores = scratch[3][thread]  # (queries, KEYS)
    results = scratch[4][thread]  # (queries, MIXED + size): the partial results of all segments so far
    later_results = scratch[5][thread]  # those of one segment after the first, until they are merged
    rounded = (scratch[6][thread], scratch[7][thread])  # the queries as integers, and their scales
    tile_scratch = (queries, rounded, key_tile, value_tile, scores)
    part, head = divmod(piece, kv_heads)
    first_row, rows, slot, start, stop, edge = parts[part]  # segments begin at `edge` + multiples of SEGMENT
    own_spans = spans[first_row : first_row + rows]
    count = rows * group

    ask_for_heads(qkv, first_row, rows, head, shape)
    for query in range(count):
        row, member = divmod(query, group)
        for i in range(0, size, LANES):
            q = load(qkv, first_row + row, (head * group + member) * size + i)
            store(queries, query, i, q * splat(scale * LOG2_E))  # so that exp2 serves as exp
    first_cells = visible[start : min(start + KEYS, stop)]  # each later tile is prefetched by the one before it
    if few_queries.suits(count, keys, size):
        few_queries.ask_for_cells(keys, head, size, first_cells)
    if item_bytes(keys[0]) == 1:
        integer_scores.ask_for_scales(keys, values, head, size, first_cells)
        integer_scores.round_queries(queries, count, size, rounded)

    for number, segment in enumerate(range(start - (start - edge) % SEGMENT, stop, SEGMENT)):
        running = later_results if number else results
        for query in range(count):
            clear(running, query, size)
        for tile in range(max(start, segment), min(stop, segment + SEGMENT), KEYS):
            if slot == NO_SLOT and tile + KEYS >= stop:
                ask_for_heads(out, first_row, rows, head, shape)
            add_tile(tile, stop, visible, own_spans, group, (keys, values, head, size), tile_scratch, running)
        for query in range(count):
            if slot != NO_SLOT:  # keep the results for `finish`, as [segment][kv head][row][member of group]
                at = (slot + number * rows) * kv_heads * group + head * count + query
                for i in range(0, MIXED + size, LANES):
                    store(partials, at, i, load(running, query, i))
            elif number:
                merge(results, query, later_results, query, size)
    if slot == NO_SLOT:
        write_rows(results, first_row, rows, head, shape, out)


@task
def finish(piece: int, _thread: int, split_blocks: Any, shape: Any, partials: Any, out: Any) -> None:
    """Merge one K/V head's segments of a block that was split along the cache, in order."""
    kv_heads, group, size, _ = shape
    block, head = divmod(piece, kv_heads)
    first_row, rows, slot, segments = split_blocks[block]
    heads = kv_heads * group
    results = partials[slot * heads + head * rows * group :]
    for query in range(rows * group):
        for segment in range(1, segments):
            merge(results, query, results, query + segment * rows * heads, size)
    write_rows(results, first_row, rows, head, shape, out)
