"""Stage 2: attention, and text without a cache."""

import numpy as np

from workbench.course.track.given import Array, Layer, Weights
from workbench.course.track.parts import mine


def causal_mask(query_positions: Array, key_positions: Array) -> Array:
    return key_positions[None, :] <= query_positions[:, None]  # (rows, cells)


def attend_head(q: Array, k: Array, v: Array, visible: Array) -> Array:
    scores = q @ k.T / q.shape[-1] ** 0.5  # (rows, cells)
    shares = mine.softmax(np.where(visible, scores, -np.inf))
    return shares @ v  # (rows, head_size)


def attention(q: Array, k: Array, v: Array, visible: Array) -> Array:
    heads = q.shape[1]
    group = heads // k.shape[1]
    outputs = []
    for head in range(heads):
        shared = head // group
        outputs.append(mine.attend_head(q[:, head], k[:, shared], v[:, shared], visible))
    return np.concatenate(outputs, axis=1)  # (rows, heads × head_size)


def rope(x: Array, positions: Array, frequencies: Array) -> Array:
    angles = positions[:, None, None] * frequencies  # (rows, 1, head_size / 2)
    a = x[..., 0::2]
    b = x[..., 1::2]
    pairs = [a * np.cos(angles) - b * np.sin(angles), a * np.sin(angles) + b * np.cos(angles)]
    return np.stack(pairs, axis=-1).reshape(x.shape).astype(np.float32)


def project(weights: Weights, layer: Layer, x: Array, positions: Array) -> tuple[Array, Array, Array]:
    normed = mine.norm(x, layer.attn_norm, weights.config.norm_eps)
    shape = (len(x), -1, weights.config.head_size)
    q = mine.rope(mine.matmul(normed, layer.q).reshape(shape), positions, weights.frequencies)
    k = mine.rope(mine.matmul(normed, layer.k).reshape(shape), positions, weights.frequencies)
    v = mine.matmul(normed, layer.v).reshape(shape)
    return q, k, v


def forward(weights: Weights, tokens: list[int]) -> Array:
    eps = weights.config.norm_eps
    positions = np.arange(len(tokens))
    visible = mine.causal_mask(positions, positions)
    x = mine.embed(weights, tokens)
    for layer in weights.layers:
        q, k, v = mine.project(weights, layer, x, positions)
        x = x + mine.matmul(mine.attention(q, k, v, visible), layer.attn_out)
        x = x + mine.feed_forward(layer, mine.norm(x, layer.ffn_norm, eps))
    return mine.logits(weights, x)  # (rows, vocab_size)


def generate(weights: Weights, prompt: list[int], count: int) -> list[int]:
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(mine.forward(weights, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
