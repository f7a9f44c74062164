# Written by check(), and again each time that this part passes. Checksum: b22f34f9
import numpy as np
from workbench.lab import check, mine


def pool_step(weights, pool, tokens, positions, seqs):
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
            visible = mine.causal_mask(
                positions[rows], np.array([pool.positions[c] for c in cells])
            )
            attended[rows] = mine.attention(
                q[rows], pool.keys[index, cells], pool.values[index, cells], visible
            )
        x = x + mine.matmul(attended, layer.attn_out)
        x = x + mine.feed_forward(layer, mine.norm(x, layer.ffn_norm, config.norm_eps))
    return x
