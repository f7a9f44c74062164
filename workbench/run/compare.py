"""`workbench compare`, and the end of a sweep: several runs in one table, with charts and a page."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from workbench.errors import WorkbenchError
from workbench.files import announce, write_bytes, write_text
from workbench.lab.drawing import style
from workbench.lab.drawing.grid import GridPoint, finding, grid_chart
from workbench.lab.drawing.overlay import overlay
from workbench.lab.store import IMAGE_KINDS
from workbench.measure.machine import machine_text
from workbench.outputs import locked, make_room
from workbench.results import comparison
from workbench.results.comparison import HIGHER, LOWER, NOISE_UNKNOWN, Entry, Group
from workbench.results.format import Chart
from workbench.results.runs import Run, read_runs, results_files
from workbench.results.tables import csv_record, row_columns, write_csv
from workbench.run.report import TEMPLATES

NAMES = ["index.html", "comparison.csv", "charts"]
MOST_GRID_CHARTS = 3  # of one experiment; with more cases, the last stands for them beside an overlay of all


class Comparison(NamedTuple):
    entries: list[Entry]
    findings: list[str]  # a winner for each chart over a grid
    warnings: list[str]


def _grid_chart(subject: str, entries: list[Entry]) -> Figure:
    points = {entry.run.label: GridPoint(entry.run.coordinates, entry.summary) for entry in entries}
    best, others = comparison.against_best(entries)
    rivals = [points[entry.run.label] for entry in others if entry.verdict not in (HIGHER, LOWER)]
    winner = points[best.run.label]
    single_runs = all(len(entry.rows) == 1 for entry in entries)
    title = finding(subject, list(points.values()), winner, rivals, single_runs)
    figure = grid_chart(list(points.values()), winner, title)
    if len(best.quiet_rows or best.rows) > 1:
        figure.samples_are = "runs"  # type: ignore[attr-defined]
    style.caption(figure, " and ".join(dict.fromkeys(machine_text(entry.run.results.machine) for entry in entries)))
    return figure


def _figures(group: Group, entries: list[Entry]) -> Iterator[tuple[Figure, bool]]:
    """Each chart of one quantity, and whether its title names a winner."""
    cases = comparison.by_case(entries)
    grids = {tuple(entry.run.coordinates) for entry in entries}
    shared = [case for case, own in cases.items() if len(own) > 1] if len(grids) == 1 and grids != {()} else []
    drawn = shared if len(shared) <= MOST_GRID_CHARTS else shared[-1:]
    for case in drawn:
        subject = ", ".join(dict.fromkeys(filter(None, [group.experiment, group.metric, case])))
        yield _grid_chart(subject, cases[case]), True
    if len(drawn) < len(cases):
        yield overlay(entries, f"{group.lesson}, {group.experiment}"), False


def write_comparison(runs: Sequence[Run], problems: Sequence[str], folder: Path) -> Comparison:
    groups = comparison.compare(runs)
    charts: list[Chart] = []
    findings = []
    for figure, names_winner in (found for group, own in groups.items() for found in _figures(group, own)):
        chart = Chart(f"{len(charts) + 1:02}", style.title_of(figure))  # no name from a handed-in file is a path
        charts.append(chart)
        findings += [chart.title] if names_winner else []
        for kind in IMAGE_KINDS:
            write_bytes(folder / "charts" / f"{chart.stem}.{kind}", style.render(figure, kind))
    entries = [entry for group in groups.values() for entry in group]
    taken = comparison.COLUMNS + comparison.INTERVAL_COLUMNS
    columns = [*comparison.COLUMNS, *row_columns((e.row for e in entries), taken), *comparison.INTERVAL_COLUMNS]
    records = (comparison.entry_record(entry) | csv_record(entry.row, taken) for entry in entries)
    write_csv(folder / "comparison.csv", columns, records)
    warnings = []
    for group, own in groups.items():
        if len({entry.run.label for entry in own if entry.run.coordinates}) > 1 and not any(e.baseline for e in own):
            warnings.append(
                f"No two points have the same arm and conditions in {group.experiment}, so they are not compared. "
                "Give an arm the same name at every point."
            )
    if any(e.verdict == NOISE_UNKNOWN and e.lacks_only_runs and comparison.is_timing(e.row) for e in entries):
        warnings.append(
            "Noise unknown: a single run does not show how far a machine drifts from one run to the next. "
            "A sweep with two or more passes measures that."
        )
    if disturbed := dict.fromkeys(entry.run.label for entry in entries if not entry.quiet_rows):
        warnings.append(f"Disturbed: other programs took CPU time during {'; '.join(disturbed)}.")
    page = TEMPLATES.get_template("comparison.html").render(
        runs=runs, problems=[*problems, *warnings], shown=charts, entries=[entry for entry in entries if entry.baseline]
    )
    write_text(folder / "index.html", page)
    return Comparison(entries, findings, warnings)


def compare_folders(places: Sequence[Path], folder: Path) -> Comparison:
    """A file that cannot be read is named, and the others are still compared."""
    if folder.resolve() in [place.resolve() for place in places]:
        raise WorkbenchError(f"{folder} is one of the folders to compare. Name another for the output with -o.")
    runs, problems = read_runs(places, wanted=lambda _: True)
    for problem in problems:
        announce(f"warning: {problem}")
    if not runs:
        raise WorkbenchError("There is nothing to compare. Name folders that `workbench run` or a lesson wrote.")
    with locked(folder):
        make_room(folder, NAMES, [*places, *(file for place in places for file in results_files(place))])
        return write_comparison(runs, problems, folder)
