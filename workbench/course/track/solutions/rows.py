"""Stage 1: all that works on each row alone."""

import numpy as np

from workbench.course.track.given import Array, Layer, Weights
from workbench.course.track.parts import mine


def embed(weights: Weights, tokens: list[int]) -> Array:
    return weights.embedding[tokens]  # (rows, width)


def norm(x: Array, gain: Array, eps: float) -> Array:
    mean_square = np.mean(x * x, axis=-1, keepdims=True)  # (rows, 1)
    return x / np.sqrt(mean_square + eps) * gain


def feed_forward(layer: Layer, x: Array) -> Array:
    gate = mine.matmul(x, layer.gate)  # (rows, ffn_width)
    up = mine.matmul(x, layer.up)
    sigmoid = (1 + np.tanh(gate / 2)) / 2
    return mine.matmul(gate * sigmoid * up, layer.down)  # (rows, width)


def logits(weights: Weights, x: Array) -> Array:
    normed = mine.norm(x, weights.output_norm, weights.config.norm_eps)
    return mine.matmul(normed, weights.output)  # (rows, vocab_size)


def softmax(scores: Array) -> Array:
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def forward_without_attention(weights: Weights, tokens: list[int]) -> Array:
    eps = weights.config.norm_eps
    x = mine.embed(weights, tokens)
    for layer in weights.layers:
        x = x + mine.feed_forward(layer, mine.norm(x, layer.ffn_norm, eps))
    return mine.logits(weights, x)
