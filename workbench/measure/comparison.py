"""Line up the rows of several runs, and say which differences are larger than the noise."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.measure.results import Results, Row, read_results

CONDITIONS = (
    "model",
    "weight_type",
    "backend",
    "device",
    "threads",
    "batch_size",
    "prompt_tokens",
    "generated_tokens",
    "depth",
)
Run = tuple[str, Results]  # with its label


@dataclass(frozen=True)
class Entry:
    """One run's row for one case, against the first run that has the case."""

    run: str
    case: str
    row: Row
    baseline_run: str
    baseline: Row

    @property
    def ratio(self) -> float | None:
        return self.row.median / self.baseline.median if self.baseline.median else None

    @property
    def verdict(self) -> str:
        """A difference counts only if the two ranges of samples do not touch."""
        if self.row is self.baseline:
            return "baseline"
        if min(len(self.row.samples), len(self.baseline.samples)) < 2:
            return "noise unknown"
        if self.row.low > self.baseline.high:
            return "higher"
        return "lower" if self.row.high < self.baseline.low else "within noise"

    @property
    def differs_in(self) -> str:
        return ", ".join(name for name in CONDITIONS if getattr(self.row, name) != getattr(self.baseline, name))


def results_files(place: Path) -> list[Path]:
    """Of a run, a sweep or a lesson's output_dir. What `earlier/` holds is not this run's."""
    if place.is_file():
        return [place]
    files = sorted(place.rglob("*.json"))
    return [
        f for f in files if not any(part == "earlier" or part.startswith(".") for part in f.relative_to(place).parts)
    ]


def read_runs(places: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """Every readable results file under `places`, and a message for each that is not."""
    runs, problems = [], []
    places = list(dict.fromkeys(place.resolve() for place in places))
    on_one_drive = len({place.anchor for place in places}) == 1
    common = os.path.commonpath([place.parent for place in places]) if on_one_drive else None
    for place in places:
        found = []
        for file in (files := results_files(place)):
            try:
                found.append((file, read_results(file)))
            except WorkbenchError as error:
                problems.append(str(error))
        if not files:
            problems.append(f"{place} holds no results file." if place.exists() else f"{place} does not exist.")
        lessons = [results.lesson for _, results in found]
        for file, results in found:
            own = place
            if lessons.count(results.lesson) > 1:  # several runs of one lesson need a label each
                own = file.with_suffix("") if file.parent == place else file.parent
            label = (own.relative_to(common) if common else own).as_posix()
            runs.append((label.encode(errors="backslashreplace").decode(), results))  # a name need not be UTF-8
    return runs, problems


def _cases(tables: list[list[Row]]) -> Iterator[list[str]]:
    """A name for each row of each run's table: its arm, and just the conditions that tell that arm's rows apart."""
    telling: dict[str, list[str]] = defaultdict(list)
    for rows in tables:
        for arm in dict.fromkeys(row.arm for row in rows):
            own = [row for row in rows if row.arm == arm]
            telling[arm] += [name for name in CONDITIONS if len({getattr(row, name) for row in own}) > 1]
    for rows in tables:
        yield [
            ", ".join([row.arm, *(f"{name}={getattr(row, name)}" for name in CONDITIONS if name in telling[row.arm])])
            for row in rows
        ]


def compare(runs: Sequence[Run]) -> dict[tuple[str, ...], list[Entry]]:
    """By (lesson, experiment, metric, unit). Only measured rows take part."""
    groups: dict[tuple[str, ...], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for label, results in runs:
        for row in results.rows:
            if row.origin == "measured":
                groups[results.lesson, row.experiment, row.metric, row.unit][label].append(row)
    compared: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
    for key, tables in groups.items():
        baselines: dict[str, tuple[str, Row]] = {}
        for (label, rows), cases in zip(tables.items(), _cases(list(tables.values())), strict=True):
            for row, case in zip(rows, cases, strict=True):
                compared[key].append(Entry(label, case, row, *baselines.setdefault(case, (label, row))))
    return compared


COLUMNS = ["run", "case", "baseline", "ratio", "verdict", "differs_in"]


def entry_record(entry: Entry) -> dict[str, Any]:
    values = (entry.run, entry.case, entry.baseline_run, entry.ratio, entry.verdict, entry.differs_in)
    return dict(zip(COLUMNS, values, strict=True))
