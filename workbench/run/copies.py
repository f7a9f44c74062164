"""The reader's own notebooks: copies of the lessons, kept current unless edited, and new ones from the template."""

import hashlib
import json
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import nbformat

from workbench.errors import WorkbenchError
from workbench.files import announce, file_name, move, read_text, shipped, write_text
from workbench.outputs import check_inputs_are_safe, new_archive
from workbench.run.notebooks import all_lessons, course_pages, read_notebook

COPIED = ".workbench-copies.json"  # for each copy, what it was when it was made
TEMPLATE_NAME = "my_experiment"

Fingerprints = dict[str, bool]  # of one file's versions, each with whether it holds the solutions


def _is_solution(cell: Any) -> bool:
    return "solution" in cell.metadata.get("tags", [])


def as_copied(path: Path, solutions: bool) -> str:
    if solutions or path.suffix != ".ipynb":
        return path.read_text("utf-8")
    notebook = read_notebook(path)
    notebook.cells = [cell for cell in notebook.cells if not _is_solution(cell)]
    return nbformat.writes(notebook) + "\n"


def fingerprint(text: str) -> str:
    """Changes with what a reader types. Running a notebook and saving it leaves it as it is."""
    try:
        typed = [(cell.cell_type, cell.source) for cell in nbformat.reads(text, as_version=4).cells if cell.source]
    except Exception:  # a page, or a damaged notebook; nbformat has no common base for its errors
        typed = [("text", text)]
    return hashlib.sha256(json.dumps(typed).encode()).hexdigest()[:16]


def _read_record(path: Path) -> dict[str, Fingerprints]:
    try:
        return {name: dict(own) for name, own in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _refresh(lesson: Path, copy: Path, made_from: Fingerprints, released: Fingerprints) -> Fingerprints:
    """Bring an unedited copy up to date. Returns what it is now made from."""
    current = {fingerprint(as_copied(lesson, solutions)): solutions for solutions in (False, True)}
    try:
        own = fingerprint(read_text(str(copy)))
    except WorkbenchError:
        own = ""
    if own in current:
        return {own: current[own]}
    if (solutions := (released | made_from).get(own)) is None:
        if not current.keys() & made_from.keys():
            announce(f"{copy} has your edits, and there is a newer version. Rename your copy to get that too.")
        return made_from
    text = as_copied(lesson, solutions)
    has_outputs = copy.suffix == ".ipynb" and any(cell.get("outputs") for cell in read_notebook(copy).cells)
    note = ""
    if has_outputs:
        move(copy, kept := new_archive(copy.parent) / copy.name)
        note = f" The one with your outputs is now {kept}."
    write_text(copy, text)
    announce(f"Updated {copy}.{note}")
    return {fingerprint(text): solutions}


def copy_lessons(folder: Path, solutions: bool = True, skipping: Collection[str] = ()) -> None:
    """Copy the lessons and pages that `folder` lacks, and refresh those that nobody has edited."""
    record = _read_record(folder / COPIED)
    before = dict(record)
    released = _read_record(shipped("data") / "released-lessons.json")  # copies of these came without a record
    for lesson in (path for path in [*course_pages(), *all_lessons()] if path.name not in skipping):
        copy = folder / lesson.name
        if not os.path.lexists(copy):
            write_text(copy, text := as_copied(lesson, solutions))
            record[lesson.name] = {fingerprint(text): solutions}
            continue
        record[lesson.name] = _refresh(lesson, copy, record.get(lesson.name, {}), released.get(lesson.name, {}))
        if not solutions and copy.is_file() and b"<summary>Solution" in copy.read_bytes():
            announce(f"warning: {copy} was there already, and holds solutions. Delete it to get a copy without.")
    if record != before:
        write_text(folder / COPIED, json.dumps(record, indent=1))


def _without_outputs(path: Path, solutions: bool) -> str:
    notebook = read_notebook(path)
    notebook.metadata.pop("widgets", None)
    notebook.cells = [cell for cell in notebook.cells if solutions or not _is_solution(cell)]
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = []
        cell.execution_count = None
    return nbformat.writes(notebook) + "\n"


def hand_out(notebooks: Sequence[Path], folder: Path, solutions: bool = True) -> None:
    """Copy a teacher's own notebooks, without their outputs. A file that one would replace goes to `earlier/`."""
    if len({path.name for path in notebooks}) < len(notebooks):
        raise WorkbenchError("Two of the notebooks have the same file name. Rename one.")
    check_inputs_are_safe([folder / path.name for path in notebooks], notebooks)
    versions = {path.name: [_without_outputs(path, kept) for kept in (False, True)] for path in notebooks}
    for name, own in versions.items():
        copy = folder / name
        if copy.exists() and (old := read_text(str(copy))) not in own:
            move(copy, kept := new_archive(folder) / name)
            warning = " It holds solutions: do not hand it out." * (not solutions and '"solution"' in old)
            announce(f"The earlier {name} is now {kept}.{warning}")
        text = own[solutions]
        write_text(copy, text)


def new_notebook(name: str) -> Path:
    """Write the template as `name`.ipynb."""
    path = Path(name.removesuffix(".ipynb") + ".ipynb").expanduser()
    stem = file_name("An experiment's name", path.name.removesuffix(".ipynb"))
    if os.path.lexists(path):
        raise WorkbenchError(f"{path} is there already. Choose another name.")
    notebook = read_notebook(shipped("notebooks") / "templates" / "experiment.ipynb")
    for cell in notebook.cells:
        cell.source = cell.source.replace(TEMPLATE_NAME, stem)  # `file_name` allows no quote or backslash
    write_text(path, nbformat.writes(notebook) + "\n")
    return path
