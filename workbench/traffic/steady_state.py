"""Whether the rate of one load test would hold for a long run.

A test starts on an empty server and ends on an emptying one, and both ends flatter it. So the targets must also be met
in its middle, the queue must not grow, and the test must be long enough to have a middle.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.traffic.driver import Report, Targets

WARM_UP = 0.2  # the share of the requests that come before the steady state
COOL_DOWN = 0.1  # and after it
FEWEST_TURNOVERS = 10  # a test needs this many times the requests that are in service at once
FEWEST_REQUESTS = 20
FEWEST_TO_BE_SURE = 100  # a shorter test often has no burst at all, and then no interval can allow for one
BATCHES = 10  # misses come in runs, so the interval is taken over the means of consecutive requests
CONFIDENCE = 0.9  # so 95% on either side
STRICTEST_PROVABLE = 0.999  # no test proves that all requests meet the targets


@dataclass(frozen=True)
class Judgement:
    """`passes` is what this test showed. `surely_passes` and `surely_fails` also allow for its luck."""

    attainment: float  # in the steady state
    meets: bool  # the targets, both in the steady state and in the whole test
    backlog_grows: bool
    queue_is_level: bool  # not even a hint of growth
    too_short: bool
    surely_passes: bool
    surely_fails: bool

    @property
    def passes(self) -> bool:
        return self.meets and not self.backlog_grows and not self.too_short

    @property
    def is_flawless(self) -> bool:
        return self.passes and self.attainment == 1 and self.queue_is_level

    @property
    def text(self) -> str:
        if self.too_short and not self.surely_fails:
            return "too few requests"
        if self.backlog_grows and not self.too_short:
            return "backlog grows"
        if self.passes:
            return "holds" if self.surely_passes else "holds, but not surely"
        return "misses" if self.surely_fails else "misses, but not surely"


def _interval(met: NDArray[np.bool_]) -> tuple[float, float]:
    """Return the confidence interval of the SLO attainment: it spans the binomial and the batch-means intervals."""
    from scipy import stats  # slow to import

    low, high = stats.binomtest(int(met.sum()), len(met)).proportion_ci(CONFIDENCE)
    means = [batch.mean() for batch in np.array_split(met, min(BATCHES, len(met)))]
    if np.ptp(means) > 0:
        batch_low, batch_high = stats.t.interval(CONFIDENCE, len(means) - 1, met.mean(), stats.sem(means))
        low = min(low, batch_low)
        high = max(high, batch_high)
    return low, high


class _Occupancy(NamedTuple):
    """At each arrival, how many requests are overdue and how many decode; and how many arrive within the grace."""

    backlog: NDArray[np.intp]
    batch: NDArray[np.intp]
    in_grace: float


def _occupancy(report: Report) -> _Occupancy:
    """Count the overdue and the decoding requests at each arrival.

    A request is overdue once it has waited for its second token for longer than the grace. The grace is the shortest
    such wait in the test, plus two decode steps.
    The second token counts, because with separate decode machines the queue can form after the first.
    """
    arrivals = np.array([request.arrival for request in report.requests])
    starts = np.array([request.end if request.error else request.token_times[:2][-1] for request in report.requests])
    ends = np.array([request.end for request in report.requests])
    quickest = min((request.token_times[:2][-1] - request.arrival for request in report.answered), default=0.0)
    steps = [times[-1] - times[-2] for request in report.requests if len(times := request.token_times) > 1]
    grace = quickest + 2 * np.median(steps or [quickest])

    def count_between(first: NDArray[np.float64], last: NDArray[np.float64]) -> NDArray[np.intp]:
        return np.searchsorted(np.sort(first), arrivals) - np.searchsorted(np.sort(last), arrivals)

    overdue = count_between(np.minimum(arrivals + grace, starts), starts)
    return _Occupancy(overdue, count_between(starts, ends), report.rate * grace)


def judge(report: Report, targets: Targets) -> Judgement:
    count = len(report.requests)
    start = int(WARM_UP * count)
    met = np.array([targets.met_by(request) for request in report.requests[start : count - int(COOL_DOWN * count)]])
    low, high = _interval(met)
    meets = targets.reached_by(float(met.mean())) and report.meets(targets)

    backlog, batch, in_grace = _occupancy(report)
    too_short = bool(count < max(FEWEST_REQUESTS, FEWEST_TURNOVERS * max(np.median(batch[start:]), 2 * in_grace)))
    # A server that keeps up clears its backlog again and again, however high the bursts between. At exactly the
    # saturation rate, the backlog wanders by about the square root of the number of requests.
    growth = backlog[-max(start, 1) :].min() / math.sqrt(count)
    is_level = bool(growth <= 1 / 8)

    is_clear = low >= min(targets.share, STRICTEST_PROVABLE) and is_level and count >= FEWEST_TO_BE_SURE
    return Judgement(
        attainment=float(met.mean()),
        meets=meets,
        backlog_grows=bool(growth > 1 / 4),
        queue_is_level=is_level,
        too_short=too_short,
        surely_passes=bool(meets and is_clear and not too_short),
        surely_fails=bool(high < targets.share or (growth > 1 and not too_short)),
    )
