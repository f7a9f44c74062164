"""Play requests against the real engine. The clock is the sum of its real steps, and skips the time when it is idle."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from workbench.engine.engine import Engine
from workbench.engine.generation import Generation
from workbench.engine.sampling import Sampler
from workbench.engine.step import Step
from workbench.files import announce
from workbench.measure.arms import conditions
from workbench.measure.machine import LoadWatch
from workbench.measure.results import Row
from workbench.measure.timing import LONG_SECONDS, Arm
from workbench.serving.policies import Policy
from workbench.serving.request import Request
from workbench.serving.scheduler import Scheduler


class Arrival(NamedTuple):
    second: float
    prompt: list[int]
    max_tokens: int


class Span(NamedTuple):
    """One request's part in one step."""

    request: int
    start: float
    end: float
    phase: str


@dataclass
class Trace:
    arrivals: Sequence[Arrival]
    spans: list[Span] = field(default_factory=list)
    steps: list[tuple[int, float]] = field(default_factory=list)  # (rows, seconds)
    token_times: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    tokens: list[list[int]] = field(default_factory=list)
    most_cells: int = 0

    def metrics(self) -> dict[tuple[str, str], float]:
        """By (metric, unit). Percentiles are of all requests together."""
        firsts = [times[0] - self.arrivals[index].second for index, times in self.token_times.items() if times] or [0.0]
        gaps = [float(gap) for times in self.token_times.values() for gap in np.diff(times)] or [0.0]
        found = {("throughput", "tok/s"): sum(map(len, self.tokens)) / (self.spans[-1].end - self.arrivals[0].second)}
        for name, seconds in (("first token", firsts), ("gap", gaps)):
            for statistic, percent in (("median", 50), ("p99", 99), ("worst", 100)):
                found[f"{name}, {statistic}", "ms"] = 1000 * float(np.percentile(seconds, percent))
        return found


def play(
    engine: Engine, arrivals: Sequence[Arrival], policy: str | Policy, budget: int, share_prefixes: bool = False
) -> Trace:
    engine.reset()
    scheduler, trace = Scheduler(engine, policy, budget, share_prefixes=share_prefixes), Trace(arrivals)
    requests, now = list[Request](), 0.0
    while scheduler.busy or len(requests) < len(arrivals):
        now = now if scheduler.busy else max(now, arrivals[len(requests)].second)
        requests += [scheduler.submit(a.prompt, a.max_tokens) for a in arrivals[len(requests) :] if a.second <= now]
        started = time.perf_counter()
        plan = scheduler.step()
        start, now = now, now + time.perf_counter() - started
        trace.steps.append((sum(rows for _, rows in plan), now - start))
        trace.most_cells = max(trace.most_cells, engine.context - engine.cache.free)
        for request, _ in plan:
            times = trace.token_times[index := requests.index(request)]
            trace.spans.append(Span(index, start, now, "decode" if times else "prefill"))
            times += [now] * (len(request.tokens) - len(times))
    trace.tokens = [request.tokens for request in requests]
    return trace


def play_in_turns(
    engine: Engine, arrivals: Sequence[Arrival], arms: Sequence[tuple[str, int]], repeats: int
) -> tuple[list[Row], list[Trace]]:
    """Each (policy, budget) once a round. Returns a row for each arm and metric, and each arm's last trace."""
    tokens = sum(len(arrival.prompt) for arrival in arrivals)
    print(
        f"Playing {len(arrivals)} requests ({tokens:,} prompt tokens) under {len(arms)} policies, {repeats} times each."
    )
    watch, traces = LoadWatch(engine.threads), list[list[Trace]]([] for _ in arms)
    turns = list(zip(arms, traces, strict=True))
    for _ in range(repeats):
        for (policy, budget), own in turns:
            own.append(play(engine, arrivals, policy, budget))
            if sum(map(len, traces)) == 1:
                expected = sum(seconds for _, seconds in own[0].steps) * (len(arms) * repeats - 1)
                if expected > LONG_SECONDS:
                    announce(f"This will take about {expected:.0f} s more.")
        turns.reverse()
    disturbed, rows = watch.disturbed(), []
    for (policy, budget), own in zip(arms, traces, strict=True):
        metrics, where = [trace.metrics() for trace in own], conditions(engine, batch_size=budget)
        rows += [
            Row(arm=policy, metric=key[0], unit=key[1], samples=[m[key] for m in metrics], disturbed=disturbed, **where)
            for key in metrics[0]
        ]
    return rows, [own[-1] for own in traces]


def batched_decode_arm(engine: Engine, sequences: int, steps: int) -> Arm:
    """`sequences` sequences decode together, one row each."""

    def run() -> None:
        tokens = np.arange(sequences)
        for position in range(steps):
            tokens = engine.step(
                Step(tokens, [position] * sequences, range(sequences), [True] * sequences, greedy=True)
            )

    return Arm(
        "decode", run, sequences * steps, conditions(engine, batch_size=sequences, generated_tokens=steps), engine.reset
    )


def first_token_arm(engine: Engine, earlier: list[int], prompt: list[int], share_prefixes: bool) -> Arm:
    """One request up to its first token, after another has come and gone. Its "tokens" are requests."""
    schedulers: list[Scheduler] = []

    def serve(tokens: list[int]) -> None:
        schedulers[0].submit(tokens, 1)
        schedulers[0].run()

    def before() -> None:
        engine.reset()
        schedulers[:] = [Scheduler(engine, budget=512, share_prefixes=share_prefixes)]
        if share_prefixes:  # without sharing, it would leave nothing behind
            serve(earlier)

    name = "shared" if share_prefixes else "recomputed"
    return Arm(name, lambda: serve(prompt), 1, conditions(engine, prompt_tokens=len(prompt)), before)


def speculation_arm(
    engine: Engine, prompt: list[int], tokens: int, temperature: float, seed: int, draft: str | None
) -> tuple[Arm, Callable[[], Generation]]:
    """Decode after `prompt`, whose prefill is not timed; and a function that does the same and returns the books."""

    def run() -> Generation:
        generation = Generation(engine, prompt, tokens, Sampler(temperature, seed=seed), reuse=True, draft=draft)
        list(generation)
        return generation

    def before() -> None:
        list(engine.generate(prompt, 1, reuse=True))

    made = max(1, len(run().made))
    sizes = conditions(engine, generated_tokens=made, depth=len(prompt))
    return Arm("speculative" if draft else "decode", run, made, sizes, before), run
