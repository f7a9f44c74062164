"""Serve a workload, and judge it against latency targets. The engine may be real or simulated."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.engine.engine import Engine
from workbench.errors import WorkbenchError, instance_of, one_of, real_number
from workbench.serving.executor import EngineExecutor, Executor
from workbench.serving.policies import Policy
from workbench.serving.request import Request, Timed
from workbench.serving.scheduler import Scheduler
from workbench.serving.waiting import Admission
from workbench.traffic.workloads import Workload


def exact(value: float) -> str:
    """A number as it was typed: 1,125 or 99.9."""
    return f"{float(f'{value:.9g}'):,.15g}"


def percent(share: float) -> str:
    """Rounded down, so that a share with any miss is never shown as 100%."""
    return f"{exact(math.floor(10_000 * share + 1e-9) / 100)}%"


class HttpDetails(NamedTuple):
    """What a client knows about a request beside its tokens' times."""

    late: float  # seconds from its planned arrival until the client sent it
    chunk_times: NDArray[np.float64] = np.empty(0)
    prompt_tokens: int = 0  # by the server's count
    cached_tokens: int = 0
    planned_prompt_tokens: int = 0
    surplus_tokens: int = 0  # that the answer had beyond what was asked for. A shorter answer makes this negative.
    error: str | None = None
    failed_at: float = 0.0


@dataclass(frozen=True)
class Served(Timed):
    """What is kept of a request that has ended. One that has failed has no token times."""

    arrival: float
    token_times: NDArray[np.float64]
    preemptions: int = 0
    over_http: HttpDetails | None = None

    @property
    def error(self) -> str | None:
        return self.over_http.error if self.over_http else None

    @property
    def end(self) -> float:
        """The second of its last token, or of its failure."""
        return self.over_http.failed_at if self.over_http and self.error else float(self.token_times[-1])

    @property
    def itl(self) -> list[float]:
        """Over HTTP, these are the gaps between chunks, which are all that a client can see."""
        return np.diff(self.over_http.chunk_times if self.over_http else self.token_times).tolist()


@dataclass(frozen=True)
class Targets:
    """Limits in seconds; None is no limit. A load meets them if this `share` of its requests meets all."""

    ttft: float | None = None
    tpot: float | None = None
    latency: float | None = None
    share: float = 0.9

    def __post_init__(self) -> None:
        real_number("The share of requests", self.share, 0.01, 1)
        for name, limit in self.limits.items():
            real_number(f"The limit on {name}", limit, 1e-9)

    @property
    def limits(self) -> dict[str, float]:
        return {name: limit for name in ("ttft", "tpot", "latency") if (limit := getattr(self, name)) is not None}

    @property
    def text(self) -> str:
        names = {"ttft": "TTFT", "tpot": "TPOT", "latency": "latency"}
        limits = [f"{names[name]} ≤ {exact(1000 * limit)} ms" for name, limit in self.limits.items()]
        return " and ".join(limits) or "no limit"

    def met_by(self, request: Timed) -> bool:
        """A failed request misses. An answer of one token has no TPOT, and so cannot miss that limit."""
        if getattr(request, "error", None):
            return False
        return all((getattr(request, name) or 0) <= limit for name, limit in self.limits.items())

    def reached_by(self, attainment: float) -> bool:
        return attainment >= self.share - 1e-12  # as floats, 99.9 / 100 is more than 999 / 1000


@dataclass(frozen=True, repr=False)
class Report:
    """One workload, served once. `origin` is "measured", or for a simulation "estimated"."""

    requests: Sequence[Served]
    rate: float
    origin: str = "measured"
    conditions: dict[str, Any] = field(default_factory=dict)
    disturbed: bool = False

    def __repr__(self) -> str:
        failed = len(self.requests) - len(self.answered)
        failures = f", of which {failed:,} failed" if failed else ""
        return f"<Report, {self.origin}: {len(self.requests):,} requests in {self.seconds:,.1f} s{failures}>"

    @property
    def answered(self) -> list[Served]:
        """The requests that have not failed."""
        return [request for request in self.requests if not request.error]

    @property
    def seconds(self) -> float:
        """From the first arrival to the last token."""
        return float(max(r.end for r in self.requests) - min(r.arrival for r in self.requests))

    @property
    def throughput(self) -> float:
        """Generated tokens a second."""
        return sum(len(request.token_times) for request in self.requests) / self.seconds

    @property
    def preemptions(self) -> int:
        return sum(request.preemptions for request in self.requests)

    def times(self, name: str) -> NDArray[np.float64]:
        """Each request's "ttft", "tpot" or "latency"; or with "itl" all their gaps, pooled."""
        if one_of("The time", name, ("ttft", "tpot", "itl", "latency")) == "itl":
            return np.concatenate([request.itl for request in self.requests])
        return np.array([time for request in self.requests if (time := getattr(request, name)) is not None])

    def attainment(self, targets: Targets) -> float:
        """The share of requests that meet all the limits."""
        check_targets(targets)
        return sum(map(targets.met_by, self.requests)) / len(self.requests)

    def goodput(self, targets: Targets) -> float:
        """Those requests a second."""
        return self.attainment(targets) * len(self.requests) / self.seconds

    def meets(self, targets: Targets) -> bool:
        """Whether this test met the targets. `capacity` says whether its rate would hold for a long run."""
        attainment = self.attainment(targets)
        return targets.reached_by(attainment)


