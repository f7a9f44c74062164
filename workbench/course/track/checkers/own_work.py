"""Watch an answer run, to see that it does the work itself, and that it ends."""

import contextlib
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from workbench.course.exercises.judge import Wrong
from workbench.course.track.parts import STAGE_OF
from workbench.files import PACKAGE

MOST_LINES = 500_000  # of the answer's own
PARTS = list(STAGE_OF)
SOLUTIONS = PACKAGE / "course" / "track" / "solutions"
# The maths, the engine and its cells. An answer may use the rest, such as a model's config.
ENGINE = [PACKAGE / name for name in ("backends", "cache", "engine", "serving")]
LIBRARIES = [PACKAGE, *(Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib"))]


@functools.cache
def home_of(file: str) -> str:
    """Say whose code a file is: "solutions", "engine", "library" or "reader"."""
    parents = Path(file).resolve().parents
    homes = {"solutions": [SOLUTIONS], "engine": ENGINE, "library": LIBRARIES}
    return next((home for home, folders in homes.items() if any(folder in parents for folder in folders)), "reader")


def _objection(part: str, code: Any) -> str:
    home = home_of(code.co_filename)
    name = code.co_qualname.partition(".")[0]
    if home == "engine":
        return f"Your {part} calls the workbench's own `{code.co_qualname}`. Write it yourself: this is your engine."
    if home == "solutions" and name in PARTS[PARTS.index(part) :]:
        return f"Your {part} calls the reference's `{name}`. It may use only the parts that come before it."
    return ""


def refuse_if_borrowed(part: str, function: Any) -> None:
    """Raise `Wrong` if a function is the engine's or the reference's.

    This is for compiled code, which cannot be traced.
    """
    if inspect.isfunction(function) and (objection := _objection(part, function.__code__)):
        raise Wrong(objection)


@contextlib.contextmanager
def own_work(part: str) -> Iterator[None]:
    objections = []
    lines = 0

    def watch(frame: FrameType, event: str, _argument: Any) -> Any:
        nonlocal lines
        lines += event == "line"
        if lines > MOST_LINES:
            objections.append(f"Your {part} does not seem to end. Does something change in each round of its loop?")
        elif event == "call" and (objection := _objection(part, frame.f_code)):
            objections.append(objection)
        if objections:
            raise Wrong(objections[0])
        return watch if home_of(frame.f_code.co_filename) == "reader" else None

    before = sys.gettrace()
    sys.settrace(watch)
    try:
        yield
    finally:
        sys.settrace(before)
        if objections:  # also if the answer caught it
            raise Wrong(objections[0])
