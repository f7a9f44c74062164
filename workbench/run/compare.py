"""`workbench compare`, and the end of a sweep: several runs in one table, with charts and a page."""

from collections.abc import Sequence
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.files import announce, write_bytes, write_text
from workbench.measure import comparison
from workbench.measure.comparison import Entry, Run
from workbench.measure.results import ROW_COLUMNS, Chart, row_record, write_csv
from workbench.run.folder import locked, make_room
from workbench.run.report import TEMPLATES
from workbench.teach import style
from workbench.teach.overlay import overlay

NAMES = ["index.html", "comparison.csv", "charts"]


def write_comparison(runs: Sequence[Run], problems: Sequence[str], folder: Path) -> list[Entry]:
    groups, charts = comparison.compare(runs), []
    for index, ((lesson, experiment, *_), entries) in enumerate(groups.items(), 1):
        figure = overlay(entries, f"{lesson}, {experiment}")
        charts.append(Chart(f"{index:02}", style.title_of(figure)))  # no name from a handed-in file is a path
        for kind in ("png", "svg"):
            write_bytes(folder / "charts" / f"{charts[-1].stem}.{kind}", style.render(figure, kind))
    entries = [entry for group in groups.values() for entry in group]
    records = (comparison.entry_record(entry) | row_record(entry.row) for entry in entries)
    write_csv(folder / "comparison.csv", comparison.COLUMNS + ROW_COLUMNS, records)
    page = TEMPLATES.get_template("comparison.html").render(runs=runs, problems=problems, shown=charts)
    write_text(folder / "index.html", page)
    return entries


def compare_folders(places: Sequence[Path], folder: Path) -> list[Entry]:
    """A file that cannot be read is named, and the others are still compared."""
    if folder.resolve() in [place.resolve() for place in places]:
        raise WorkbenchError(f"{folder} is one of the folders to compare. Name another for the output with -o.")
    runs, problems = comparison.read_runs(places)
    for problem in problems:
        announce(f"warning: {problem}")
    if not runs:
        raise WorkbenchError("There is nothing to compare. Name folders that `workbench run` or a lesson wrote.")
    with locked(folder):
        make_room(folder, NAMES, [*places, *(file for place in places for file in comparison.results_files(place))])
        return write_comparison(runs, problems, folder)
