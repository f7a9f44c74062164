"""What `load` says about its tests."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.traffic.capacity import LONG_RUN, Capacity, capacity
from workbench.traffic.driver import Report, Targets, exact, percent
from workbench.traffic.steady_state import judge


class Finding(NamedTuple):
    """`capacity` has a rate only if the headline gives one."""

    headline: str
    detail: str
    capacity: Capacity


def rate_text(rate: float) -> str:
    return exact(float(f"{rate:.6g}")) if math.isfinite(rate) else "all at once"


def _goal(targets: Targets) -> str:
    return f"at least {exact(100 * targets.share)}% of the requests had {targets.text}"


def _range(found: Capacity) -> str:
    low, high = (rate and rate_text(rate) for rate in (found.low, found.high))
    if low and high:
        return f"between {low} and {high}"
    return f"at {low} or above" if low else f"below {high}" if high else "near there, but no test was sure"


def _with_rate(found: Capacity, rate: float, targets: Targets, advice: str) -> Finding:
    headline = f"Up to {rate_text(rate)} requests a second, {_goal(targets)}"
    detail = f"For a long run, the limit lies {_range(found)}, by tests of {found.requests:,} requests."
    return Finding(headline, f"{detail} {advice}".rstrip(), found)


def _at_no_rate(found: Capacity, lowest: Report, targets: Targets) -> Finding:
    start = f"At no rate, down to {rate_text(lowest.rate)} a second,"
    if judge(lowest, targets).meets:
        return Finding(f"{start} did the server keep up", f"Its backlog grew, though {_goal(targets)}.", found)
    return Finding(f"{start} {_goal(targets)}", "Loosen the targets.", found)


def _misses_alone(report: Report, targets: Targets) -> bool:
    """Whether the targets were missed although a request rarely met another."""
    latencies = [request.end - request.arrival for request in report.requests]
    return not report.meets(targets) and report.rate * float(np.median(latencies)) < 1 / 4


def search_finding(reports: Sequence[Report], targets: Targets, available: int, seconds: float) -> Finding:
    """`available` is how many requests the workload has."""
    found = capacity(reports, targets)
    ran_out = found.requests == available < LONG_RUN
    if ran_out:
        advice = "Give more --requests, or a longer trace."
    else:
        advice = f"Longer tests did not fit in {exact(seconds)} s; give more --seconds."
    if reports and _misses_alone(reports[0], targets):
        return _at_no_rate(found, reports[0], targets)
    is_short_simulation = reports and reports[0].origin == "estimated" and found.requests < LONG_RUN
    if is_short_simulation and not (ran_out and found.narrow):
        found = found._replace(rate=None)  # it could be more than a tenth off
    if found.rate is None:
        tests = f"Tests of {found.requests:,} requests are too few" if reports else "Too few requests were served"
        headline = f"{tests} to tell which rate holds for a long run"
        return Finding(headline, f"The goal was that {_goal(targets)}. {advice}", found)
    if found.requests == available >= LONG_RUN and not found.narrow:
        advice = "More --requests, given the time, would narrow that."
    return _with_rate(found, found.rate, targets, "" if found.settled else f"The rate is not settled. {advice}")


def rates_finding(reports: Sequence[Report], targets: Targets) -> Finding:
    """For rates that the user named, slowest first."""
    found = capacity(reports, targets)
    lowest = reports[0]
    verdict = judge(lowest, targets)
    count = len(lowest.requests)
    if len(reports) == 1:
        headline = f"{percent(lowest.attainment(targets))} of the {count:,} requests had {targets.text}"
        return Finding(
            headline, f"For a long run with {exact(100 * targets.share)}% as the goal: {verdict.text}.", found
        )
    if found.rate is not None:
        advice = "No higher rate was tried. " * (found.rate >= reports[-1].rate)
        advice += f"Tests of fewer than {LONG_RUN:,} requests do not settle it." * (count < LONG_RUN)
        return _with_rate(found, found.rate, targets, advice)
    if not lowest.meets(targets) or verdict.text == "backlog grows":
        return _at_no_rate(found, lowest, targets)
    met = ", ".join(rate_text(report.rate) for report in reports if report.meets(targets))
    headline = f"In short tests at {met} requests a second, {_goal(targets)}"
    detail = f"{count:,} requests are too few to tell which rate holds for a long run. Give more --requests."
    return Finding(headline, detail, found)
