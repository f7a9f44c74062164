"""Find lessons, and read the parameters that they take."""

import ast
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError, whole_number
from workbench.files import read_text, shipped
from workbench.lab.parameters import assignments, check_names
from workbench.measure.turns import MOST_REPEATS
from workbench.run.values import COLLECTIONS, typed

TRACK = "build"
LESSONS_FOLDER = Path("lessons")  # where `workbench lab` keeps the reader's notebooks by default


def all_lessons() -> list[Path]:
    return sorted(shipped("notebooks").glob("*.ipynb"))


def is_stage(path: Path) -> bool:
    """Whether it belongs to the track on which a reader builds an engine."""
    return path.stem.startswith(f"{TRACK}_")


def course_pages() -> list[Path]:
    """The first page, and the glossary."""
    return [shipped("notebooks") / name for name in ("README.md", "glossary.md")]


def find_lesson(name: str) -> Path:
    """A lesson by path, by name ("03_cpu_batching" or "cpu_batching") or by number ("3", or "build_3" on the track)."""
    if name.endswith(".ipynb") and Path(name).is_file():
        return Path(name).resolve()
    for path in all_lessons():
        number, _, topic = path.stem.partition("_")
        if is_stage(path):
            number = f"{TRACK}_{topic.partition('_')[0]}"
            topic = ""
        if name.removesuffix(".ipynb") in (path.stem, topic or path.stem) or name.zfill(2) == number:
            return path
    for folder in (Path(), LESSONS_FOLDER):  # `workbench new` writes to either
        if (own := folder / f"{name.removesuffix('.ipynb')}.ipynb").is_file():
            return own.resolve()
    names = ", ".join(path.stem for path in all_lessons())
    raise WorkbenchError(f"There is no lesson or notebook file {name!r}. The lessons: {names}.")


def find_lessons(names: Sequence[str]) -> list[Path]:
    """The named lessons, or all but the track. Each gets a folder of its file's name, so those must differ."""
    stages = list(filter(is_stage, all_lessons()))
    paths = [path for name in names for path in (stages if name == TRACK else [find_lesson(name)])]
    paths = list(dict.fromkeys(paths)) or [path for path in all_lessons() if path not in stages]
    if len({path.stem for path in paths}) < len(paths):
        raise WorkbenchError("Two of the notebooks have the same file name. Rename one, or run them apart.")
    return paths


def read_notebook(path: Path) -> Any:
    import nbformat  # takes seconds, and marking does without it

    text = read_text(str(path))
    try:
        notebook = nbformat.reads(text, as_version=4)
        nbformat.validate(notebook, relax_add_props=True)
    except Exception as error:  # nbformat has no common base for its errors
        reason = str(error).partition("\n")[0]
        raise WorkbenchError(f"{path} cannot be read as a notebook: {reason}") from error
    return notebook


def title(notebook: Any) -> str:
    """The first heading."""
    lines = (line for cell in notebook.cells if cell.cell_type == "markdown" for line in cell.source.splitlines())
    return next((line.removeprefix("# ") for line in lines if line.startswith("# ")), "")


def parameter_cells(path: Path) -> list[Any]:
    return [cell for cell in read_notebook(path).cells if "parameters" in cell.metadata.get("tags", [])]


def defaults(path: Path) -> dict[str, Any]:
    """The values in the `parameters` cell."""
    cells = parameter_cells(path)
    try:
        return {name: ast.literal_eval(value) for cell in cells for name, value in assignments(cell.source).items()}
    except (SyntaxError, ValueError) as error:
        raise WorkbenchError(
            f"The parameters cell of {path} may hold only plain values. One that is derived there would keep its "
            "default when a run sets the others, so move it to the next cell."
        ) from error


def _texts(value: Any) -> list[str]:
    if isinstance(value, COLLECTIONS):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts(item)]
    return [value] if isinstance(value, str) else []


def named_files(parameters: dict[str, Any]) -> list[str]:
    """The values that could name a file which the notebook reads."""
    return _texts({name: value for name, value in parameters.items() if name != "output_dir"})


def check_given(names: Collection[str], known: Iterable[dict[str, Any]]) -> None:
    """`known` are the defaults of the chosen lessons. A name that none of them has is an error."""
    check_names(names, {name for own in known for name in own})
    if "output_dir" in names:
        raise WorkbenchError("Each lesson gets its own output_dir inside the run's folder. Name that folder with -o.")


def own_parameters(given: dict[str, str], known: dict[str, Any], quick: bool) -> dict[str, Any]:
    """Those of the given parameters that a lesson with the defaults `known` has."""
    given = {"quick": "true"} | given if quick else given
    own = {name: typed(name, text, known[name]) for name, text in given.items() if name in known}
    if isinstance(own.get("repeats"), int) and own["repeats"] > MOST_REPEATS:  # say so before any kernel starts
        whole_number("repeats", own["repeats"], 1, MOST_REPEATS)
    return own


def share_out(paths: Iterable[Path], given: dict[str, str], quick: bool = False) -> dict[Path, dict[str, Any]]:
    """For each lesson, those of the given parameters that it has."""
    known = {path: defaults(path) for path in paths}
    check_given(given, known.values())
    return {path: own_parameters(given, own, quick) for path, own in known.items()}
