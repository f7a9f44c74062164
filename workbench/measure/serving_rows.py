"""Load tests on a real engine or server, and any load test's reports as result rows."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from workbench.engine.engine import Engine
from workbench.errors import WorkbenchError, instance_of
from workbench.files import announce
from workbench.measure.engine_arms import GraphWatch, conditions
from workbench.measure.machine import LoadWatch
from workbench.results.format import Measurement
from workbench.serving.policies import Policy
from workbench.serving.scheduler import DEFAULT_BUDGET
from workbench.serving.waiting import Admission
from workbench.traffic.driver import Report, Targets, check_reports, check_targets, check_workload, served, settings
from workbench.traffic.http_findings import http_figures, http_warnings
from workbench.traffic.workloads import Workload

TIMES = {"TTFT": "ttft", "TPOT": "tpot", "ITL": "itl", "latency": "latency"}
PERCENTILES = {"median": 50, "p90": 90, "p99": 99}


def serve(
    engine: Engine | str,
    workload: Workload,
    policy: str | Policy = "chunked",
    budget: int = DEFAULT_BUDGET,
    *,
    share_prefixes: bool = False,
    preempt: bool = False,
    admission: Admission | None = None,
    model: str | None = None,
    timeout: float | None = None,
) -> Report:
    """Empty the engine, and serve the workload on it. The options are those of `wb.Scheduler`.

    In place of an engine, this takes the URL of an OpenAI-compatible server. Only then do the last two options apply:
    `model` chooses among the server's models, and a request fails after `timeout` seconds without a chunk.
    """
    if isinstance(engine, str):
        if (policy, budget, share_prefixes, preempt, admission) != ("chunked", DEFAULT_BUDGET, False, False, None):
            raise WorkbenchError("A server has its own scheduler. Give the scheduler's options to lab.serving instead.")
        return _serve_url(engine, workload, model, timeout)
    if not isinstance(engine, Engine):
        raise WorkbenchError(f"serve takes an engine or a URL, not {engine!r:.40}. For a cost model, use simulate.")
    if (model, timeout) != (None, None):
        raise WorkbenchError("model and timeout are for a server's URL. With an engine, leave them out.")
    check_workload(workload, engine.context, engine.length_limit)
    options: dict[str, Any] = {"share_prefixes": share_prefixes, "preempt": preempt, "admission": admission}
    engine.reset()
    engine.decode(0)  # loads the kernels, so that no request waits for that
    engine.reset()
    watch = LoadWatch(engine.threads)
    try:
        with GraphWatch(engine) as graphs:
            requests = served(engine, workload, policy, budget, **options)
    finally:
        engine.reset()
    about = conditions(engine) | graphs.conditions() | settings(workload, policy, budget, engine.context, **options)
    return Report(requests, workload.rate, "measured", about, watch.disturbed())


def _serve_url(url: str, workload: Workload, model: str | None, timeout: float | None) -> Report:
    from workbench.traffic.remote import connect  # `import workbench` must not load aiohttp

    check_workload(workload)
    report = connect(url, model, timeout).serve(workload)
    for warning in http_warnings([report]):
        announce(f"warning: {warning}")
    return report


def _figures(report: Report, targets: Targets) -> Iterator[tuple[str, str, float]]:
    """(metric, unit, value)."""
    for name, attribute in TIMES.items():
        if len(times := report.times(attribute)):
            if name == "ITL" and len(times) != sum(len(request.token_times) - 1 for request in report.answered):
                name = "gap between chunks"
            for statistic, value in zip(PERCENTILES, np.percentile(times, list(PERCENTILES.values())), strict=True):
                yield f"{name}, {statistic}", "ms", 1000 * value
    yield "throughput", "tok/s", report.throughput
    yield "goodput", "requests/s", report.goodput(targets)
    yield "within the targets", "%", 100 * report.attainment(targets)
    yield from list(http_figures(report)) or [("preemptions", "", report.preemptions)]  # a client cannot see those


def load_rows(reports: Iterable[Report], targets: Targets, arm: str = "") -> list[Measurement]:
    """A row for each figure of each rate. Reports with the same rate and settings become its rounds."""
    rows: dict[object, Measurement] = {}
    check_targets(targets)
    instance_of("arm", arm, str, "text")
    for report in check_reports(reports):
        rate = {"rate": float(f"{report.rate:.6g}")} if math.isfinite(report.rate) else {}
        about = report.conditions | rate | {"requests": len(report.requests)}
        name = arm or ("real" if report.origin == "measured" else "simulated")
        for metric, unit, value in _figures(report, targets):
            key = (metric, report.origin, *about.items())
            earlier = rows.get(key)
            rows[key] = Measurement(
                arm=name,
                metric=metric,
                unit=unit,
                samples=[*(earlier.samples if earlier else ()), float(value)],
                origin=report.origin,
                disturbed=report.disturbed or bool(earlier and earlier.disturbed),
                conditions=about,
            )
    return list(rows.values())
