"""The reader's own notebooks: copies of the lessons, kept current unless edited, and new ones from the template."""

import hashlib
import json
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat

from workbench.course.exercises.own import with_numbers_hidden
from workbench.course.lessons import LESSONS_FOLDER, all_lessons, course_pages, read_notebook
from workbench.errors import WorkbenchError
from workbench.files import announce, file_name, read_text, shipped, write_text
from workbench.outputs import check_inputs_are_safe, locked, replacing, set_aside

COPIED = ".workbench-copies.json"  # for each copy, what it was when it was made
ADDED = "--add "  # in that record, it stands before the name of a teacher's own notebook
TEMPLATE_NAME = "my_experiment"

Fingerprints = dict[str, bool]  # of one file's versions, each with whether it holds the solutions


def _is_solution(cell: Any) -> bool:
    """Say whether a cell is a solution: by its tag, or by its folded form if it has lost the tag in copying."""
    tags = {tag.lower() for tag in cell["metadata"].get("tags", [])}
    is_folded = cell["cell_type"] == "markdown" and "<summary>Solution" in "".join(cell["source"])
    return is_folded or bool(tags & {"solution", "solutions"})


def as_copied(path: Path, solutions: bool) -> str:
    """The text of a shipped lesson or page, as a reader gets it."""
    if solutions or path.suffix != ".ipynb":
        return path.read_text("utf-8")
    notebook = json.loads(path.read_bytes())
    notebook["cells"] = [cell for cell in notebook["cells"] if not _is_solution(cell)]
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"


def as_added(path: Path, solutions: bool) -> str:
    """The text of a teacher's own notebook, as a reader gets it: without outputs."""
    notebook = read_notebook(path)
    notebook.metadata.pop("widgets", None)
    notebook.cells = [cell for cell in notebook.cells if solutions or not _is_solution(cell)]
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = []
        cell.execution_count = None
        cell.source = cell.source if solutions else with_numbers_hidden(cell.source)
    return nbformat.writes(notebook) + "\n"


def fingerprint(text: str) -> str:
    """Return a hash of the text in a notebook's cells. Running the notebook and saving it does not change the hash."""
    try:
        cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(text)["cells"]]
        typed = [(kind, source) for kind, source in cells if source]
    except (ValueError, KeyError, TypeError, RecursionError):  # a page, or a damaged notebook
        typed = [("text", text)]
    return hashlib.sha256(json.dumps(typed).encode()).hexdigest()[:16]


