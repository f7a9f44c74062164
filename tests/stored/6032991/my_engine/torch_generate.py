# Written by check(), and again each time that this part passes. Checksum: 6abeec07
import torch
from workbench.lab import check, mine


def torch_generate(weights, prompt, count, batch_size):
    config = weights.config
    device = weights.embedding.device
    context = len(prompt) + count
    keys = torch.zeros((config.layers, context, config.kv_heads, config.head_size), device=device)
    values = torch.zeros_like(keys)
    positions = torch.arange(context, device=device)
    tokens = torch.tensor(prompt + [0] * count, device=device)
    for first in range(0, len(prompt), batch_size):
        rows = slice(first, min(first + batch_size, len(prompt)))
        x = mine.torch_step(weights, keys, values, tokens[rows], positions[rows])
    for position in range(len(prompt), context):
        rows = slice(position, position + 1)
        normed = mine.torch_norm(x[-1:], weights.output_norm, config.norm_eps)
        tokens[rows] = mine.matmul(normed, weights.output).argmax(dim=-1)
        if position + 1 < context:
            x = mine.torch_step(weights, keys, values, tokens[rows], positions[rows])
    return tokens[len(prompt) :].tolist()
