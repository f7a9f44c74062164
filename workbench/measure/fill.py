"""Reach a depth without prefilling all of it."""

import numpy as np

from workbench.engine.engine import Engine
from workbench.engine.model_runner import checked_engine
from workbench.errors import instance_of, whole_number

REAL_TOKENS = 64


def fill(engine: Engine, count: int, random: np.random.Generator, seq: int = 0) -> None:
    """Append `count` random tokens without running the model on more than the sequence's first few.

    The cells are real, so a lookup does its real work. Those that attention can see get copies of real K and V,
    so it does too. The text is meaningless.
    """
    cache = checked_engine(engine).cache
    whole_number("count", count, 0)
    instance_of("random", random, np.random.Generator, "a generator, such as np.random.default_rng(0)")
    config = engine.model.config
    cache.need(count)
    tokens = random.integers(config.vocab_size, size=count)
    if real := 0 if engine.length(seq) else min(count, REAL_TOKENS):
        engine.prefill(tokens[:real], seq=seq)
    if count > real:
        originals = cache.of(seq)[-REAL_TOKENS:].copy()
        start = engine.length(seq)
        widest = 0 if 0 in config.windows else max(config.windows)
        seen = cache.append(seq, np.arange(start, start + count - real), tokens[real:])[-widest:]
        cache.kv.copy(np.resize(originals, len(seen)), seen)
