"""`workbench lab --no-solutions`: check that a hand-out will hold no solution or answer, before anything is written.

Nobody can tell from a file's content that it gives no answer away. So the folder may hold only unedited copies that the
workbench has put there itself.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from workbench.course import copies
from workbench.course.exercises.own import with_readable_checkers
from workbench.course.lessons import all_lessons, course_pages
from workbench.course.marking.hand_ins import Key, Marking
from workbench.course.marking.marked_cells import Cell, code_cells, exercises_in, is_from_course, lesson_cells
from workbench.errors import WorkbenchError
from workbench.files import announce, write_text

HARMLESS = {copies.COPIED, ".DS_Store", "Thumbs.db", "desktop.ini"}
MOST_NAMED = 4
SECONDS = 120  # for each exercise. A right answer that ran out of time would be taken for none.


def _files(folder: Path) -> Iterator[Path]:
    """All files and links in `folder` and below. A folder that cannot be listed raises."""
    for path in sorted(folder.iterdir()):
        yield from _files(path) if path.is_dir() and not path.is_symlink() else [path]


def _may_hold_answers(folder: Path, added: Sequence[Path]) -> Iterator[Path]:
    record = copies.read_record(folder / copies.COPIED)
    released = copies.released_versions()
    replaceable: dict[Path, set[str]] = {}  # the versions of a file that copying will replace, with solutions or not
    clean: set[str] = set()  # the versions that may stay anywhere, such as in .ipynb_checkpoints
    for lesson in [*course_pages(), *all_lessons()]:
        versions = released.get(lesson.name, {}) | record.get(lesson.name, {}) | copies.current_versions(lesson)
        replaceable[folder / lesson.name] = set(versions)
        clean |= {own for own, solutions in versions.items() if not solutions or lesson.suffix != ".ipynb"}
    for notebook in added:
        without, whole = (copies.fingerprint(copies.as_added(notebook, solutions)) for solutions in (False, True))
        earlier = record.pop(copies.ADDED + notebook.name, {})
        replaceable.setdefault(folder / notebook.name, set()).update(earlier, [without, whole])
        clean.add(without)
    for name, versions in record.items():
        clean |= {own for own, solutions in versions.items() if name.startswith(copies.ADDED) and not solutions}
    for path in (path for path in _files(folder) if path.name not in HARMLESS):
        could_be_copy = path.suffix in (".ipynb", ".md") and path.is_file() and not path.is_symlink()
        own, has_outputs = copies.read_copy(path) if could_be_copy else ("", False)
        if has_outputs or own not in clean | replaceable.get(path, set()):
            yield path


def _check_folder(folder: Path, added: Sequence[Path]) -> None:
    found = _may_hold_answers(folder, added) if os.path.isdir(folder) else []
    entries: dict[str, None] = {}  # a folder is named once, for all its files
    for path in found:
        entries[path.relative_to(folder).parts[0]] = None
        if len(entries) > MOST_NAMED:
            break
    if entries:
        names = ", ".join(list(entries)[:MOST_NAMED]) + " and more" * (len(entries) > MOST_NAMED)
        raise WorkbenchError(
            f"{folder} has been worked in, so it may hold solutions or answers: {names}. Nothing was changed. For a "
            "hand-out, name a new folder, and copy data files into it afterwards. To go on working in this one, leave "
            "out --no-solutions: copies without solutions stay so."
        )


def _students_cells(notebook: Path) -> list[Cell]:
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        write_text(copy := Path(scratch, notebook.name), copies.as_added(notebook, solutions=False))
        return code_cells(copy)


def _check_numbers_are_hidden(notebook: Path, cells: Sequence[Cell], by_number: Sequence[str]) -> None:
    readable = {name for cell in cells for name in with_readable_checkers(cell.code)}
    if names := ", ".join(name for name in by_number if name in readable):
        raise WorkbenchError(
            f"Students could read the right number of {names} in {notebook}, so nothing was changed. Write the number "
            "itself in the call of lab.exercise, where it gets encoded, or give that cell the tag `solution`."
        )


def _filled_in(notebook: Path) -> list[str]:
    """The exercises and questions that have an answer in the students' copy. To find out, the copy is marked."""
    cells = _students_cells(notebook)
    edited = [cell for cell in cells if not is_from_course(cell)]
    found = [f"the question in cell {cell.number}" for cell in edited if "question" in cell.tags and cell.code.strip()]
    checked = exercises_in(cells)
    if not (names := list(dict.fromkeys([*checked, *exercises_in(cells, "exercise")]))) or not edited:
        return found
    announce(f"Running {notebook}, to see that its exercises are blank.")
    # The course's blanks are unsolved, so a failure is an attempt. A teacher's starting code may rightly fail.
    of_course = exercises_in(cell for lesson in lesson_cells().values() for cell in lesson)
    key = Key(notebook, code_cells(notebook))
    verdicts = Marking([notebook], SECONDS, [key]).verdicts(notebook, cells, names)
    _check_numbers_are_hidden(notebook, cells, [name for name in names if verdicts[name].is_by_number])
    for name in checked:
        own = verdicts[name]
        if own.status == "passed" or (own.status == "failed" and name in of_course and not own.obstacle):
            found.append(name)
        elif own.status == "not run" or own.obstacle:
            if name not in [*of_course, *key.added]:
                cause = "Add its checker, in a cell with the tag `solution`."
            elif own.obstacle:
                cause = f"The students' copy, without the solution cells, must run up to that check. {own.obstacle}"
            else:
                cause = own.problem
            raise WorkbenchError(f"Cannot tell whether {name} is blank in {notebook}, so nothing was changed. {cause}")
    return found


def check_hand_out(folder: Path, added: Sequence[Path]) -> None:
    """Refuse unless `folder` will hold no solution or answer once the lessons and `added` are copied into it."""
    _check_folder(folder, added)
    for notebook in added:
        if filled := _filled_in(notebook):
            raise WorkbenchError(
                f"{notebook} has answers outside its solution cells: {', '.join(filled)}. Nothing was changed. Move "
                "each answer to a cell with the tag `solution`, and leave None or `raise NotImplementedError` in its "
                "place."
            )
        if readable := exercises_in(_students_cells(notebook), "exercise"):
            announce(
                f"Students get a verdict on {', '.join(readable)} at once, and can read any checker function in "
                f"{notebook.name}. To keep a checker for marking, give its cell the tag `solution`."
            )
