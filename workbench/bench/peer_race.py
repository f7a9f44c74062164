"""Race engines on the same file, threads and tokens, in turns."""

import functools
import importlib.util
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

from workbench.backends.numba.threads import thread_count
from workbench.bench.peers import Setup, Test, Timer
from workbench.bench.worker import Worker
from workbench.engine.prefill import DEFAULT_BATCH_SIZE
from workbench.errors import WorkbenchError, one_of
from workbench.files import announce
from workbench.measure.machine import LoadWatch
from workbench.measure.turns import LONG_SECONDS, take_turns
from workbench.model.formats import DEFAULT_KV_TYPE
from workbench.model.model import Model, check_fits
from workbench.results.format import Measurement
from workbench.sources.loader import load

# Peer -> (module, package).
PEERS = {"llama.cpp": ("llama_cpp", "llama-cpp-python"), "transformers": ("transformers", "transformers")}


@dataclass(frozen=True)
class Timing:
    """One engine's rounds of one test."""

    setup: Setup
    test: Test
    version: str
    features: str
    gpu: str | None
    seconds: list[float]
    disturbed: bool = False
    device: str = "cpu"
    kv_type: str = DEFAULT_KV_TYPE

    @property
    def rates(self) -> list[float]:
        tokens = self.setup.sequences * (self.test.prompt + self.test.generated)
        return [tokens / seconds for seconds in self.seconds]


def installed(peer: str) -> bool:
    return importlib.util.find_spec(PEERS[peer][0]) is not None


def check_peers(peers: Sequence[str]) -> None:
    for peer in peers:
        if not installed(one_of("A peer", peer, PEERS)):
            raise WorkbenchError(
                f"{peer} is not installed. Install it with: {sys.executable} -m pip install {PEERS[peer][1]}"
            )


def race(
    entrants: Sequence[tuple[Timer | Worker, Test]], repeats: int, say: Callable[[str], object] = announce
) -> list[Timing]:
    """Engines take turns at a test. Its length may differ between them, as two models cut one text differently."""
    timers = [timer for timer, _ in entrants]
    abouts = [timer.about for timer in timers]
    test = entrants[0][1]
    warm_up = Test(min(32, *(own.prompt for _, own in entrants)), min(test.generated, 4), test.depth)
    scale = (test.prompt + test.generated) / (warm_up.prompt + warm_up.generated)
    if test.depth:
        say(f"{test.name}: filling the caches.")
    for timer in timers:
        timer.seconds(warm_up)  # compiles, loads, and touches every page
    if (expected := repeats * scale * sum(timer.seconds(warm_up) for timer in timers)) > LONG_SECONDS:
        say(f"{test.name}: this will take about {expected:.0f} s.")
    for timer, own in entrants:
        if timer.setup.backend == "torch":  # a graph for each shape of step is captured on first use
            timer.seconds(own)
    helpers = [timer.pid for timer in timers if isinstance(timer, Worker)]
    watch = LoadWatch(max(timer.setup.threads for timer in timers), helpers)
    rounds = take_turns([functools.partial(timer.seconds, own) for timer, own in entrants], repeats)
    disturbed = watch.disturbed()
    return [
        Timing(timer.setup, own, seconds=seconds, disturbed=disturbed, **about)
        for (timer, own), about, seconds in zip(entrants, abouts, rounds, strict=True)
    ]


def _peer_setups(peer: str, ours: Setup, device: str) -> Iterator[Setup]:
    theirs = Setup(peer, ours.path, ours.context, ours.threads, ours.batch_size, device=device, prompt=ours.prompt)
    theirs = replace(theirs, sequences=ours.sequences)
    if peer == "llama.cpp":
        theirs = replace(theirs, kv_type=ours.kv_type)
        yield theirs
    if theirs.kv_type != "q8_0":  # llama.cpp has a quantised cache only with flash attention
        yield replace(theirs, flash_attention=False)


def bench(
    ours: Setup, tests: Sequence[Test], peers: Sequence[str], repeats: int, say: Callable[[str], object] = announce
) -> Iterator[list[Timing]]:
    """For each test: our timing, then each peer's. llama.cpp's is its better one, with or without flash attention."""
    check_peers(peers)
    with ExitStack() as stack:
        workers = [Worker(ours, stack)]
        # The workers load side by side, unless the peers have to learn which device ours has got.
        device = workers[0].about["device"] if ours.backend == "torch" else "cpu"
        workers += [Worker(setup, stack) for peer in peers for setup in _peer_setups(peer, ours, device)]
        for test in sorted(tests, key=lambda test: test.depth):
            timings = race([(worker, test) for worker in workers], repeats, say)
            yield [
                min((t for t in timings if t.setup.name == name), key=lambda t: statistics.median(t.seconds))
                for name in (ours.name, *peers)
            ]


class Planned(NamedTuple):
    """One combination of `bench`'s lists."""

    source: str
    model: Model
    setup: Setup
    tests: list[Test]


def race_settings(planned: Sequence[Planned], repeats: int) -> list[Timing]:
    """Each combination's one test, all in turns. They run in this process, so that they can share their weights."""
    if len(planned) < 2:
        raise WorkbenchError("--chart needs something to vary. Give a flag a list, such as -b 64,512.")
    check_fits("Racing these settings", sum(model.nbytes for model in {own.model for own in planned}))
    return race([(Timer(own.setup, own.model), own.tests[0]) for own in planned], repeats)


def race_peers(
    model: Model, threads: int | None, prompt: int, generated: int, peers: Sequence[str], repeats: int
) -> list[Measurement]:
    """A lesson's race, on the model's own file, against those of `peers` that are installed."""
    for peer in peers:
        if not installed(peer):
            print(f"{peer} is left out. To race it: pip install {PEERS[peer][1]}")
    model.check_unchanged()
    threads = thread_count(threads)
    ours = Setup("workbench", str(model.path), max(prompt, generated), threads, DEFAULT_BATCH_SIZE)
    races = bench(ours, [Test(prompt, 0, 0), Test(0, generated, 0)], list(filter(installed, peers)), repeats)
    raced = load(model.path)  # in the file's own type, which `model` may have converted
    return [
        Measurement(
            arm=timing.setup.name + (" (float32)" if timing.setup.name == "transformers" else ""),
            model=model.name,
            weight_type=raced.stored_type if timing.setup.name == "llama.cpp" else raced.weight_type,
            device="cpu",
            threads=threads,
            prompt_tokens=timing.test.prompt,
            generated_tokens=timing.test.generated,
            metric="throughput",
            unit="tok/s",
            samples=timing.rates,
            disturbed=timing.disturbed,
        )
        for timings in races
        for timing in timings
    ]
