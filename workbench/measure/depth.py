"""Decode deep in a context without prefilling all of it, and time the lookups and their upkeep alone."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from workbench.cache.cells import Cells
from workbench.cache.index import SequenceIndex
from workbench.engine.engine import Engine
from workbench.measure.arms import conditions, decode_greedily
from workbench.measure.timing import Arm
from workbench.model.model import Model

REAL_TOKENS = 64


def fill(engine: Engine, count: int, random: np.random.Generator, seq: int = 0) -> None:
    """Append `count` random tokens without running the model on more than the sequence's first few.

    The cells are real, so a lookup does its real work. Those that attention can see get copies of real K and V,
    so it does too. The text is meaningless.
    """
    cache, config = engine.cache, engine.model.config
    cache.need(count)
    tokens = random.integers(config.vocab_size, size=count)
    if real := 0 if engine.length(seq) else min(count, REAL_TOKENS):
        engine.prefill(tokens[:real], seq=seq)
    if count > real:
        originals, start = cache.of(seq)[-REAL_TOKENS:].copy(), engine.length(seq)
        seen = cache.append(seq, np.arange(start, start + count - real), tokens[real:])[-config.window :]
        engine._backend.copy_cells(np.resize(originals, len(seen)), seen)


def with_dense_attention(model: Model) -> Model:
    """The same weights, with no window: every token attends to all before it."""
    dense = copy.copy(model)
    dense.config = replace(model.config, window=0)
    return dense


def lookup_arm(engine: Engine, lookup: str, tokens: int, name: str = "") -> Arm:
    """Decode `tokens` tokens with one lookup, each round from the depth that the engine has now."""
    depth = engine.length()

    def before() -> None:
        engine.cache.seq_rm(0, depth, -1)
        engine.cache.lookup = lookup

    run, warm_up = (functools.partial(decode_greedily, engine, count) for count in (tokens, 1))
    sizes = conditions(engine, batch_size=1, generated_tokens=tokens, depth=depth)
    return Arm(name or lookup, run, tokens, sizes, before, warm_up, 1 / tokens)


def step_arm(engine: Engine, rows: int) -> Arm:
    """Steps of `rows` rows with logits for the last, from the depth that the engine has now."""
    depth, count = engine.length(), max(1, 8 // rows)

    def run() -> None:
        for _ in range(count):
            engine.cache.seq_rm(0, depth, -1)
            engine.prefill([0] * rows, batch_size=rows)

    return Arm("batched" if rows > 1 else "decode", run, rows * count, conditions(engine, batch_size=rows, depth=depth))


def _repeated(name: str, work: Callable[[], object], count: int, before: Callable[[], object], **sizes: int) -> Arm:
    def run() -> None:
        for _ in range(count):
            work()

    return Arm(name, run, count, sizes, before)


def bare_lookup_arm(depth: int, lookup: str) -> Arm:
    """`prev_tokens` alone, called from Python, in a pool of `depth` cells. Its "tokens" are calls."""
    cells = Cells(depth, lookup)
    cells.append(0, np.arange(depth), np.arange(depth))
    calls = 5000 if lookup == "index" else max(2, (100_000 if lookup == "scan" else 10_000_000) // depth)
    return _repeated(lookup, lambda: cells.prev_tokens(0, depth, 2), min(calls, 5000), lambda: None, depth=depth)


def upkeep_arms(rows: int, steps: int = 200) -> list[Arm]:
    """What a step of `rows` rows pays to keep the index, and to keep all the cells' books. Their "tokens" are steps."""
    cells, ids = Cells(rows * steps, "index"), np.arange(rows, dtype=np.int32)
    index = SequenceIndex(cells.positions)

    def forget() -> None:
        index.room, index.count = index.room[:0], 0  # growing is part of the upkeep

    return [
        _repeated("index alone", lambda: index.splice(index.count, index.count, ids), steps, forget, batch_size=rows),
        _repeated(
            "cells and index",
            lambda: cells.append(0, ids + cells.next_position(0), ids),
            steps,
            lambda: cells.seq_rm(0),
            batch_size=rows,
        ),
    ]
