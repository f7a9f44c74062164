# Written by check(), and again each time that this part passes. Checksum: 2fa2668d
import numpy as np
from workbench.lab import check, mine


def one_token(weights, cache, token):
    eps = weights.config.norm_eps
    positions = np.array([cache.length])
    visible = np.ones((1, cache.length + 1), bool)
    x = mine.embed(weights, [token])  # (1, width)
    for index, layer in enumerate(weights.layers):
        q, k, v = mine.project(weights, layer, x, positions)
        keys, values = cache.store(index, k, v)
        x = x + mine.matmul(mine.attention(q, keys, values, visible), layer.attn_out)
        x = x + mine.feed_forward(layer, mine.norm(x, layer.ffn_norm, eps))
    cache.length += 1
    return x
