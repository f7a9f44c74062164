"""Reach a depth without prefilling all of it."""

import numpy as np

from workbench.cache.hybrid import HybridCache
from workbench.cache.windows import NONE, SLACK, WindowPool
from workbench.engine.engine import Engine
from workbench.engine.model_runner import checked_engine
from workbench.errors import instance_of, whole_number

REAL_TOKENS = 64


def fill(engine: Engine, count: int, random: np.random.Generator, seq: int = 0) -> None:
    """Append `count` random tokens, without running the model on more than the sequence's first few.

    The cells are real, so a lookup does its real work. The cells that attention can see get copies of real keys and
    values, so attention does its real work too. The text is meaningless.
    """
    cache = checked_engine(engine).cache
    whole_number("count", count, 0)
    instance_of("random", random, np.random.Generator, "a generator, such as np.random.default_rng(0)")
    with cache.lock:
        start = engine.length(seq)
        index = cache.index[seq]
        engine.check_length(index.count + count)
        cache.need(count)
        tokens = random.integers(engine.model.config.vocab_size, size=count)
        if real := 0 if start else min(count, REAL_TOKENS):
            engine.prefill(tokens[:real], seq=seq)
        if count == real:
            return
        latest = index.cells[-REAL_TOKENS:].copy()
        added = cache.append(seq, np.arange(start + real, start + count), tokens[real:])
        for pool in cache.pools:
            originals = pool.slots_of(latest)
            cells = added
            if isinstance(
                pool, WindowPool
            ):  # only the latest cells get slots, and also those that a rewind has exposed
                cells = index.cells[index.window_start(index.next_position - SLACK, pool.group.window) :]
                cells = cells[pool.slots_of(cells) == NONE]
            slots = pool.find_slots(cells)
            pool.store.copy(np.resize(originals[originals != NONE], len(slots)), slots)  # slot 0, if none is left
            pool.assign(cells, slots)
            pool.checkpoint(index, index.count)  # a measurement usually decodes, and then rewinds to here
        if isinstance(cache, HybridCache):  # the last cell gets a copy of the sequence's latest state, or else 0s
            stamps = [cache.stamps[index.cells[length - 1]] for length in cache.checkpoints(seq)[-1:]]
            slot = cache.states.slot_of(stamps[0]) if stamps else NONE
            cache.put_states(added[-1:], cache.states.store.dump(np.array([slot])))
