"""Get every notebook of the course with its outputs, by executing it or from an earlier run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from workbench.course.lessons import all_lessons, read_notebook
from workbench.errors import WorkbenchError
from workbench.files import announce
from workbench.lab.drawing.style import SVG_KEY
from workbench.outputs import set_aside
from workbench.results.format import Results, read_file
from workbench.run.execute import INJECTED_TAG
from workbench.run.lesson_runs import run_lesson


@dataclass(frozen=True)
class Lesson:
    """`notebook` has today's text and tags, and the outputs of the run that `results` describes."""

    name: str
    notebook: Any
    results: Results


def tags(cell: Any) -> list[str]:
    return cell.metadata.get("tags", [])


def _code_cells(notebook: Any) -> list[Any]:
    return [cell for cell in notebook.cells if cell.cell_type == "code" and INJECTED_TAG not in tags(cell)]


def _from_run(path: Path, run: Path) -> Lesson | None:
    """Return the lesson with its outputs from a run's folder, or None if that run cannot stand for today's lesson."""
    try:
        ran = read_notebook(run / path.stem / path.name)
        results = read_file(run / path.stem / f"{path.stem}.json")
    except WorkbenchError:
        return None
    notebook = read_notebook(path)
    outputs = [output for cell in _code_cells(ran) for output in cell.outputs]
    # The prose describes the default parameters.
    changed = ran.metadata.get("papermill", {}).get("parameters", {}).keys() - {"quick", "output_dir"}
    is_usable = (
        [cell.source for cell in _code_cells(ran)] == [cell.source for cell in _code_cells(notebook)]
        and not changed
        and not ran.metadata.get("workbench", {}).get("failure")
        and results.takeaway is not None
        and all(SVG_KEY in output.metadata for output in outputs if "image/png" in output.get("data", {}))
    )
    if not is_usable:
        return None
    for cell, executed in zip(_code_cells(notebook), _code_cells(ran), strict=True):
        cell.outputs = executed.outputs
    return Lesson(path.stem, notebook, results)


def _execute(path: Path, run: Path, quick: bool, timeout: float) -> Lesson:
    """The kernel starts in an empty folder, where a stage of the track cannot find the builder's own engine."""
    announce(f"{path.stem}: running")
    set_aside(run, [path.stem])
    with TemporaryDirectory() as scratch:
        outcome = run_lesson(path, {"quick": quick}, run / path.stem, timeout, working_folder=scratch)
    for caveat in outcome.caveats:
        announce(f"{path.stem}: {caveat}")
    if outcome.failure or not (lesson := _from_run(path, run)):
        raise WorkbenchError(
            f"{path.stem} failed {outcome.failure or 'to save its results or figures.'}\n"
            "After you have fixed that, add --reuse to keep the lessons that have run."
        )
    return lesson


def executed_lessons(run: Path, earlier_runs: Sequence[Path], quick: bool, timeout: float) -> list[Lesson]:
    """Take each lesson from the first of `earlier_runs` that has it, or else execute it into the folder `run`."""
    lessons = []
    for path in all_lessons():
        reused = next(filter(None, (_from_run(path, earlier) for earlier in earlier_runs)), None)
        lessons.append(reused or _execute(path, run, quick, timeout))
    return lessons
