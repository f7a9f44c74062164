"""The kernels that write to the KV cache and read from it.

A layer's keys, or its values, are a pair of arrays: the numbers, [kv head][cell][value], and their float16 scales,
[kv head][cell][block]. Only int8 numbers have scales, one for each Q8_BLOCK values of a head.
"""

from typing import Any

from workbench.backends.numba.buffers import CACHE_LINE
from workbench.backends.numba.rowwise import load_some, scale_and_inverse
from workbench.backends.numba.simd import (
    LANES,
    broadcast,
    butterflies,
    item_bytes,
    larger_magnitude,
    load,
    prefetch,
    registers,
    splat,
    store,
    store_some,
    transpose,
)
from workbench.backends.numba.tasks import rows_of, task
from workbench.jit import helper, inlined
from workbench.model.tensors import Q8_BLOCK

RUN = 2 * Q8_BLOCK  # values of a head that are read at once
RUN_VECTORS = RUN // LANES
BLOCK_VECTORS = Q8_BLOCK // LANES


@task
def hadamard(piece: int, _thread: int, x: Any, rows: int, width: int, span: int, out: Any) -> None:
    """Each `span` values of each row. `model/kv_rounding.py` says why an 8-bit cache needs it."""
    scale = splat(span**-0.5)
    for row in rows_of(piece, rows):
        for i in range(0, width, LANES):
            store(out, row, i, butterflies(load(x, row, i) * scale, span))
        apart = LANES
        while apart < span:
            for i in range(0, width, LANES):
                if not i & apart:
                    a = load(out, row, i)
                    b = load(out, row, i + apart)
                    store(out, row, i, a + b)
                    store(out, row, i + apart, a - b)
            apart *= 2


@inlined
def scale_index(cell: int, size: int, i: int) -> int:
    return cell * ((size + Q8_BLOCK - 1) // Q8_BLOCK) + i // Q8_BLOCK


@helper
def write_head(qkv: Any, row: int, start: int, size: int, cache: Any, head: int, cell: int) -> None:
    numbers, scales = cache
    if item_bytes(numbers) > 1:
        for i in range(0, size, LANES):
            store_some(numbers, head, cell * size + i, load(qkv, row, start + i), size - i)
        return
    for block in range(0, size, Q8_BLOCK):
        stop = min(block + Q8_BLOCK, size)
        largest = splat(0.0)
        for i in range(block, stop, LANES):
            largest = larger_magnitude(largest, load_some(qkv, row, start + i, stop - i))
        scale, inverse = scale_and_inverse(largest)
        store_some(scales, head, scale_index(cell, size, block), scale, 1)
        for i in range(block, stop, LANES):
            store_some(numbers, head, cell * size + i, load(qkv, row, start + i) * inverse, stop - i)


@task
def store_kv(piece: int, _thread: int, qkv: Any, cells: Any, keys: Any, values: Any, heads: int, size: int) -> None:
    kv_heads = len(keys[0])
    for row in rows_of(piece, len(cells)):
        for head in range(kv_heads):
            write_head(qkv, row, (heads + head) * size, size, keys, head, cells[row])
            write_head(qkv, row, (heads + kv_heads + head) * size, size, values, head, cells[row])


@inlined
def read_vector(cache: Any, head: int, cell: int, size: int, start: int, number: int) -> Any:
    """A cell's vector `number`, counted from its value `start`, as floats. Those past `size` mean nothing."""
    numbers, scales = cache
    vector = load(numbers, head, cell * size + start + number * LANES)
    if item_bytes(numbers) > 1:
        return vector
    return vector * broadcast(scales, head, scale_index(cell, size, start) + number // BLOCK_VECTORS)


@inlined
def prefetch_run(cache: Any, head: int, at: int) -> None:
    numbers = cache[0]
    for i in range(0, RUN, CACHE_LINE // item_bytes(numbers)):
        prefetch(numbers, head, at + i)


@helper
def gather_keys(keys: Any, values: Any, head: int, size: int, cells: Any, out: Any) -> None:
    """out[i][j] = value i of the key in cells[j], so that a vector's lanes are different keys."""
    runs = registers(RUN, splat(0.0))  # [vector of the run][key]
    square = registers(LANES, splat(0.0))
    for at in range(RUN):
        runs[at] = splat(0.0)
    for j in range(0, len(cells), LANES):
        for start in range(0, size, RUN):
            for lane in range(min(LANES, len(cells) - j)):
                cell = cells[j + lane]
                prefetch_run(values, head, cell * size + start)  # `gather_values` needs them next
                for v in range(RUN_VECTORS):
                    runs[v * LANES + lane] = read_vector(keys, head, cell, size, start, v)
            for i in range(0, min(RUN, size - start), LANES):
                for lane in range(LANES):
                    square[lane] = runs[i + lane]
                transpose(square)
                for lane in range(LANES):
                    store(out, start + i + lane, j, square[lane])


@helper
def gather_values(keys: Any, values: Any, head: int, size: int, cells: Any, out: Any) -> None:
    """out[j] = the value in cells[j]. They are taken in pairs, so an odd one out comes twice."""
    for start in range(0, size, RUN):
        for j in range(len(cells) + len(cells) % 2):
            cell = cells[min(j, len(cells) - 1)]
            prefetch_run(keys, head, (cell + len(cells)) * size + start)  # the next tile most likely follows this one
            for v in range(RUN_VECTORS):
                store(out, j, start + v * LANES, read_vector(values, head, cell, size, start, v))
