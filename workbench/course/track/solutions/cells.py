"""Stage 7: cells that sequences share, and the position index."""

import numpy as np

from workbench.course.track.given import Array, Pool, Weights
from workbench.course.track.parts import mine


def add_cell(pool: Pool, seq: int, position: int, token: int) -> int:
    cell = pool.free.pop()
    pool.tokens[cell] = token
    pool.positions[cell] = position
    pool.owners[cell].add(seq)
    pool.index[seq].append(cell)
    return cell


def count_before(pool: Pool, seq: int, position: int) -> int:
    cells = pool.index[seq]
    low = 0
    high = len(cells)
    while low < high:
        middle = (low + high) // 2
        if pool.positions[cells[middle]] < position:
            low = middle + 1
        else:
            high = middle
    return low


def previous_tokens(pool: Pool, seq: int, position: int, n: int) -> list[int]:
    found = []
    for wanted in range(position - n, position):
        count = mine.count_before(pool, seq, wanted + 1)
        found.append(pool.tokens[pool.index[seq][count - 1]] if count else -1)
    return found


def fork(pool: Pool, source: int, target: int, stop: int) -> None:
    shared = pool.index[source][: mine.count_before(pool, source, stop)]
    for cell in shared:
        pool.owners[cell].add(target)
    pool.index[target] = shared


def remove(pool: Pool, seq: int, start: int, stop: int) -> None:
    span = slice(mine.count_before(pool, seq, start), mine.count_before(pool, seq, stop))
    for cell in pool.index[seq][span]:
        pool.owners[cell].remove(seq)
        if not pool.owners[cell]:
            pool.positions[cell] = -1
            pool.free.append(cell)
    del pool.index[seq][span]


def pool_step(weights: Weights, pool: Pool, tokens: list[int], positions: Array, seqs: Array) -> Array:
    config = weights.config
    new = [mine.add_cell(pool, *row) for row in zip(seqs, positions, tokens, strict=True)]
    x = mine.embed(weights, tokens)
    for index, layer in enumerate(weights.layers):
        q, k, v = mine.project(weights, layer, x, positions)
        pool.keys[index, new] = k
        pool.values[index, new] = v
        attended = np.empty((len(x), config.heads * config.head_size), np.float32)
        for seq in set(seqs):
            rows = seqs == seq
            cells = pool.index[seq]
            visible = mine.causal_mask(positions[rows], np.array([pool.positions[c] for c in cells]))
            attended[rows] = mine.attention(q[rows], pool.keys[index, cells], pool.values[index, cells], visible)
        x = x + mine.matmul(attended, layer.attn_out)
        x = x + mine.feed_forward(layer, mine.norm(x, layer.ffn_norm, config.norm_eps))
    return x
