"""`workbench run`: execute lessons one after another, and leave a folder that can be mailed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import nbformat

from workbench.course.lessons import course_pages, read_notebook, title
from workbench.errors import WorkbenchError, real_number
from workbench.files import announce, write_text
from workbench.outputs import EARLIER, last_runs_names, locked, make_room, set_aside
from workbench.results.format import Results, read_file
from workbench.results.runs import ALL_ROWS, is_foreign
from workbench.results.tables import write_rows
from workbench.run import report
from workbench.run.execute import execute
from workbench.run.notebook_parameters import defaults, named_files

INDEX = "index.html"
OWN_NAMES = [INDEX, ALL_ROWS, *report.PAGES.values()]


def _results_in(folder: Path) -> list[Results]:
    return [
        read_file(file)
        for file in sorted(folder.glob("*.json"))
        if file.with_suffix(".csv").exists() and not is_foreign(file)
    ]


def _page(folder: Path, lesson: str) -> Path:
    return folder / lesson / f"{lesson}.html"


def run_lesson(
    path: Path, parameters: dict[str, Any], folder: Path, timeout: float, index: str | None = None, **options: Any
) -> report.Outcome:
    """Run one lesson into `folder`. If it fails, what it made until then stays."""
    if "output_dir" in defaults(path):
        parameters = parameters | {"output_dir": str(folder.resolve())}
    run = execute(path, parameters, timeout, **options)
    run.notebook.metadata["workbench"] = {"seconds": run.seconds, "failure": run.failure}
    outcome = report.Outcome(path.stem, title(run.notebook), run.seconds, run.failure)
    try:
        outcome.results = _results_in(folder)
        set_aside(folder, [f"{path.stem}.ipynb", f"{path.stem}.html"])  # the lesson may have written such a file
        write_text(folder / f"{path.stem}.ipynb", nbformat.writes(run.notebook))
        page = report.lesson_page(run.notebook, outcome, index)
        write_text(folder / f"{path.stem}.html", report.linked(page, (), "../"))
        outcome.page = page
    except WorkbenchError as error:
        outcome.failure = outcome.failure or f"while saving: {error}"
    return outcome


def _interrupted_plan(folder: Path, lessons: list[str]) -> list[str]:
    """The lessons of the folder's last run, if that never reached one of `lessons`."""
    names = last_runs_names(folder)
    planned = [name for name in names if name not in OWN_NAMES] if set(OWN_NAMES) <= set(names) else []
    return planned if any(name in planned and not _page(folder, name).exists() for name in lessons) else []


def _earlier_outcomes(folder: Path, lessons: list[str]) -> dict[str, report.Outcome]:
    """Those that ran to their end, and can still be read."""
    outcomes = {}
    for name in (name for name in lessons if _page(folder, name).exists()):
        try:
            notebook = read_notebook(folder / name / f"{name}.ipynb")
            results = _results_in(folder / name)
        except WorkbenchError as error:
            announce(f"warning: {error}")
            continue
        ran = notebook.metadata.get("papermill", {})  # all that the first release noted
        about: dict[str, Any] = {
            "seconds": ran.get("duration") or 0,
            "failure": "(see its page)" if ran.get("exception") else None,
        }
        about |= notebook.metadata.get("workbench", {})
        outcome = report.Outcome(name, title(notebook), about["seconds"], about["failure"], results, is_earlier=True)
        outcome.page = report.lesson_page(notebook, outcome, f"../{INDEX}")
        outcomes[name] = outcome
    return outcomes


def _write_report(folder: Path, planned: list[str], done: dict[str, report.Outcome]) -> None:
    """Links go only to pages that are there, so the report is whole wherever the run stops."""
    outcomes = [done[name] for name in planned if name in done]
    present = [outcome.name for outcome in outcomes if outcome.page]
    write_rows(folder / ALL_ROWS, [row for outcome in outcomes for results in outcome.results for row in results.rows])
    write_text(folder / INDEX, report.index_page(outcomes, planned=len(planned)))
    for page in course_pages():
        write_text(folder / report.PAGES[page.name], report.course_page(page, present))
    for name in present:
        write_text(_page(folder, name), report.linked(done[name].page, present, "../"))


def _report_on(outcome: report.Outcome, folder: Path, planned: list[str], done: dict[str, report.Outcome]) -> None:
    try:
        _write_report(folder, planned, done)
    except WorkbenchError as error:
        outcome.failure = outcome.failure or f"while saving: {error}"
    ending = f"FAILED {outcome.failure}" if outcome.failure else f"done in {outcome.seconds:.0f} s"
    for line in (ending, *outcome.caveats):
        announce(f"{outcome.name}: {line}")


def run_lessons(
    lessons: dict[Path, dict[str, Any]], folder: Path, timeout: float, command_for: Callable[[list[Path]], str]
) -> list[report.Outcome]:
    """Run each lesson with its parameters. The report is rewritten after each, so it is never behind.

    After Ctrl-C, the user is told `command_for(the lessons that are left)`.
    """
    timeout = real_number("--timeout", timeout, 1)
    if clash := [path for path in lessons if path.stem.lower() in (EARLIER, *OWN_NAMES)]:
        raise WorkbenchError(f"The output folder uses the name {clash[0].stem!r} itself. Rename {clash[0]}.")
    inputs = [name for path, given in lessons.items() for name in (str(path), *named_files(defaults(path) | given))]
    names = [path.stem for path in lessons]
    with locked(folder):
        interrupted = _interrupted_plan(folder, names)
        done = _earlier_outcomes(folder, [name for name in interrupted if name not in names])
        planned = list(dict.fromkeys([*interrupted, *names]))
        make_room(folder, [*OWN_NAMES, *planned], inputs, staying=done)
        if done:
            announce(f"The last run in {folder} was interrupted. This report keeps its {', '.join(done)}.")
        try:
            _write_report(folder, planned, done)
            for path, parameters in lessons.items():
                announce(f"{path.stem}: running")
                done[path.stem] = run_lesson(path, parameters, folder / path.stem, timeout, f"../{INDEX}")
                _report_on(done[path.stem], folder, planned, done)
        except KeyboardInterrupt:
            _write_report(folder, planned, done)  # the interrupt may have come in the middle of it
            announce(f"The report so far, with {len(done)} of {len(planned)} lessons, is {folder / INDEX}")
            if left := [path for path in lessons if path.stem not in done]:
                announce(f"To add the rest to it: {command_for(left)}")
            raise
    return [done[name] for name in names]
