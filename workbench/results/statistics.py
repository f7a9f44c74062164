"""Ratios, and how sure they are. `docs/results.md` gives the method and how often it errs.

Timings vary by factors, not by amounts, so all the arithmetic here is on their logarithms.
"""

import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.errors import WorkbenchError, real_number
from workbench.results.format import Measurement, Results

RATIO_UNIT = "×"
DISTURBED = "Disturbed: other programs were using the CPU, so close them and run this again for timings you can trust."
INCONCLUSIVE = "Inconclusive: the difference is within this run's noise, so raise repeats and run it again."
CONFIDENCE = 0.95
# A sweep looks at its interval again after every pass. With this level for each look, it errs in one case of twenty.
CONFIDENCE_OF_A_LOOK = 0.98
# A few runs may agree by chance. So a t value times their deviation counts as at least this: 2.5 deviations of 7%.
LEAST_SPREAD = 0.175


def ratio(row: Measurement, baseline: Measurement) -> Measurement:
    """`row` over `baseline`, round by round: drift that both felt cancels."""
    if len(row.samples) != len(baseline.samples) or 0 in baseline.samples:
        raise WorkbenchError(
            f"{row.arm} cannot be divided by {baseline.arm}: that takes the same rounds, and no 0. "
            "Measure both in one call."
        )
    ratios = [ours / theirs for ours, theirs in zip(row.samples, baseline.samples, strict=True)]
    return replace(
        row, metric="speedup", unit=RATIO_UNIT, samples=ratios, disturbed=row.disturbed or baseline.disturbed
    )


def interval(ratios: Sequence[float]) -> tuple[float, float] | None:
    """Student's t interval for the typical ratio, widened to hold the median. One round gives none."""
    if len(ratios) < 2 or min(ratios) <= 0:
        return None
    from scipy import stats  # slow to import

    logs = np.log(ratios)
    error = max(logs.std(ddof=1) / math.sqrt(len(logs)), sys.float_info.min)  # scipy takes no spread of 0
    low, high = np.exp(stats.t.interval(CONFIDENCE, len(logs) - 1, logs.mean(), error)).tolist()
    median = float(np.median(ratios))
    return min(low, median), max(high, median)


def interval_of(row: Measurement) -> tuple[float, float] | None:
    return interval(row.samples) if row.unit == RATIO_UNIT and row.origin in ("measured", "recorded") else None


def holds_one(bounds: tuple[float, float] | None) -> bool:
    """Whether "no difference" is still possible."""
    return bounds is None or bounds[0] <= 1 <= bounds[1]


def times(value: float) -> str:
    return f"{value:,.0f}×" if value >= 20 else f"{value:.1f}×" if value >= 3 else f"{value:.2f}×"


def ratio_text(ratios: Sequence[float]) -> str:
    """The median with its interval, for a sentence."""
    rounds = list(ratios) if np.iterable(ratios) and not isinstance(ratios, bytes | Mapping) else []
    if not rounds or not all(isinstance(value, numbers.Real) for value in rounds):
        raise WorkbenchError('ratio_text takes one ratio for each round, such as speedups["samples"].iloc[0].')
    ratios = [real_number("Each ratio", value, -math.inf) for value in rounds]
    median = times(float(np.median(ratios)))
    if (bounds := interval(ratios)) is None:
        return f"{median} (one round, so this run cannot tell it from 1×)"
    doubt = ", so this run cannot tell it from 1×" if holds_one(bounds) else ""
    return f"{median} (95% interval {times(bounds[0])} to {times(bounds[1])}{doubt})"


def is_disturbed(rows: Sequence[Measurement]) -> bool:
    """Whether other programs took CPU time from one of the measurements that this run made."""
    return any(row.disturbed for row in rows if row.origin == "measured")


def is_inconclusive(ratios: Sequence[Measurement]) -> bool:
    """Whether one of the measured ratios cannot be told from 1×. A baseline's ratio to itself does not count."""
    counted = [row for row in ratios if row.origin == "measured" and set(row.samples) != {1.0}]
    return any(holds_one(interval(row.samples)) for row in counted)


def caveats(results: Results) -> list[str]:
    """What whoever reads these results must be told. Each sentence starts with its label and a colon."""
    return [DISTURBED] * is_disturbed(results.rows) + [INCONCLUSIVE] * (INCONCLUSIVE in (results.takeaway or ""))


class Difference(NamedTuple):
    """A ratio between separate runs, and its interval."""

    ratio: float
    low: float
    high: float
    runs: int  # on the side that has fewer


def difference(runs: Sequence[Measurement], baselines: Sequence[Measurement]) -> Difference | None:
    """Each list holds one case from one or more runs. None if the noise is unknown.

    The samples of a run lie close in time, so they say little about the next run. What counts is how the runs' medians
    vary, and that takes two runs on each side.
    """
    fewer = min(len(runs), len(baselines))
    if fewer < 2 or min(row.low for row in (*runs, *baselines)) <= 0:
        return None
    from scipy import stats  # slow to import

    medians = [np.log([row.median for row in side]) for side in (runs, baselines)]
    freedom = len(runs) + len(baselines) - 2
    drift = math.sqrt(sum(len(side) * side.var() for side in medians) / freedom)
    spread = max(stats.t.ppf((1 + CONFIDENCE_OF_A_LOOK) / 2, freedom) * drift, LEAST_SPREAD)
    margin = spread * math.sqrt(1 / len(runs) + 1 / len(baselines))
    centre = medians[0].mean() - medians[1].mean()
    middle, low, high = np.exp([centre, centre - margin, centre + margin]).tolist()
    return Difference(middle, low, high, fewer)
