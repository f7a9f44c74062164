# Written by check(), and again each time that this part passes. Checksum: ed8ec8c7
import torch
from workbench.lab import check, mine


def torch_step(weights, keys, values, tokens, positions):
    eps = weights.config.norm_eps
    shape = (len(tokens), -1, weights.config.head_size)
    x = weights.embedding[tokens]  # (rows, width)
    for index, layer in enumerate(weights.layers):
        normed = mine.torch_norm(x, layer.attn_norm, eps)
        q, k, v = (mine.matmul(normed, w).reshape(shape) for w in (layer.q, layer.k, layer.v))
        q = mine.torch_rope(q, positions, weights.frequencies)
        keys[index, positions] = mine.torch_rope(k, positions, weights.frequencies)
        values[index, positions] = v
        attended = mine.torch_attention(q, keys[index], values[index], positions)
        x = x + mine.matmul(attended, layer.attn_out)
        normed = mine.torch_norm(x, layer.ffn_norm, eps)
        gate = torch.nn.functional.silu(mine.matmul(normed, layer.gate))
        x = x + mine.matmul(gate * mine.matmul(normed, layer.up), layer.down)
    return x
