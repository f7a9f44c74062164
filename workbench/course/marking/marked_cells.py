"""Decide which cells of a hand-in are run for marking.

Marking should give the verdict of Restart and Run All, so it runs cells whole and in order. To save minutes, it skips
the cells that the course or the teacher tagged `measurement` or `picture`. It skips such a cell only if it is unedited,
and if no other cell depends on it. In any doubt the cell runs, which costs time but never changes a mark.
"""

import ast
import builtins
import dis
import functools
import hashlib
import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Literal

from IPython.core.inputtransformer2 import TransformerManager

from workbench.course.lessons import all_lessons
from workbench.errors import WorkbenchError
from workbench.files import read_text, shipped

LEFT_OUT_TAGS = {"measurement", "picture"}
# Through these, a cell can reach a variable by a name in a string. IPython turns every magic into `get_ipython()`.
INDIRECT = re.compile(r"\b(get_ipython|globals|locals|vars|dir|eval|exec|__main__)\b")
# A cell that says one of these may read what a measurement saved.
READS_RESULTS = re.compile(r"""\b(read_results|output_dir)\b|["'/]results["'/]""")
# The import of `check`, or a call at the top level that names its exercise.
PLAIN_CHECK = re.compile(r"""from \S+ import (?!.*\bas\b)|(lab\.)?check\(["']\w+["']""")

Use = Literal["reads", "reads later", "writes"]  # "reads later": whenever a function that the cell makes is called


@dataclass(frozen=True)
class Cell:
    """A code cell. `number` counts code cells from 1, as Jupyter does in Restart and Run All."""

    number: int
    source: str
    tags: frozenset[str] = frozenset()

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.source.strip().encode(errors="backslashreplace")).hexdigest()[:16]

    @property
    def code(self) -> str:
        """The source without its comment lines."""
        return re.sub(r"(?m)^[ \t]*#.*", "", self.source)

    def names_given_to(self, function: str) -> list[str]:
        """Return the exercise's name in each call of `check` or `exercise`. This works despite a syntax error."""
        return re.findall(rf"""\b{function}\(\s*(?:(?:\w+\s*=[^\n]*?,\s*)?name\s*=\s*)?["'](\w+)["']""", self.code)


def code_cells(path: Path) -> list[Cell]:
    """Read a notebook's code cells. nbformat is not used, because it refuses a notebook for a flaw in its outputs."""
    text = read_text(str(path))
    try:
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
        return [
            Cell(number, "".join(cell["source"]), frozenset(cell.get("metadata", {}).get("tags", [])))
            for number, cell in enumerate((cell for cell in cells if "".join(cell["source"]).strip()), 1)
        ]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise WorkbenchError(f"{path} cannot be read as a notebook: {type(error).__name__}: {error}") from error


def salvaged_cells(path: Path) -> list[Cell]:
    """The text of a damaged notebook as one cell, which cannot run but may tell which exercises it had."""
    try:
        text = path.read_text("utf-8", errors="replace")
    except OSError:
        return []
    return [Cell(1, text.replace('\\"', '"'))]


def exercises_in(cells: Iterable[Cell], function: str = "check") -> list[str]:
    """Return the exercises that the cells check. With `function="exercise"`, return those that they add."""
    return list(dict.fromkeys(name for cell in cells for name in cell.names_given_to(function)))


@functools.cache
def lesson_cells() -> dict[str, list[Cell]]:
    """The shipped notebooks, by the stems of their names."""
    return {path.stem: code_cells(path) for path in all_lessons()}


def _released(name: str) -> set[str]:
    """Return the fingerprints in `data/released-NAME.json`. Readers' older copies still have these cells."""
    by_lesson = json.loads((shipped("data") / f"released-{name}.json").read_bytes())
    return set().union(*by_lesson.values())


@functools.cache
def _course_fingerprints() -> frozenset[str]:
    current = (cell.fingerprint for cells in lesson_cells().values() for cell in cells)
    return frozenset(_released("setup-cells").union(current))


def is_from_course(cell: Cell) -> bool:
    """Whether a lesson has this very cell, or had it as its setup cell in an earlier release."""
    return cell.fingerprint in _course_fingerprints()


def measurements(keys: Iterable[Sequence[Cell]] = ()) -> set[str]:
    """The fingerprints of the cells that may be left out. A student's own tags count for nothing."""
    cells = [cell for notebook in [*lesson_cells().values(), *keys] for cell in notebook]
    tagged = {cell.fingerprint for cell in cells if cell.tags & LEFT_OUT_TAGS and not _sets_exercise(cell)}
    return tagged | _released("measurements")  # the released cells had no tags yet


