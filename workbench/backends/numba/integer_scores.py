"""Queries × keys for the 8-bit KV cache, in integers.

Converting each key to floats would take longer than reading it from memory. So the queries are rounded instead, to 16
bits, which is far finer than the keys' 8. For one query and one key, `score` is this:

    total = 0.0
    for block in blocks:  # of 32 values
        total += sum(query_ints[block] * key_ints[block]) * key_scale[block] * query_scale[block]

Prefill and decode both use this kernel, so they get the same bits.
"""

from typing import Any

from workbench.backends.numba.few_queries import ask_for_cells
from workbench.backends.numba.kv_kernels import scale_index
from workbench.backends.numba.rowwise import load_some, scale_and_inverse
from workbench.backends.numba.simd import (
    LANES,
    broadcast,
    dot_words,
    first_lane,
    fma,
    larger_magnitude,
    load,
    load_bytes,
    load_bytes_as_words,
    part_of_words,
    prefetch,
    registers,
    splat,
    store,
    to_floats,
    transpose,
    unrolled,
)
from workbench.jit import helper, inlined
from workbench.model.tensors import Q8_BLOCK

FINER = 256  # than a key's integers. A block's sum is then at most 32 × 127 × 127 × 256, which fits in 32 bits.
RUN = 2 * LANES  # the 16-bit integers in a vector


@helper
def round_queries(queries: Any, count: int, size: int, rounded: Any) -> None:
    """`rounded` is (integers, scales). A short last block is filled with 0s, which hide what lies behind a key."""
    integers, scales = rounded
    for query in range(count):
        for start in range(0, size, Q8_BLOCK):
            largest = splat(0.0)
            for i in range(start, start + Q8_BLOCK, LANES):
                largest = larger_magnitude(largest, load_some(queries, query, i, size - i))
            scale, inverse = scale_and_inverse(largest)
            scales[query, start // Q8_BLOCK] = first_lane(scale * splat(1 / FINER))
            for i in range(start, start + Q8_BLOCK, LANES):
                store(integers, query, i, load_some(queries, query, i, size - i) * inverse * splat(float(FINER)))


@inlined
def ask_for_scales(keys: Any, values: Any, head: int, size: int, cells: Any) -> None:
    """Ask memory for the scales of these cells. Neighbouring cells share a cache line, so every fourth will do."""
    for j in range(0, len(cells), 4):
        prefetch(keys[1], head, scale_index(cells[j], size, 0))
        prefetch(values[1], head, scale_index(cells[j], size, 0))


@inlined
def _add_pair(pair: int, square: Any, integers: Any, query: int, start: int, exact: Any) -> None:
    exact[pair % 2] = dot_words(square[pair], broadcast(integers, query, start + 2 * pair), exact[pair % 2])


_add_pairs = unrolled(LANES, _add_pair)


@helper
def score(rounded: Any, count: int, keys: Any, values: Any, head: int, size: int, cells: Any, scores: Any) -> None:
    """Multiply `count` rounded queries by the keys in `cells`. After a transposition, each lane has its own key."""
    integers, query_scales = rounded
    square = registers(LANES, splat(0))
    scale_pairs = splat(0)  # in each lane, its key's scales for two blocks
    exact = registers(2, splat(0))  # two sums, so that neither waits for the other
    share = -(-LANES * RUN // size)  # of the cells, whose values are asked for in each run
    for j in range(0, len(cells), LANES):
        own = cells[j : j + LANES]
        for start in range(0, size, RUN):
            block = start // Q8_BLOCK
            if start % (2 * Q8_BLOCK) == 0:
                for lane in range(LANES):
                    square[lane] = load_bytes(keys[1], head, scale_index(own[min(lane, len(own) - 1)], size, start))
                transpose(square)
                scale_pairs = square[0]  # the compiler leaves out the shuffles for the other rows
            key_scales = part_of_words(keys[1], scale_pairs, block % 2)
            ask_for_cells(values, head, size, own[start // RUN * share :][:share])  # they are needed next
            for lane in range(LANES):
                square[lane] = load_bytes_as_words(keys[0], head, own[min(lane, len(own) - 1)] * size + start)
            transpose(square)
            for query in range(count):
                exact[0] = exact[1] = splat(0)
                _add_pairs(0, square, integers, query, start, exact)
                total = load(scores, query, j) if start else splat(0.0)
                scale = key_scales * broadcast(query_scales, query, block)
                store(scores, query, j, fma(to_floats(exact[0] + exact[1]), scale, total))
