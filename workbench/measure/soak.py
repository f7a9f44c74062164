"""A long, seeded conversation with forks, rewinds and rollovers, and the line through its timings."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.engine.engine import Engine
from workbench.measure.arms import conditions
from workbench.measure.depth import REAL_TOKENS, fill
from workbench.measure.machine import LoadWatch
from workbench.measure.results import Row

CONTEXTS_OF_TEXT = 2.7  # the first rollover comes after 1, each later one after another half
SPARE = 64  # cells kept free for a fork and for decoding


def conversation(engine: Engine, requests: int, seed: int, events: Counter[str]) -> Iterator[int]:
    """Bring the cache into the state of each request in turn, and yield the sequence that is to be decoded."""
    random, cache = np.random.default_rng(seed), engine.cache
    sizes = random.lognormal(0, 0.8, requests)
    engine.reset()
    for size in np.ceil(sizes / sizes.sum() * CONTEXTS_OF_TEXT * cache.size).astype(int).tolist():
        event = str(random.choice(["turn", "fork", "rewind"], p=[0.7, 0.15, 0.15])) if engine.length() else "turn"
        events[event] += 1
        if event == "rewind":  # the end of the last turn is edited and sent again
            dropped = int(random.integers(1, min(size, engine.length()) + 1))
            cache.seq_rm(0, engine.length() - dropped, -1)
            size += dropped
        while size:
            if cache.free <= SPARE:
                cache.roll_over(0, keep=REAL_TOKENS)
                events["rollover"] += 1
            fill(engine, count := min(size, cache.free - SPARE), random)
            size -= count
        if event == "fork":  # a side question shares the whole history
            cache.seq_cp(0, 1)
            fill(engine, SPARE // 4, random, seq=1)
        yield int(event == "fork")
        cache.seq_keep(0)


def _one_token(engine: Engine, seq: int, lookup: str) -> float:
    """Decode a token, and take it back, so that the next arm meets the very same cache. Milliseconds."""
    engine.cache.lookup, depth = lookup, engine.length(seq)
    start = time.perf_counter()
    engine.decode(0, seq, greedy=True)
    elapsed = time.perf_counter() - start
    engine.cache.seq_rm(seq, depth, -1)
    return 1000 * elapsed


def time_requests(engine: Engine, seqs: Iterator[int], arms: dict[str, str], repeats: int, seed: int) -> list[Row]:
    """A row for each request and arm. `arms` maps a name to its lookup; they take turns in shuffled order."""
    random, watch, found = np.random.default_rng(seed), LoadWatch(engine.threads), []
    for seq in seqs:
        _one_token(engine, seq, "index")  # the request's own work has pushed the weights out of the CPU's cache
        samples: dict[str, list[float]] = {name: [] for name in arms}
        for _ in range(repeats):
            for name in random.permutation(list(arms)):
                samples[name].append(_one_token(engine, seq, arms[name]))
        found += [(name, own, conditions(engine, depth=engine.length(seq))) for name, own in samples.items()]
    disturbed = watch.disturbed()
    return [
        Row(arm=name, metric="time per token", unit="ms", samples=own, disturbed=disturbed, **at)
        for name, own, at in found
    ]


class Fit(NamedTuple):
    """ms per token = a + b × depth / 1000."""

    a: float
    b: float
    r2: float

    def at(self, depth: float) -> float:
        return self.a + self.b * depth / 1000


def fit(rows: Sequence[Row]) -> Fit:
    """Least squares through each request's median."""
    depths, times = np.array([(row.depth or 0) / 1000 for row in rows]), np.array([row.median for row in rows])
    b, a = np.polyfit(depths, times, 1)
    return Fit(float(a), float(b), float(1 - np.var(times - a - b * depths) / np.var(times)))
