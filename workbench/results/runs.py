"""Find and read the results files under a folder, whichever command wrote it."""

import functools
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.files import Stamp, stamp_of
from workbench.outputs import EARLIER
from workbench.results.format import Results, read_file

ALL_ROWS = "results.csv"  # of a run or a sweep
CSV_START = "lesson,experiment,arm,"
POINTS = "points"  # in a sweep's folder: POINTS/NAME is a point's first run, and RERUNS/NAME/PASS a later one
RERUNS = "reruns"
DONE = ".done"  # written last, so a point counts only when all its files are whole


@dataclass
class Run:
    """One results file. `reruns` had the same settings, and show how much runs drift."""

    label: str
    results: Results
    reruns: list[Results] = field(default_factory=list)
    coordinates: dict[str, str] = field(default_factory=dict)  # its place in a sweep's grid


def results_files(place: Path) -> list[Path]:
    """Of a run, a sweep or a notebook's output_dir. What `earlier/` holds is not this run's."""
    if os.path.isfile(place):
        return [place]

    if not os.path.isdir(place):
        return []

    def counts(file: Path) -> bool:
        parts = file.relative_to(place).parts
        is_rerun = RERUNS in parts and (file.parent / DONE).exists()
        return not is_rerun and not any(part == EARLIER or part.startswith(".") for part in parts)

    return sorted(filter(counts, place.rglob("*.json")))


def is_foreign(file: Path) -> bool:
    """Whether this is JSON of another kind, such as a trace or a reader's own table, and not damaged results.

    Results are known by their keys, or by the table of rows beside them.
    """
    try:
        first, _ = json.JSONDecoder().raw_decode(file.read_text("utf-8-sig").lstrip())
    except (OSError, ValueError, RecursionError):
        return False
    if isinstance(first, dict) and (first.keys() >= {"format", "rows"} or first.keys() >= {"lesson", "takeaway"}):
        return False
    try:
        with file.with_suffix(".csv").open(encoding="utf-8-sig", errors="replace") as table:
            return not (table.read(len(CSV_START)) == CSV_START and file.stem != Path(ALL_ROWS).stem)
    except OSError:
        return True


def is_current(file: Path, place: Path) -> bool:
    """Under a sweep, only finished points count, and of those the ones that its own table has."""
    point = file.parent
    if point.parent.name != POINTS or place.resolve() in (point, file):
        return True
    table = point.parent.parent / ALL_ROWS
    digest = point.name.rpartition("-")[2]  # the table may have quoted the lesson's name
    return (point / DONE).exists() and (not table.exists() or f"-{digest}" in _text_of(table, stamp_of([table])))


@functools.lru_cache(maxsize=1)
def _text_of(table: Path, _stamp: Stamp) -> str:
    return table.read_text("utf-8", "replace")


def cut_tables(place: Path) -> list[str]:
    """A message for each sweep's table under `place` that is cut short, since `is_current` then misses points."""
    tables = dict.fromkeys(
        file.parents[2] / ALL_ROWS for file in results_files(place) if file.parent.parent.name == POINTS
    )
    return [
        f"{table} is cut short. Run the sweep again, which rewrites it."
        for table in tables
        if table.is_relative_to(place) and table.exists() and not table.read_bytes().endswith(b"\n")
    ]


def _reruns(file: Path) -> list[Path]:
    point = file.parent
    if point.parent.name != POINTS:
        return []
    passes = (point.parent.parent / RERUNS / point.name).glob(f"*/{DONE}")
    return sorted(done.parent / file.name for done in passes)


def read_runs(
    places: Sequence[Path], wanted: Callable[[Path], bool] = lambda file: not is_foreign(file)
) -> tuple[list[Run], list[str]]:
    """Every readable results file that is `wanted` under `places`, and a message for each that is not."""
    runs = []
    problems = []

    def read(files: list[Path]) -> dict[Path, Results]:
        found = {}
        for file in files:
            try:
                found[file] = read_file(file)
            except WorkbenchError as error:
                problems.append(str(error))
        return found

    places = list(dict.fromkeys(place.resolve() for place in places))
    on_one_drive = len({place.anchor for place in places}) == 1
    common = os.path.commonpath([place.parent for place in places]) if on_one_drive else None
    for place in places:
        if not (files := list(filter(wanted, results_files(place)))):
            problems.append(f"{place} holds no results file." if os.path.exists(place) else f"{place} does not exist.")
        found = read(files)
        lessons = [results.lesson for results in found.values()]
        for file, results in found.items():
            own = place
            if lessons.count(results.lesson) > 1:  # several runs of one lesson need a label each
                own = file.with_suffix("") if file.parent == place else file.parent
            label = (own.relative_to(common) if common else own).as_posix()
            label = label.encode(errors="backslashreplace").decode()  # a name need not be UTF-8
            runs.append(Run(label, results, list(read(_reruns(file)).values())))
    return runs, problems