def read_copy(path: Path) -> tuple[str, bool]:
    """Return a file's fingerprint, and whether it is a notebook with outputs.

    An unreadable file has the fingerprint "".
    """
    try:
        text = read_text(str(path))
    except WorkbenchError:
        return "", False
    try:
        return fingerprint(text), any(cell.get("outputs") for cell in json.loads(text)["cells"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return fingerprint(text), False


def read_record(path: Path) -> dict[str, Fingerprints]:
    try:
        return {name: dict(own) for name, own in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def released_versions() -> dict[str, Fingerprints]:
    """Return the fingerprints of earlier releases' lessons and pages. They identify copies that have no record."""
    return read_record(shipped("data") / "released-lessons.json")


def current_versions(lesson: Path) -> Fingerprints:
    """Return a lesson's fingerprints with and without solutions. A file that has no solutions has only the second."""
    return {fingerprint(as_copied(lesson, solutions)): solutions for solutions in (True, False)}


@dataclass(frozen=True)
class _Copy:
    """A file to write. If the file that it replaces holds anything of the reader's, that one is set aside."""

    text: str
    has_solutions: bool
    sets_aside: bool = False


def _refreshed(
    lesson: Path, copy: Path, made_from: Fingerprints, solutions: bool, found: str, has_outputs: bool
) -> _Copy | None:
    """Return the current version of an unedited copy, or None if the copy has been edited.

    A copy without solutions gets a version without solutions.
    """
    current = current_versions(lesson)
    if (has_solutions := (released_versions().get(lesson.name, {}) | current | made_from).get(found)) is None:
        if not current.keys() & made_from.keys():
            announce(f"{copy} has your edits, and there is a newer version. Rename your copy to get that too.")
        return None
    return _Copy(as_copied(lesson, solutions and has_solutions), solutions and has_solutions, has_outputs)


def _with_solutions(missing: Sequence[Path], record: dict[str, Fingerprints]) -> dict[Path, bool]:
    """Decide for each missing lesson whether its copy gets solutions.

    It does if its previous copy had them. A lesson that was never copied gets them unless all other copies lack them.
    """
    recorded = [lesson for lesson in all_lessons() if missing and lesson.name in record]
    had = {lesson: any(record[lesson.name].values()) for lesson in recorded if len(current_versions(lesson)) > 1}
    return {lesson: had.get(lesson, not had or any(had.values())) for lesson in missing}


def _added(notebook: Path, copy: Path, solutions: bool) -> _Copy:
    """Return the copy of a teacher's notebook, and whether the file that it replaces must move to `earlier/`.

    In a hand-out that file never moves: it is known to be an unedited copy, and its solutions must not stay in the
    folder.
    """
    texts = [as_added(notebook, kept) for kept in (False, True)]
    found, has_outputs = read_copy(copy)
    return _Copy(texts[solutions], solutions, solutions and (has_outputs or found not in map(fingerprint, texts)))


def check_added(notebooks: Sequence[Path], folder: Path) -> None:
    """Refuse a teacher's own notebooks before anything is written."""
    if len({path.name.casefold() for path in notebooks}) < len(notebooks):
        raise WorkbenchError("Two of the notebooks have the same file name. Rename one.")
    check_inputs_are_safe([folder / path.name for path in notebooks], notebooks)
    for path in notebooks:
        read_notebook(path)


def copy_lessons(folder: Path, solutions: bool = True, added: Collection[Path] = ()) -> None:
    """Copy the lessons and pages that `folder` lacks, refresh those that nobody has edited, and copy `added`."""
    record = read_record(folder / COPIED)
    before = dict(record)
    to_write = {notebook.name: _added(notebook, folder / notebook.name, solutions) for notebook in added}
    record |= {ADDED + name: {fingerprint(new.text): new.has_solutions} for name, new in to_write.items()}
    updated = []
    lessons = [lesson for lesson in [*course_pages(), *all_lessons()] if lesson.name not in to_write]
    missing = [lesson for lesson in lessons if not os.path.lexists(folder / lesson.name)]
    for lesson in (lesson for lesson in lessons if lesson not in missing):
        copy = folder / lesson.name
        found, has_outputs = read_copy(copy)
        if found in record.get(ADDED + lesson.name, {}):  # the teacher's version takes the lesson's place
            continue
        if new := _refreshed(lesson, copy, record.get(lesson.name, {}), solutions, found, has_outputs):
            record[lesson.name] = {fingerprint(new.text): new.has_solutions}
            if fingerprint(new.text) != found:
                to_write[lesson.name] = new
                updated.append(lesson.name)
    for lesson, kept in _with_solutions(missing, record).items():
        to_write[lesson.name] = new = _Copy(as_copied(lesson, solutions and kept), solutions and kept)
        record[lesson.name] = {fingerprint(new.text): new.has_solutions}
    if to_write or record != before:  # a folder that is up to date may be read-only
        with locked(folder):
            set_aside(folder, [name for name, new in to_write.items() if new.sets_aside], added)
            for name, new in to_write.items():
                write_text(folder / name, new.text)
            write_text(folder / COPIED, json.dumps(record, indent=1))
    if updated:
        announce(f"Updated in {folder}: {', '.join(updated)}.")


def _lab_folder() -> Path:
    """Return the folder that `workbench lab` shows when it is started from the current directory."""
    is_checkout = Path.cwd().resolve() == shipped("notebooks").parent
    has_lab_below = is_checkout or (LESSONS_FOLDER / COPIED).exists()
    return LESSONS_FOLDER if has_lab_below and not Path(COPIED).exists() else Path()


def new_notebook(name: str) -> Path:
    """Write the template as `name`.ipynb. A name without a folder goes where `workbench lab` shows it."""
    path = Path(name.removesuffix(".ipynb") + ".ipynb").expanduser()
    stem = file_name("An experiment's name", path.name.removesuffix(".ipynb"))
    if not os.path.dirname(name) and not os.path.lexists(path):
        path = _lab_folder() / path
    if os.path.lexists(path):
        raise WorkbenchError(f"{path} is there already. Choose another name.")
    notebook = read_notebook(shipped("notebooks") / "templates" / "experiment.ipynb")
    for cell in notebook.cells:
        cell.source = cell.source.replace(TEMPLATE_NAME, stem)  # `file_name` allows no quote or backslash
    with replacing([path]):
        write_text(path, nbformat.writes(notebook) + "\n")
    return path
