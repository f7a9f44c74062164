"""`workbench run`: execute lessons one after another, and leave a folder that can be mailed."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import nbformat

from workbench.errors import WorkbenchError, real_number
from workbench.files import announce, write_text
from workbench.measure.results import read_results, write_rows
from workbench.run import report
from workbench.run.execute import execute
from workbench.run.folder import EARLIER, locked, make_room
from workbench.run.notebooks import course_pages, defaults, named_files, title

INDEX, ALL_ROWS = "index.html", "results.csv"


def run_lesson(
    path: Path, parameters: dict[str, Any], folder: Path, timeout: float, siblings: Collection[str] = (), **options: Any
) -> report.Outcome:
    """Run one lesson into `folder`. If it fails, what it made until then stays."""
    if "output_dir" in defaults(path):
        parameters = parameters | {"output_dir": str(folder.resolve())}
    run = execute(path, parameters, timeout, **options)
    outcome = report.Outcome(path.stem, title(run.notebook), run.seconds, run.failure)
    try:
        outcome.results = [
            read_results(file) for file in sorted(folder.glob("*.json")) if file.with_suffix(".csv").exists()
        ]
        write_text(folder / f"{path.stem}.ipynb", nbformat.writes(run.notebook))
        write_text(folder / f"{path.stem}.html", report.lesson_page(run.notebook, outcome, siblings))
        outcome.has_page = True
    except WorkbenchError as error:
        outcome.failure = outcome.failure or f"while saving: {error}"
    return outcome


def run_lessons(lessons: dict[Path, dict[str, Any]], folder: Path, timeout: float) -> list[report.Outcome]:
    """Run each lesson with its parameters. The index is rewritten after each, so it is never behind."""
    timeout = real_number("--timeout", timeout, 1)
    if clash := [path for path in lessons if path.stem in (EARLIER, INDEX, ALL_ROWS)]:
        raise WorkbenchError(f"The output folder uses the name {clash[0].stem!r} itself. Rename {clash[0]}.")
    inputs = [name for path, given in lessons.items() for name in (str(path), *named_files(defaults(path) | given))]
    outcomes: list[report.Outcome] = []
    with locked(folder):
        names = [path.stem for path in lessons]
        make_room(folder, [INDEX, ALL_ROWS, *report.PAGES.values(), *names], inputs)
        for page in course_pages():
            write_text(folder / report.PAGES[page.name], report.course_page(page, names))
        for path, parameters in lessons.items():
            announce(f"{path.stem}: running")
            outcomes.append(outcome := run_lesson(path, parameters, folder / path.stem, timeout, names))
            try:
                write_rows(folder / ALL_ROWS, (row for o in outcomes for results in o.results for row in results.rows))
                write_text(folder / INDEX, report.index_page(outcomes, planned=len(lessons)))
            except WorkbenchError as error:
                outcome.failure = outcome.failure or f"while saving: {error}"
            announce(
                f"{path.stem}: "
                + (f"FAILED {outcome.failure}" if outcome.failure else f"done in {outcome.seconds:.0f} s")
            )
    return outcomes
