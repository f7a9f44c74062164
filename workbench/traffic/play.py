"""Play requests against the real engine. The clock is the sum of its real steps, and skips the time when it is idle."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from workbench.engine.engine import Engine
from workbench.errors import WorkbenchError, instance_of, real_number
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
    instance_of("The engine", engine, Engine, "a wb.Engine")
    if not isinstance(arrivals, Sequence) or not arrivals or not all(isinstance(own, Arrival) for own in arrivals):
        raise WorkbenchError(f"play takes a list of at least one lab.Arrival, not {arrivals!r:.60}.")
    seconds = [real_number("An arrival's second", arrival.second, 0) for arrival in arrivals]
    if seconds != sorted(seconds):
        raise WorkbenchError("The arrivals must be in order of their seconds. Sort them.")
    engine.reset()
    scheduler = Scheduler(engine, policy, budget, share_prefixes=share_prefixes)
    trace = Trace(arrivals)
    requests = list[Request]()
    now = 0.0
    while scheduler.busy or len(requests) < len(arrivals):
        now = now if scheduler.busy else max(now, arrivals[len(requests)].second)
        arrived = [arrival for arrival in arrivals[len(requests) :] if arrival.second <= now]
        # Without a penalty, `same_answer` can judge the tokens by the model's own logits.
        requests += [scheduler.submit(own.prompt, own.max_tokens, repetition_penalty=1) for own in arrived]
        started = engine.clock()
        plan = scheduler.step()
        engine.wait()  # a step that wants no token returns before a GPU has done it
        start = now
        now = now + engine.clock() - started
        trace.steps.append((sum(rows for _, rows in plan), now - start))
        trace.most_cells = max(trace.most_cells, engine.context - engine.cache.free)
        for request, _ in plan:
            if request.error:
                raise request.error
            times = trace.token_times[index := requests.index(request)]
            trace.spans.append(Span(index, start, now, "decode" if times else "prefill"))
            times += [now] * (len(request.tokens) - len(times))
    trace.tokens = [request.tokens for request in requests]
    return trace
