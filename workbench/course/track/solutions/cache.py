"""Stage 3: the KV cache."""

from collections.abc import Callable

import numpy as np

from workbench.course.track.given import Array, Weights
from workbench.course.track.parts import mine
from workbench.model.config import Config


class KVCache:
    def __init__(self, config: Config, context: int) -> None:
        shape = (config.layers, context, config.kv_heads, config.head_size)
        self.keys = np.zeros(shape, np.float32)
        self.values = np.zeros(shape, np.float32)
        self.length = 0

    def store(self, index: int, k: Array, v: Array) -> tuple[Array, Array]:
        stop = self.length + len(k)
        if stop > self.keys.shape[1]:
            raise ValueError("The cache is full.")
        self.keys[index, self.length : stop] = k
        self.values[index, self.length : stop] = v
        return self.keys[index, :stop], self.values[index, :stop]


def one_token(weights: Weights, cache: KVCache, token: int) -> Array:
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


def naive_prefill(weights: Weights, cache: KVCache, prompt: list[int]) -> Array:
    for token in prompt:
        scores = mine.logits(weights, mine.one_token(weights, cache, token))
    return scores[0]  # (vocab_size,)


def generate_cached(weights: Weights, prompt: list[int], count: int, prefill: Callable[..., Array]) -> list[int]:
    cache = mine.KVCache(weights.config, len(prompt) + count)
    tokens = [int(prefill(weights, cache, prompt).argmax())]
    while len(tokens) < count:
        x = mine.one_token(weights, cache, tokens[-1])
        tokens.append(int(mine.logits(weights, x).argmax()))
    return tokens
