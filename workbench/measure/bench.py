"""Race engines on the same file, threads and tokens, in turns, each in its own process."""

import importlib.util
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from workbench.engine.prefill import DEFAULT_BATCH_SIZE
from workbench.errors import WorkbenchError, one_of
from workbench.files import announce, child_environment
from workbench.measure.contestants import Setup
from workbench.measure.machine import LoadWatch
from workbench.measure.results import Row
from workbench.measure.timing import LONG_SECONDS
from workbench.model.model import Model
from workbench.model.sources import load
from workbench.signals import kill_tree

# Peer -> (module, package).
PEERS = {"llama.cpp": ("llama_cpp", "llama-cpp-python"), "transformers": ("transformers", "transformers")}
SETTLE_SECONDS = 0.05  # the last contestant's threads spin for a moment before they sleep


class Test(NamedTuple):
    """Prefill `prompt` tokens, then decode `generated`, with `depth` tokens in the cache already."""

    prompt: int
    generated: int
    depth: int

    @property
    def name(self) -> str:
        parts = [f"{kind}{count}" for kind, count in (("pp", self.prompt), ("tg", self.generated)) if count]
        return "+".join(parts) + (f" @ d{self.depth}" if self.depth else "")


@dataclass(frozen=True)
class Timing:
    """One contestant's rounds of one test."""

    setup: Setup
    test: Test
    version: str
    features: str
    gpu: str | None
    seconds: list[float]
    disturbed: bool = False

    @property
    def rates(self) -> list[float]:
        return [(self.test.prompt + self.test.generated) / seconds for seconds in self.seconds]


def installed(peer: str) -> bool:
    return importlib.util.find_spec(PEERS[peer][0]) is not None


def check_peers(peers: Sequence[str]) -> None:
    for peer in peers:
        if not installed(one_of("A peer", peer, PEERS)):
            raise WorkbenchError(
                f"{peer} is not installed. Install it with: {sys.executable} -m pip install {PEERS[peer][1]}"
            )


class _Worker:
    def __init__(self, setup: Setup, stack: ExitStack) -> None:
        command = [sys.executable, "-m", "workbench.measure.contestants", json.dumps(asdict(setup))]
        pipe = subprocess.PIPE
        self.process: Any = stack.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=child_environment())
        )
        stack.callback(kill_tree, self.process)
        self.setup = setup

    def wait_until_ready(self) -> None:
        self.about = self._reply()
        self.pid = self.about.pop("pid")  # on Windows, a virtual environment's python.exe only launches the real one

    def _reply(self) -> dict[str, Any]:
        reply = json.loads(self.process.stdout.readline() or '{"error": "its process ended"}')
        if "error" in reply:
            raise WorkbenchError(f"{self.setup.name} failed on {self.setup.path}: {reply['error']}")
        return reply

    def seconds(self, test: Test) -> float:
        time.sleep(SETTLE_SECONDS)
        print(json.dumps(test), file=self.process.stdin, flush=True)
        return self._reply()["seconds"]


def _race(workers: list[_Worker], test: Test, repeats: int, say: Callable[[str], object]) -> list[Timing]:
    warm_up = Test(min(test.prompt, 32), min(test.generated, 4), test.depth)
    scale = (test.prompt + test.generated) / (warm_up.prompt + warm_up.generated)
    if test.depth:
        say(f"{test.name}: filling the caches.")
    for worker in workers:
        worker.seconds(warm_up)  # compiles, loads, and touches every page
    if (expected := repeats * scale * sum(worker.seconds(warm_up) for worker in workers)) > LONG_SECONDS:
        say(f"{test.name}: this will take about {expected:.0f} s.")
    for worker in workers:
        if worker.setup.backend != "numba":  # a graph for each shape of step is captured on first use
            worker.seconds(test)
    watch = LoadWatch(workers[0].setup.threads, [worker.pid for worker in workers])
    timings = [Timing(worker.setup, test, seconds=[], **worker.about) for worker in workers]
    turns = list(zip(workers, timings, strict=True))
    for _ in range(repeats):
        for worker, timing in turns:
            timing.seconds.append(worker.seconds(test))
        turns.reverse()
    disturbed = watch.disturbed()
    return [replace(timing, disturbed=disturbed) for timing in timings]


def bench(
    ours: Setup, tests: Sequence[Test], peers: Sequence[str], repeats: int, say: Callable[[str], object] = announce
) -> Iterator[list[Timing]]:
    """For each test: our timing, then each peer's. llama.cpp's is its better one, with or without flash attention."""
    check_peers(peers)
    setups = [replace(ours, in_race=bool(peers))]
    for peer in peers:
        flash = (True, False) if peer == "llama.cpp" else (False,)
        setups += [
            Setup(peer, ours.path, ours.context, ours.threads, ours.batch_size, flash_attention=f) for f in flash
        ]
    with ExitStack() as stack:
        workers = [_Worker(setup, stack) for setup in setups]  # they load side by side
        for worker in workers:
            worker.wait_until_ready()
        for test in sorted(tests, key=lambda test: test.depth):
            timings = _race(workers, test, repeats, say)
            yield [
                min((t for t in timings if t.setup.name == name), key=lambda t: statistics.median(t.seconds))
                for name in (ours.name, *peers)
            ]


def race_rows(model: Model, threads: int, prompt: int, generated: int, peers: Sequence[str], repeats: int) -> list[Row]:
    """A lesson's race, on the model's own file, against those of `peers` that are installed."""
    for peer in peers:
        if not installed(peer):
            print(f"{peer} is left out. To race it: pip install {PEERS[peer][1]}")
    model.check_unchanged()
    ours = Setup("workbench", str(model.path), max(prompt, generated), threads, DEFAULT_BATCH_SIZE)
    races = bench(ours, [Test(prompt, 0, 0), Test(0, generated, 0)], list(filter(installed, peers)), repeats)
    weight_type = load(model.path).weight_type  # the file's own, which `model` may have converted
    return [
        Row(
            arm=timing.setup.name + (" (float32)" if timing.setup.name == "transformers" else ""),
            model=model.name,
            weight_type=weight_type,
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
