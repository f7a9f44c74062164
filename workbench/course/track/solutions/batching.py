"""Stage 4: split and batched prefill."""

import numpy as np

from workbench.course.track.given import Array, Weights
from workbench.course.track.parts import mine
from workbench.course.track.solutions.cache import KVCache


def split_prefill(weights: Weights, cache: KVCache, prompt: list[int]) -> Array:
    for token in prompt:
        x = mine.one_token(weights, cache, token)
    return mine.logits(weights, x)[0]


def many_tokens(weights: Weights, cache: KVCache, tokens: list[int]) -> Array:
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


def batched_prefill(weights: Weights, cache: KVCache, prompt: list[int], batch_size: int) -> Array:
    for first in range(0, len(prompt), batch_size):
        x = mine.many_tokens(weights, cache, prompt[first : first + batch_size])
    return mine.logits(weights, x[-1:])[0]


def prefill_edit(weights: Weights, cache: KVCache, old: list[int], new: list[int], batch_size: int) -> Array:
    kept = 0
    while kept < min(len(old), len(new) - 1) and old[kept] == new[kept]:
        kept += 1
    cache.length = kept
    return mine.batched_prefill(weights, cache, new[kept:], batch_size)
