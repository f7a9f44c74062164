"""`workbench check`: judge the exercises of handed-in notebooks. This executes the students' code."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from workbench.course.marking.marked_cells import (
    Cell,
    code_cells,
    exercises_in,
    lesson_cells,
    measurements,
    salvaged_cells,
    to_run,
    up_to_last_check,
)
from workbench.course.marking.markers import folder_of
from workbench.course.marking.verdicts import STATUSES, Program, Verdict, judge
from workbench.errors import WorkbenchError


@dataclass(frozen=True)
class Mark:
    notebook: str
    exercise: str
    status: str
    problem: str


@dataclass(frozen=True)
class Key:
    """A teacher's own notebook."""

    path: Path
    cells: list[Cell]

    @property
    def added(self) -> list[str]:
        """The exercises whose checkers it holds."""
        return exercises_in(self.cells, "exercise")

    @property
    def exercises(self) -> list[str]:
        return list(dict.fromkeys([*exercises_in(self.cells), *self.added]))


def read_keys(paths: Sequence[Path]) -> list[Key]:
    keys = [Key(path, code_cells(path)) for path in dict.fromkeys(paths)]
    adders: dict[str, Path] = {}
    for key in keys:
        if not key.exercises:
            raise WorkbenchError(f"The key {key.path} has no exercise. Name the notebook that you handed out.")
        for name in key.added:
            if adders.setdefault(name, key.path) != key.path:
                raise WorkbenchError(
                    f"The keys {adders[name]} and {key.path} both add {name!r}. Mark with one at a time."
                )
    return keys


def _expected(path: Path, cells: Sequence[Cell], keys: Sequence[Key]) -> list[str]:
    """Return all exercises of the notebook that a hand-in was copied from, so that deleting one does not hide it.

    The original is a key or a lesson. It is recognised by the exercises that `cells` check, or else by the file's name.
    """
    checked = exercises_in(cells)
    lessons = {stem: exercises_in(own) for stem, own in lesson_cells().items()}
    code = "\n".join(cell.code for cell in cells)

    def is_named_after(stem: str) -> bool:
        return bool(re.search(rf"(?<![^\W_]){re.escape(stem)}(?![^\W_])", path.stem))

    from_keys = [key for key in keys if set(checked) & set(key.exercises)]
    from_keys = from_keys or [key for key in keys if is_named_after(key.path.stem)]
    from_lessons = [own for stem, own in lessons.items() if f'Experiment("{stem}"' in code]
    from_lessons = from_lessons or [own for own in lessons.values() if set(checked) & set(own)]
    from_lessons = from_lessons or [own for stem, own in lessons.items() if is_named_after(stem)]
    if from_keys:
        sources = [key.exercises for key in from_keys]
    elif keys:
        sources = from_lessons or [key.exercises for key in keys]
    elif from_lessons:
        sources = [*from_lessons, [name for name in checked if any(name in own for own in lessons.values())]]
    else:
        sources = [checked]
    return list(dict.fromkeys(name for own in sources for name in own))