def check_targets(targets: Targets) -> None:
    instance_of("The targets", targets, Targets, "a lab.Targets, such as lab.Targets(ttft=1.0)")


def check_reports(reports: Iterable[Report] | Report) -> list[Report]:
    """One report alone counts as a list of one."""
    found = list(reports) if isinstance(reports, Iterable) else [reports]
    return [instance_of("Each report", own, Report, "a result of lab.serve or lab.simulate") for own in found]


def check_workload(workload: Workload, cells: int | None = None, max_model_len: float = math.inf) -> None:
    """Refuse a workload with a request that the scheduler would refuse in the middle of the test."""
    if not isinstance(workload, Workload):
        raise WorkbenchError(
            f"This takes a workload, from lab.Workload.random or lab.read_trace, not {workload!r:.40}."
        )
    if cells is not None and workload.longest > cells:
        raise WorkbenchError(
            f"The longest request may need {workload.longest:,} cells, of which {workload.asked:,} are for max_tokens, "
            f"and there are {cells:,}. Scale the workload's lengths down, ask for fewer tokens, or give it more cells."
        )
    if (tokens := workload.longest + 1) > max_model_len:  # an answer's last token counts here, but needs no cell
        raise WorkbenchError(
            f"The longest request may have {tokens:,} tokens, of which {workload.asked:,} are for max_tokens, and the "
            f"engine's max_model_len is {max_model_len:,}. Scale the workload's lengths down, ask for fewer tokens, "
            "or make the engine with a larger max_model_len."
        )


def _name(choice: object) -> str:
    return getattr(choice, "__name__", str(choice))


def settings(
    workload: Workload,
    policy: str | Policy,
    budget: int,
    cells: int,
    share_prefixes: bool,
    preempt: bool,
    admission: Admission | None,
) -> dict[str, Any]:
    """Return how a workload was served, as the conditions of a result."""
    conditions = {
        "policy": _name(policy),
        "batch_size": budget,
        "cells": cells,
        "admission": "preempt" if preempt else "reserve",
        "prefixes": "shared" if share_prefixes else "recomputed",
    }
    if admission is not None:
        conditions["admission_order"] = _name(admission)
    if any(call.priority for call in workload.calls):
        conditions["priorities"] = "used"
    return conditions


def served(
    engine: Engine | Executor, workload: Workload, policy: str | Policy, budget: int, **options: Any
) -> list[Served]:
    """Each request counts from its own second, even if a step is under way then. Idle time is skipped."""
    check_workload(workload, engine.context, engine.length_limit)
    executor = engine if isinstance(engine, Executor) else EngineExecutor(engine)
    scheduler = Scheduler(executor, policy, budget, **options)
    calls = workload.calls
    prompts = workload.prompts(executor.vocab_size)
    places: dict[Request, int] = {}
    ended: dict[int, Served] = {}
    arrived = 0
    while len(ended) < len(calls):
        if not places:
            executor.skip_to(calls[arrived].second)
        while arrived < len(calls) and (call := calls[arrived]).second <= executor.clock():
            lengths: dict[str, Any] = {"max_tokens": workload.asked, "answer_tokens": call.answer_tokens}
            places[scheduler.submit(next(prompts), arrival=call.second, priority=call.priority, **lengths)] = arrived
            arrived += 1
        for request, _ in scheduler.step():
            if request.error:  # its times would pass for those of a short answer
                raise request.error
            if request.finished:
                ended[places.pop(request)] = Served(request.arrival, np.array(request.token_times), request.preemptions)
    return [ended[place] for place in range(len(calls))]
