"""Seeded inputs, small enough to print and to follow by hand."""

import functools
from collections.abc import Iterator

import numpy as np

from workbench.course.track.given import Array, Weights, arrange
from workbench.model.config import Config

# No two sizes are equal, so that no mixed-up axis goes unnoticed, and eps is large enough to matter.
CONFIG = Config(
    layers=2, width=10, ffn_width=14, heads=6, kv_heads=3, head_size=4, vocab_size=29, context=64, norm_eps=0.05
)


def values(*shape: int, seed: int = 0) -> Array:
    """Return seeded random numbers, rounded to one decimal so that a message can print them exactly."""
    return np.random.default_rng([seed, *shape]).normal(0, 1, shape).round(1).astype(np.float32)


def some_tokens(count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng([seed, count]).integers(CONFIG.vocab_size, size=count).tolist()


def draws(count: int) -> Iterator[np.random.Generator]:
    """Yield a random generator for each of `count` cases. Random cases catch mistakes that the written ones miss."""
    return map(np.random.default_rng, range(count))


@functools.cache
def tiny_weights() -> Weights:
    shapes = CONFIG.tensor_shapes()

    def read(name: str) -> Array:
        random = values(*shapes[name], seed=list(shapes).index(name))
        if random.ndim == 1:
            return 1 + 0.3 * random
        return random if name.startswith("token_embd") else 1.5 * random / np.sqrt(random.shape[1])

    return arrange(CONFIG, read, np.array([1.0, 0.1]))
