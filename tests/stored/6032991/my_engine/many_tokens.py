# Written by check(), and again each time that this part passes. Checksum: 151cffbf
import numpy as np
from workbench.lab import check, mine


def many_tokens(weights, cache, tokens):
    eps = weights.config.norm_eps
    stop = cache.length + len(tokens)
    positions = np.arange(cache.length, stop)
    visible = mine.causal_mask(positions, np.arange(stop))  # (rows, cached + rows)
    x = mine.embed(weights, tokens)  # (rows, width)
    for index, layer in enumerate(weights.layers):
        q, k, v = mine.project(weights, layer, x, positions)
        keys, values = cache.store(index, k, v)
        x = x + mine.matmul(mine.attention(q, keys, values, visible), layer.attn_out)
        x = x + mine.feed_forward(layer, mine.norm(x, layer.ffn_norm, eps))
    cache.length = stop
    return x
