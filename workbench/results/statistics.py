"""Ratios, and how sure they are. `docs/results.md` gives the method and how often it errs.

Timings vary by factors, not by amounts, so all the arithmetic here is on their logarithms.
"""

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.errors import WorkbenchError
from workbench.results.format import Measurement, Results

RATIO_UNIT = "×"
DISTURBED = "Disturbed: other programs were using the CPU, so close them and run this again for timings you can trust."
INCONCLUSIVE = "Inconclusive: the difference is within this run's noise, so raise repeats and run it again."
CONFIDENCE = 0.95
DRIFT = 0.07  # the least that a run's median is taken to vary by from one run to the next, as a standard deviation
ERRORS_OF_ONE_RUN = 2.0  # standard errors on each side of a 95% interval
ERRORS_OF_RERUNS = 2.5  # more, because a sweep looks at the interval again after every pass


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
    from scipy.special import stdtrit  # slow to import

    logs = np.log(ratios)
    margin = stdtrit(len(logs) - 1, (1 + CONFIDENCE) / 2) * logs.std(ddof=1) / math.sqrt(len(logs))
    low, high = np.exp([logs.mean() - margin, logs.mean() + margin]).tolist()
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
    rounds = np.array(ratios, object)
    if rounds.ndim != 1 or not len(rounds) or not all(isinstance(value, numbers.Real) for value in rounds):
        raise WorkbenchError('ratio_text takes one ratio for each round, such as speedups["samples"].iloc[0].')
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
    vary, and that is taken to be at least DRIFT.
    """
    sides = (runs, baselines)
    if any(sum(len(row.samples) for row in side) < 2 or min(row.low for row in side) <= 0 for side in sides):
        return None
    medians = [np.log([row.median for row in side]) for side in sides]
    fewer = min(map(len, medians))
    if fewer == 1:
        within = sum(
            np.log(side[0].samples).var(ddof=1) / len(side[0].samples) for side in sides if side[0].samples[1:]
        )
        margin = ERRORS_OF_ONE_RUN * math.sqrt(2 * DRIFT**2 + within)
    else:
        squares = sum(((side - side.mean()) ** 2).sum() for side in medians)
        drift = max(DRIFT, math.sqrt(squares / (len(runs) + len(baselines) - 2)))
        margin = ERRORS_OF_RERUNS * drift * math.sqrt(1 / len(runs) + 1 / len(baselines))
    centre = medians[0].mean() - medians[1].mean()
    middle, low, high = np.exp([centre, centre - margin, centre + margin]).tolist()
    return Difference(middle, low, high, fewer)
