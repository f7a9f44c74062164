"""Sizing: the fewest devices that serve a workload within its targets, and how to divide them.

Each copy of the model, a *replica*, is taken to get an equal share of the requests, chosen at random. So one simulated
replica at that share of the rate stands for all of them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from tabulate import tabulate

from workbench.cost.devices import Device
from workbench.cost.estimate import estimate
from workbench.cost.estimate_report import LLAMA_CPP, Estimate
from workbench.cost.simulator import simulate
from workbench.cost.subject import subject
from workbench.errors import WorkbenchError, one_of, real_number
from workbench.model.config import Config
from workbench.model.formats import DEFAULT_KV_TYPE
from workbench.model.model import Model
from workbench.sources.loader import Source
from workbench.traffic.driver import Report, Targets, check_targets, check_workload, exact
from workbench.traffic.steady_state import FEWEST_TO_BE_SURE, judge
from workbench.traffic.workloads import Workload

SPLITS = (1, 2, 4, 8)  # devices in a replica. The published runs go up to 8, which is one server.
CROWD = 512  # requests that come at once, to find the rate that saturates a replica
LIGHTEST_LOAD = 1 / 64  # of that rate. If the targets fail even there, more replicas cannot help.
SCHEDULER_OPTIONS = ("policy", "budget", "share_prefixes", "preempt", "admission")
DEFAULT_LINK = 50.0  # GB/s: a network card of 400 Gbit/s for each device


class Layout(NamedTuple):
    """Replicas that prefill and decode; or, if there are `decode_replicas`, that only prefill."""

    tensor_parallel: int  # devices in each replica
    replicas: int
    decode_replicas: int = 0

    @property
    def devices(self) -> int:
        return self.tensor_parallel * (self.replicas + self.decode_replicas)

    @property
    def text(self) -> str:
        size = f"{self.tensor_parallel} device{'s' * (self.tensor_parallel > 1)}"
        if self.decode_replicas:
            return f"{self.replicas} prefill and {self.decode_replicas} decode replicas of {size} each"
        return f"{self.replicas} replica{'s' * (self.replicas > 1)} of {size}"


@dataclass(frozen=True, repr=False)
class Sizing:
    """`layouts` has the fewest replicas for each kind of layout that can meet the targets, the best layout first."""

    rate: float
    targets: Targets
    layouts: list[Layout]
    estimates: dict[int, Estimate]  # of one replica under load, for each split in which the longest request fits

    @property
    def best(self) -> Layout | None:
        return self.layouts[0] if self.layouts else None

    @property
    def finding(self) -> str:
        own = self.estimates[self.best.tensor_parallel if self.best else max(self.estimates)]
        question = (
            f"{own.model} in {own.weight_type} at {exact(self.rate)} requests a second, with {self.targets.text} for "
            f"{exact(100 * self.targets.share)}% of them"
        )
        if not self.best:
            answer = (
                f"no number of {own.device.title} serves {question}, because even a light load misses. Loosen a target"
            )
            return f"ESTIMATE, not measured: {answer}, or take a faster device."
        answer = f"{self.best.devices} × {own.device.title} serve {question}, as {self.best.text}"
        return f"ESTIMATE, not measured: {answer}. That leaves no headroom. {own.error_text}"

    def __repr__(self) -> str:
        rows = [(layout.devices, layout.text) for layout in self.layouts]
        return f"{tabulate(rows, ['devices', 'layout'])}\n\n{self.finding}" if rows else self.finding


def _fewest_replicas(serve: Callable[[Workload], Report], workload: Workload, targets: Targets) -> int | None:
    """Start at the number that the rate would just saturate, go up in growing steps, and bisect the last step."""

    def holds(replicas: int) -> bool:
        found = judge(serve(workload.scaled(time=replicas)), targets)
        return found.meets and not found.backlog_grows

    crowd = serve(workload.first(CROWD).scaled(time=0))
    saturating = workload.rate * crowd.seconds / len(crowd.requests)
    too_few = math.floor(0.7 * saturating)  # a crowd's ragged end makes a replica look slower than it is
    enough = max(1, round(saturating))
    growth = 1.25
    while not holds(enough):
        if enough > saturating / LIGHTEST_LOAD:
            return None
        too_few = enough
        enough = math.ceil(enough * growth)
        growth = min(growth**2, 4)
    while enough - too_few > 1:
        if holds(middle := (too_few + enough) // 2):
            enough = middle
        else:
            too_few = middle
    return enough


def _disaggregated(
    replica: Estimate, workload: Workload, targets: Targets, link: float, options: dict[str, Any]
) -> Layout | None:
    """Size the two pools one after the other. Each may have half of the misses that the targets allow."""
    halved = replace(targets, share=(1 + targets.share) / 2)
    prefill = _fewest_replicas(partial(simulate, replica, **options), workload.asking(1), halved)
    if prefill is None:
        return None

    def decode_replica(own: Workload) -> Report:
        """Simulate one decode replica with its share of the prefill replicas. A crowd gets enough never to wait."""
        feeders = CROWD if own.rate == math.inf else math.ceil(prefill * own.rate / workload.rate - 1e-9)
        return simulate(replica, own, machines=feeders + 1, decode_machines=1, link=link, **options)

    decode = _fewest_replicas(decode_replica, workload, replace(halved, ttft=None))
    return None if decode is None else Layout(replica.devices, prefill, decode)


def fewest_devices(
    model: Source | Model | Config | None,
    device: str | Device,
    workload: Workload,
    targets: Targets,
    weight_type: str | None = None,
    *,
    engine: str = "vllm",
    kv_type: str = DEFAULT_KV_TYPE,
    link: float = DEFAULT_LINK,
    **options: Any,
) -> Sizing:
    """Size a deployment for the workload at its own rate. `options` are those of `wb.Scheduler`, such as `budget`."""
    check_workload(workload)
    check_targets(targets)
    real_number("link", link, 1e-9)
    for name in options:
        one_of("The search chooses the devices and the cells, so a further option", name, SCHEDULER_OPTIONS)
    if len(workload) < FEWEST_TO_BE_SURE or workload.rate == math.inf:
        raise WorkbenchError(f"Sizing needs at least {FEWEST_TO_BE_SURE} requests that arrive over time. Take more.")
    options = {"preempt": engine != LLAMA_CPP} | options  # as those engines do by default
    found = subject(model)
    settings: dict[str, Any] = {"engine": engine, "kv_type": kv_type, "context": workload.longest}
    settings["prompt_tokens"] = sorted(call.prompt_tokens for call in workload.calls)[len(workload) // 2]
    estimates = {}
    layouts = []
    for split in filter(found.blueprint.can_split, SPLITS):
        alone = estimate(found, device, weight_type, devices=split, **settings)
        if not alone.fits:
            continue
        busy = min(alone.room, 64)  # a typical batch, for which the error is stated
        estimates[split] = replica = estimate(found, device, weight_type, devices=split, concurrency=busy, **settings)
        if replicas := _fewest_replicas(partial(simulate, replica, **options), workload, targets):
            layouts.append(Layout(split, replicas))
        # A disaggregated layout has at least two replicas, so it cannot beat a single colocated one.
        if engine != LLAMA_CPP and replicas != 1 and workload.asked > 1:
            layouts += filter(None, [_disaggregated(replica, workload, targets, link, options)])
    if not estimates:
        raise WorkbenchError(
            f"{found.name} in {alone.weight_type} does not fit on {alone.devices} × {alone.device.title} beside the "
            "longest request. Take a device with more memory, or smaller weights."
        )
    layouts.sort(key=lambda layout: (layout.devices, layout.decode_replicas > 0, layout.tensor_parallel))
    return Sizing(workload.rate, targets, layouts, estimates)
