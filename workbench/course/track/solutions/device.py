"""Stage 6: the same steps on a torch device."""

import torch
from torch import Tensor

from workbench.course.track.given import Weights
from workbench.course.track.parts import mine


def torch_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt((x * x).mean(dim=-1, keepdim=True) + eps) * gain


def torch_rope(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    angles = positions[:, None, None] * frequencies  # (rows, 1, head_size / 2)
    a = x[..., 0::2]
    b = x[..., 1::2]
    pairs = [a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()]
    return torch.stack(pairs, dim=-1).flatten(-2)


def torch_attention(q: Tensor, keys: Tensor, values: Tensor, positions: Tensor) -> Tensor:
    rows, heads, size = q.shape
    cells, kv_heads, _ = keys.shape
    visible = torch.arange(cells, device=q.device) <= positions[:, None]  # (rows, cells)
    grouped = q.reshape(rows, kv_heads, heads // kv_heads, size)
    scores = torch.einsum("rkgs,cks->kgrc", grouped, keys) / size**0.5
    shares = scores.masked_fill(~visible, -torch.inf).softmax(dim=-1)
    return torch.einsum("kgrc,cks->rkgs", shares, values).reshape(rows, -1)


def torch_step(weights: Weights, keys: Tensor, values: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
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


def torch_generate(weights: Weights, prompt: list[int], count: int, batch_size: int) -> list[int]:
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
    return tokens[len(prompt) :].tolist()  # the only read
