"""Find the course's notebooks, or a reader's own, and read them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.files import read_text, shipped

TRACK = "build"
LESSONS_FOLDER = Path("lessons")  # where `workbench lab` keeps the reader's notebooks by default


def all_lessons() -> list[Path]:
    return sorted(shipped("notebooks").glob("*.ipynb"))


def is_stage(path: Path) -> bool:
    """Say whether a notebook belongs to the track, on which a reader builds an engine."""
    return path.stem.startswith(f"{TRACK}_")


def course_pages() -> list[Path]:
    """Return the course's Markdown pages: its first page, and the glossary."""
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
    """Return the named lessons, or without names all lessons outside the track.

    Their file names must differ, because a run gives each one an output folder of that name.
    """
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
    """Return a notebook's first heading."""
    lines = (line for cell in notebook.cells if cell.cell_type == "markdown" for line in cell.source.splitlines())
    return next((line.removeprefix("# ") for line in lines if line.startswith("# ")), "")
