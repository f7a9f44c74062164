"""Line up the rows of several runs, and say which differences are larger than noise and drift."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from workbench.results.format import Measurement
from workbench.results.runs import Run
from workbench.results.statistics import Difference, difference

HIGHER = "higher"
LOWER = "lower"
WITHIN_NOISE = "within noise"
NOISE_UNKNOWN = "noise unknown"
DISTURBED = "cannot tell: disturbed"
CONFIRMING_RUNS = 3  # a difference must show in so many runs of a sweep
BEYOND_DRIFT = math.log(2)  # ... unless it is as large as this
WORTH_FINDING = math.log(1.3)  # a sweep goes on while a difference of this size is neither found nor ruled out
UNSETTLED_SHARE = 0.2  # ... in more than this share of its comparisons


class Group(NamedTuple):
    lesson: str
    experiment: str
    metric: str
    unit: str


@dataclass(frozen=True, eq=False)
class Entry:
    """One case in one run and its reruns, against another entry of the same case."""

    run: Run
    case: str
    rows: list[Measurement]  # the first run's, then the reruns'
    baseline: "Entry | None" = None

    @property
    def row(self) -> Measurement:
        return self.rows[0]

    @property
    def quiet_rows(self) -> list[Measurement]:
        return [row for row in self.rows if not row.disturbed]

    @property
    def summary(self) -> Measurement:
        """For a chart: the run's own samples, or with reruns each run's median."""
        rows = self.quiet_rows or self.rows
        return rows[0] if len(rows) == 1 else replace(rows[0], samples=[row.median for row in rows])

    @functools.cached_property
    def difference(self) -> Difference | None:
        if self.baseline is None or not self.quiet_rows or not self.baseline.quiet_rows:
            return None
        return difference(self.quiet_rows, self.baseline.quiet_rows)

    @property
    def ratio(self) -> float | None:
        if self.difference:
            return self.difference.ratio
        baseline = (self.baseline or self).summary.median
        return self.summary.median / baseline if baseline else None

    @property
    def verdict(self) -> str:
        if self.baseline is None:
            return "baseline"
        if not self.quiet_rows or not self.baseline.quiet_rows:
            return DISTURBED
        if self.difference is None:
            return NOISE_UNKNOWN
        if self.difference.low <= 1 <= self.difference.high:
            return WITHIN_NOISE
        return HIGHER if self.difference.ratio > 1 else LOWER

    @property
    def lacks_only_runs(self) -> bool:
        """Whether more runs would show the noise. Not so if a value is not positive, or the reruns lack the case."""
        sides = (self, self.baseline or self)
        return all(len(side.rows) > len(side.run.reruns) and min(row.low for row in side.rows) > 0 for side in sides)

    @property
    def differs_in(self) -> str:
        own = self.row.all_conditions
        theirs = (self.baseline or self).row.all_conditions
        return ", ".join(name for name in own | theirs if own.get(name) != theirs.get(name))


def _case_names(tables: list[list[Measurement]]) -> dict[str, list[str]]:
    """For each arm, the conditions that tell its rows apart within a run."""
    telling: dict[str, dict[str, None]] = defaultdict(dict)
    for rows in tables:
        for arm in dict.fromkeys(row.arm for row in rows):
            own = [row for row in rows if row.arm == arm]
            names = dict.fromkeys(name for row in own for name in row.all_conditions)
            telling[arm] |= {name: None for name in names if len({row.get(name) for row in own}) > 1}
    return {arm: list(names) for arm, names in telling.items()}


def _by_group(lesson: str, rows: list[Measurement]) -> dict[Group, list[Measurement]]:
    groups = defaultdict(list)
    for row in rows:
        if row.origin == "measured":
            groups[Group(lesson, row.experiment, row.metric, row.unit)].append(row)
    return groups


def compare(runs: Sequence[Run]) -> dict[Group, list[Entry]]:
    """Each case is set against the first run that has it. Only measured rows take part."""
    tables = [[_by_group(r.lesson, r.rows) for r in (run.results, *run.reruns)] for run in runs]
    compared: dict[Group, list[Entry]] = defaultdict(list)
    for group in dict.fromkeys(group for first, *_ in tables for group in first):
        names = _case_names([first[group] for first, *_ in tables])

        # Where each point of a grid has one row, that is one case, even if its arm is named for the point.
        if len(names) > 1 and all(run.coordinates for run in runs) and all(len(t[0][group]) < 2 for t in tables):
            names = {}

        def case_of(row: Measurement, names: dict[str, list[str]] = names) -> str:
            if not names:
                return ""
            return ", ".join(filter(None, [row.arm, *(f"{name}={row.get(name)}" for name in names.get(row.arm, []))]))

        baselines: dict[str, Entry] = {}
        for run, (first, *reruns) in zip(runs, tables, strict=True):
            later = [{case_of(row): row for row in rerun[group]} for rerun in reruns]
            for row in first[group]:
                case = case_of(row)
                entry = Entry(run, case, [row, *(rows[case] for rows in later if case in rows)], baselines.get(case))
                baselines.setdefault(case, entry)
                compared[group].append(entry)
    return compared


def by_case(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    cases = defaultdict(list)
    for entry in entries:
        cases[entry.case].append(entry)
    return cases


def is_timing(row: Measurement) -> bool:
    """Such a row drifts, and it is known which way is better."""
    return row.is_time or row.is_rate or row.metric == "speedup"


def against_best(entries: Sequence[Entry]) -> tuple[Entry, list[Entry]]:
    """The best entry of one case, and each other against it. The best rate or ratio is the highest."""
    more_is_better = is_timing(entries[0].row) and not entries[0].row.is_time
    best = (max if more_is_better else min)(entries, key=lambda entry: entry.summary.median)
    return best, [replace(entry, baseline=best) for entry in entries if entry is not best]


def needs_rerun(runs: Sequence[Run]) -> bool:
    """Whether another run of each of these could change what is said about their timings."""
    pairs = []
    for entries in compare(runs).values():
        if is_timing(entries[0].row):
            pairs += [entry for entry in entries if entry.baseline]
            pairs += [entry for case in by_case(entries).values() for entry in against_best(case)[1]]
    unsettled = []
    for entry in pairs:
        if entry.verdict == DISTURBED:
            unsettled.append(len(entry.rows) == 1)  # it gets a second chance
        elif entry.verdict == NOISE_UNKNOWN and entry.lacks_only_runs:
            if len(entry.rows) == 1:
                return True
            unsettled.append(True)  # its other runs were disturbed
        elif (found := entry.difference) and entry.verdict == WITHIN_NOISE:
            unsettled.append(max(math.log(found.high), -math.log(found.low)) > WORTH_FINDING)
        elif found:
            if found.runs < CONFIRMING_RUNS and abs(math.log(found.ratio)) < BEYOND_DRIFT:
                return True
            unsettled.append(False)
    return bool(unsettled) and statistics.mean(unsettled) > UNSETTLED_SHARE


COLUMNS = ["run", "case", "baseline", "ratio", "verdict", "differs_in"]
INTERVAL_COLUMNS = ["ratio_low", "ratio_high", "runs"]


def entry_record(entry: Entry) -> dict[str, Any]:
    found = entry.difference
    return {
        "run": entry.run.label,
        "case": entry.case,
        "baseline": (entry.baseline or entry).run.label,
        "ratio": entry.ratio,
        "verdict": entry.verdict,
        "differs_in": entry.differs_in,
        "ratio_low": found and found.low,
        "ratio_high": found and found.high,
        "runs": len(entry.rows),
    }