class Marking:
    """Marks the notebooks `hand_ins`. Each exercise has `timeout` seconds. Saved outputs count for nothing."""

    def __init__(self, hand_ins: Collection[Path], timeout: float, keys: Sequence[Key] = ()) -> None:
        self._timeout = timeout
        self._keys = keys
        self._measurements = measurements(key.cells for key in keys)
        self._notebooks = {Path(os.path.abspath(path)) for path in [*hand_ins, *(key.path for key in keys)]}
        self._folders = {path.parent for path in self._notebooks}
        self._key_programs = {key.path: self._key_program(key) for key in keys if key.added}

    def _program(self, path: Path, cells: Sequence[Cell], folders: set[Path]) -> Program:
        """Choose the cells to run, and the files to copy for them.

        The copy leaves out `folders`, which belong to other students, and any other hand-in that no cell names.
        """
        code = "\n".join(cell.code for cell in cells)
        others = folders | {notebook for notebook in self._notebooks if notebook.stem not in code}
        is_teachers = any(path == key.path for key in self._keys)
        return Program(to_run(cells, self._measurements), folder_of(path, others, may_link=is_teachers))

    def _key_program(self, key: Key) -> Program:
        """Choose the key's cells to run: up to its last check, because a checker may use a later cell's helper."""
        checks_all = set(key.added) <= set(exercises_in(key.cells))
        of_class = {folder for path in self._notebooks for folder in path.parents}
        return self._program(key.path, up_to_last_check(key.cells) if checks_all else key.cells, of_class)

    def verdicts(self, path: Path, cells: Sequence[Cell], names: Sequence[str]) -> dict[str, Verdict]:
        """Judge the exercises `names`, with `cells` as the notebook at `path`.

        A measurement can leave something behind that no variable shows, such as a file. So where an error stands
        before an exercise that did not pass, the notebook runs again with all measurements up to there.
        """
        cells = up_to_last_check(cells)
        program = self._program(path, cells, self._folders)
        keys = [self._key_programs[key.path] for key in self._keys if set(key.added) & set(names)]
        verdicts = judge(names, program, keys, self._timeout, self._measurements)
        doubtful = {name: own.doubtful_up_to for name, own in verdicts.items() if own.doubtful_up_to}
        more = to_run(cells, self._measurements, all_up_to=max(doubtful.values(), default=0))
        if more != program.cells:
            verdicts |= judge(list(doubtful), replace(program, cells=more), keys, self._timeout, self._measurements)
        return verdicts

    def mark(self, path: Path) -> list[Mark]:
        """Return a mark for each exercise of one hand-in."""
        try:
            cells = code_cells(path)
        except WorkbenchError as error:
            names = _expected(path, salvaged_cells(path), self._keys) or [""]
            return [Mark(str(path), name, "not run", str(error)) for name in names]
        if not (names := _expected(path, cells, self._keys)):
            return [Mark(str(path), "", "not run", "It has no exercise.")]
        try:
            verdicts = self.verdicts(path, cells, names)
        except (WorkbenchError, OSError) as error:  # one student's files must not stop the marking of the others
            verdicts = dict.fromkeys(names, Verdict("not run", str(error)))
        marks = [Mark(str(path), name, verdicts[name].status, verdicts[name].problem) for name in names]
        if not self._keys and (unknown := [name for name in exercises_in(cells) if name not in names]):
            note = f"Not counted, since no lesson has it: {', '.join(unknown)}. If you set it, name your --key."
            marks.append(Mark(str(path), "", "not run", note))
        return marks


def gradebook(marks: Sequence[Mark], by_folder: bool = False, keys: Sequence[Key] = ()) -> list[dict[str, object]]:
    """Return a line for each student: a notebook, or with `by_folder` the folder that holds it.

    A folder is marked out of the exercises of all keys.
    """
    students: dict[str, list[Mark]] = {}
    for own in marks:
        students.setdefault(str(Path(own.notebook).parent) if by_folder else own.notebook, []).append(own)
    owed = [
        Mark("", name, "not run", f"No copy of {key.path.name} was handed in.")
        for key in (keys if by_folder else [])
        for name in key.exercises
    ]
    lines = []
    for student, theirs in students.items():
        best: dict[str, Mark] = {}  # a folder may hold copies and scratch notebooks too
        for own in [*theirs, *owed]:
            name = own.exercise or Path(own.notebook).name
            best[name] = min(best.get(name, own), own, key=lambda one: STATUSES.index(one.status))
        statuses = {name: own.status for name, own in best.items() if own.exercise}
        problems = (
            f"{name}: {own.problem.partition(chr(10))[0] or own.status}"
            for name, own in best.items()
            if own.status != "passed"
        )
        totals = {"student": student, "passed": list(statuses.values()).count("passed"), "out of": len(statuses)}
        lines.append(statuses | totals | {"problems": " | ".join(problems)})
    return lines