def _sets_exercise(cell: Cell) -> bool:
    return bool(cell.names_given_to("check") or cell.names_given_to("exercise"))


def up_to_last_check(cells: Sequence[Cell]) -> Sequence[Cell]:
    """Drop the cells after the last `check`, which cannot change a verdict.

    If `check` is called indirectly, such as through an alias, any cell might call it, so all cells stay.
    """
    lines = (line for cell in cells if not is_from_course(cell) for line in cell.code.splitlines())
    if any(re.search(r"\bcheck\s*(\(|$)|\bcheck as\b|%run\b", line) and not PLAIN_CHECK.match(line) for line in lines):
        return cells
    return cells[: max((place for place, cell in enumerate(cells, 1) if _sets_exercise(cell)), default=0)]


def _uses_in(code: CodeType, is_nested: bool = False) -> Iterator[tuple[Use, str]]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _uses_in(instruction.argval, is_nested=True)
        elif instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL", "DELETE_NAME", "DELETE_GLOBAL"):
            yield "reads later" if is_nested else "reads", instruction.argval
        elif instruction.opname == "STORE_NAME" and not is_nested:
            yield "writes", instruction.argval
        elif instruction.opname == "STORE_GLOBAL":  # it may or may not happen, so it counts as both
            yield from (("reads later", instruction.argval), ("writes", instruction.argval))


def _uses(cell: Cell) -> list[tuple[Use, str]]:
    """Return each read and write of a global name in a cell, in the order of its code."""
    try:
        with warnings.catch_warnings(action="ignore"):  # such as for `x is 4`
            python = TransformerManager().transform_cell(cell.source)
            uses = list(_uses_in(compile(python, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)))
    except Exception:  # whatever Python cannot compile, the kernel will not run either
        return []
    words = re.findall(r"\w+", cell.code) if INDIRECT.search(python) and not is_from_course(cell) else []
    return [*(("reads later", word) for word in words), *uses]


def _never_changed(cells: Iterable[Cell]) -> set[str]:
    """Return the names that a measurement is assumed not to modify: imports, functions, classes and parameters."""
    names: set[str] = set()
    for cell in cells:
        imports = [Cell(0, line) for line in re.findall(r"(?m)^(?:import|from) .*", cell.code)]
        for part in [cell] if "parameters" in cell.tags else imports:
            names.update(name for use, name in _uses(part) if use == "writes")
        names.update(re.findall(r"(?m)^(?:def|class) (\w+)", cell.code))
    return names


def _reached(names: set[str], through: dict[str, set[str]]) -> set[str]:
    """Return the names, with the global names that the functions among them use, directly or indirectly."""
    more = names.union(*(through.get(name, ()) for name in names))
    return names if more == names else _reached(more, through)


def to_run(cells: Sequence[Cell], may_leave_out: Collection[str], all_up_to: int = 0) -> list[Cell]:
    """Return the cells to run: all but the measurements that no other cell depends on.

    `may_leave_out` holds the fingerprints of the measurements. No cell up to the number `all_up_to` is left out.

    A cell depends on an earlier measurement if it reads the saved results, or a variable that the measurement sets or
    could have modified. Then all measurements up to that cell run. The course's own cells are known not to rely on such
    modifications, so for them only the variables that a measurement sets count.
    """
    never_changed = _never_changed(cells)
    left_out: list[Cell] = []
    missing: set[str] = set()  # the names that the cells in `left_out` would have set
    unchanged: set[str] = set()  # the variables that they would have used, and perhaps changed
    read_later: set[str] = set()
    through: dict[str, set[str]] = {}  # for each name, the globals of the functions in the cell that set it
    for cell in cells:
        uses = _uses(cell)
        in_functions = {name for use, name in uses if use == "reads later"}
        through |= {name: in_functions for use, name in uses if use == "writes"}
        if cell.fingerprint in may_leave_out and cell.number > all_up_to:
            left_out.append(cell)
            missing |= {name for use, name in uses if use == "writes"}
            unchanged |= _reached({name for _, name in uses}, through) - never_changed - vars(builtins).keys()
            continue
        is_noticed = bool(read_later & (missing | unchanged))
        is_noticed |= not is_from_course(cell) and bool(READS_RESULTS.search(cell.code))
        for use, name in uses:
            if use == "writes":
                missing.discard(name)
                unchanged.discard(name)
            elif is_from_course(cell):
                is_noticed |= name in missing
            else:
                is_noticed |= name in missing or name in unchanged
                read_later |= {name} if use == "reads later" else set()
        if is_noticed:
            left_out = []
            missing = set()
            unchanged = set()
    return [cell for cell in cells if cell not in left_out]
