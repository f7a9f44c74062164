"""A part that has passed becomes a Python file, with the imports and helpers that it uses. Later stages load it."""

import ast
import hashlib
import linecache
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from IPython import get_ipython

from workbench.course.track.part_code import part_code
from workbench.errors import WorkbenchError, first_line
from workbench.files import read_text, write_text
from workbench.outputs import locked_file, set_aside

Judge = Callable[[Any], tuple[str, str]]  # gives the status and the message of a part's check

WAIT_SECONDS = 10  # for another notebook that saves the same part
HEADING = "# Written by check(), and again each time that this part passes. Checksum: "


def _with_heading(code: str) -> str:
    return f"{HEADING}{hashlib.sha256(code.encode()).hexdigest()[:8]}\n{code}"


def _objection_when_alone(part: str, text: str, judge: Judge) -> str:
    """Check the file's text without the notebook. Return why it fails, or "" if it passes.

    The text is copied from all cells that have run, including those that failed halfway. So it may differ from the code
    that `check` has just judged.
    """
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        write_text(path := Path(scratch, f"{part}.py"), text)
        try:
            status, message = judge(_run(path, part))
        except Exception as error:  # it is the reader's code
            return f"{type(error).__name__}: {first_line(error)}."
    return "" if status == "passed" else message.partition("\n")[0]


def save(folder: Path, part: str, answer: Any, judge: Judge) -> Path:
    """Write a part to `folder`. An old file that was edited by hand, or not written by `check`, moves to `earlier/`."""
    path = folder / f"{part}.py"
    text = _with_heading(part_code(part, answer, shell.user_ns if (shell := get_ipython()) else {}))
    if _text_of(path) != text and (objection := _objection_when_alone(part, text, judge)):
        raise WorkbenchError(
            f"Without the rest of the notebook, its code fails: {objection}\nPut the part and the functions and "
            "objects that it uses into one cell, each made by one def or one assignment, and run that cell."
        )
    with locked_file(path, WAIT_SECONDS):
        if (old := _text_of(path)) != _with_heading(old.partition("\n")[2]):
            set_aside(folder, [path.name])
        write_text(path, text)
    return path


def _text_of(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""


def _run(path: Path, part: str) -> Any:
    namespace: dict[str, Any] = {"__name__": "__main__"}
    linecache.checkcache(str(path))
    exec(compile(ast.parse(read_text(str(path)), path), path, "exec"), namespace)
    return namespace[part]


def load(folder: Path, part: str) -> Any:
    """The saved part, or None if there is none."""
    path = folder / f"{part}.py"
    if not path.is_file():
        return None
    try:
        return _run(path, part)
    except Exception as error:  # it is the reader's code
        raise WorkbenchError(
            f"{path} does not give `{part}` ({type(error).__name__}: {error}), so the reference stands in. "
            "Run its exercise again to save it anew."
        ) from error
