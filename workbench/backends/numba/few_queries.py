"""Attention's two products for the few queries of a decode step, straight from the KV cache.

Prefill first copies a tile of keys and values into float32 arrays, because many queries will use them. For a few
queries that copy would cost more than the products. These kernels convert each value in a register instead, and use it
at once. They add the same terms in the same order as `attention.product_tile`, so the bits are the same.
"""

from typing import Any

from workbench.backends.numba.buffers import CACHE_LINE
from workbench.backends.numba.kv_kernels import read_vector
from workbench.backends.numba.simd import (
    LANES,
    broadcast,
    fma,
    item_bytes,
    load,
    load_bytes,
    part_of_words,
    prefetch,
    registers,
    splat,
    store,
    transpose,
    unrolled,
)
from workbench.jit import helper, inlined, named

MOST_QUERIES = 4
WIDTH = 4  # vectors of a head's values that are mixed at once
# A query's partial result is a row with these columns.
HIGHEST = 0  # a vector: its highest score so far, in every lane
TOTAL = LANES  # a vector: the sum of its weights, lane by lane
SHRINK = 2 * LANES  # a vector: how much the latest tile's highest score shrinks everything earlier
MIXED = 3 * LANES  # from here on: the sum of weight × value


@inlined
def suits(count: int, keys: Any, size: int) -> bool:
    """Whether these kernels can serve so many queries. A key must fill whole vectors as it is stored."""
    return count <= MOST_QUERIES and size * item_bytes(keys[0]) % (4 * LANES) == 0


@inlined
def ask_for(numbers: Any, head: int, size: int, cells: Any, j: int, start: int, count: int) -> None:
    """Ask memory for `count` values of cells[j], from `start` on. A kernel goes through all j for each start.

    If the cells are neighbours, the calls ask for the same values in the order in which they lie, which is much faster.
    """
    are_neighbours = cells[len(cells) - 1] - cells[0] == len(cells) - 1
    in_order = cells[0] * size + start * len(cells) + j * count
    at = in_order if are_neighbours else cells[min(j, len(cells) - 1)] * size + start
    for i in range(0, count, CACHE_LINE // item_bytes(numbers)):
        prefetch(numbers, head, at + i)


@inlined
def ask_for_cells(cache: Any, head: int, size: int, cells: Any) -> None:
    """Ask memory for the whole keys, or the whole values, of these cells."""
    for j in range(len(cells)):
        for i in range(0, size, CACHE_LINE // item_bytes(cache[0])):
            prefetch(cache[0], head, cells[j] * size + i)


def scorer(height: int) -> Any:
    """`score(...)` multiplies `height` queries by the keys in `cells`.

    A vector's lanes must be different keys. So the keys are transposed, but as 32-bit words and before they are
    converted: for float16 that takes half the shuffles. The keys of an 8-bit cache go to `integer_scores.py` instead.
    """

    def add_word(word: int, queries: Any, numbers: Any, square: Any, start: int, sums: Any) -> None:
        per_word = 4 // item_bytes(numbers)
        for which in range(per_word):
            key = part_of_words(numbers, square[word], which)
            for r in range(height):
                sums[r] = fma(key, broadcast(queries, r, start + word * per_word + which), sums[r])

    add_words = unrolled(LANES, inlined(named(add_word, height)))

    def score(queries: Any, keys: Any, values: Any, head: int, size: int, cells: Any, scores: Any) -> None:
        numbers = keys[0]
        in_vector = 4 * LANES // item_bytes(numbers)
        sums = registers(height, splat(0.0))
        square = registers(LANES, splat(0))
        for j in range(0, len(cells), LANES):
            for r in range(height):
                sums[r] = splat(0.0)
            own = cells[j : j + LANES]
            for start in range(0, size, in_vector):
                for lane in range(LANES):
                    square[lane] = load_bytes(numbers, head, own[min(lane, len(own) - 1)] * size + start)
                    ask_for(values[0], head, size, own, lane, start, in_vector)  # `mix` needs them next
                transpose(square)
                add_words(0, queries, numbers, square, start, sums)
            for r in range(height):
                store(scores, r, j, sums[r])

    return helper(named(score, height))


def mixer(height: int) -> Any:
    """`mix(...)` shrinks the partial results of `height` queries, and adds weights × the values in `cells`."""
    count = height * WIDTH

    def mix(weights: Any, keys: Any, values: Any, head: int, size: int, cells: Any, later: Any, out: Any) -> None:
        sums = registers(count, splat(0.0))
        for start in range(0, size, WIDTH * LANES):
            for r in range(height):
                for w in range(WIDTH):
                    sums[r * WIDTH + w] = load(out, r, MIXED + start + w * LANES) * load(out, r, SHRINK)
            for j in range(len(cells)):
                ask_for(keys[0], head, size, later, j, start, WIDTH * LANES)  # the next tile's
                for w in range(WIDTH):
                    value = read_vector(values, head, cells[j], size, start, w)
                    for r in range(height):
                        sums[r * WIDTH + w] = fma(value, broadcast(weights, r, j), sums[r * WIDTH + w])
            for r in range(height):
                for w in range(WIDTH):
                    store(out, r, MIXED + start + w * LANES, sums[r * WIDTH + w])

    return helper(named(mix, height))


def _by_count(make: Any) -> Any:
    """Return `kernel(count, arguments)`, which calls the variant for so many queries. One query runs as two."""
    two, three, four = map(make, range(2, MOST_QUERIES + 1))

    def kernel(count: int, arguments: Any) -> None:
        if count <= 2:
            two(*arguments)
        elif count == 3:
            three(*arguments)
        else:
            four(*arguments)

    return inlined(named(kernel, make.__name__))


score = _by_count(scorer)
mix = _by_count(mixer)
