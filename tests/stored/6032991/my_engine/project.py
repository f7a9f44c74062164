# Written by check(), and again each time that this part passes. Checksum: 902ad82c
from workbench.lab import check, mine


def project(weights, layer, x, positions):
    normed = mine.norm(x, layer.attn_norm, weights.config.norm_eps)
    shape = (len(x), -1, weights.config.head_size)
    q = mine.rope(mine.matmul(normed, layer.q).reshape(shape), positions, weights.frequencies)
    k = mine.rope(mine.matmul(normed, layer.k).reshape(shape), positions, weights.frequencies)
    v = mine.matmul(normed, layer.v).reshape(shape)
    return q, k, v
