"""The one error that a user can cause, and the checks on arguments that raise it."""

import contextlib
import importlib.util
import math
import numbers
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")


class WorkbenchError(Exception):
    """Bad input or a missing resource. The message names the cause and the fix."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of the traceback. The cell still fails, and %debug still works."""
        return [f"{type(self).__name__}: {self}"]


class MissingPackage(WorkbenchError, ModuleNotFoundError):
    """A package that only some parts need."""


class FallbackWarning(UserWarning):
    """Something slower runs than was meant to. The results are still right."""


def require(package: str, part: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise MissingPackage(
            f"{part} needs {package}, which is not installed: pip install {package}. Where it has no build for your "
            "system, the rest of the workbench works without it; see docs/install.md."
        )


def _bounds(low: float, high: float) -> str:
    if low == -math.inf:
        return "that is finite"
    return f"of at least {low}" if high == math.inf else f"from {low} to {high}"


def whole_number(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """Return `value` as an int in [low, high]."""
    if type(value) is int and low <= value <= high:  # the full test would be a third of a lookup's time
        return value
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not low <= value <= high:
        raise WorkbenchError(f"{name} must be a whole number {_bounds(low, high)}, not {value!r}.")
    return int(value)


def real_number(name: str, value: Any, low: float, high: float = math.inf) -> float:
    """Return `value` as a finite float in [low, high]."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):  # an int can be too large for a float
            if math.isfinite(number := float(value)) and low <= number <= high:
                return number
    raise WorkbenchError(f"{name} must be a number {_bounds(low, high)}, not {value!r:.60}.")


def truth_value(name: str, value: Any) -> bool:
    """Return `value` if it is True or False. Python itself would take the text "False" for true."""
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise WorkbenchError(f"{name} must be True or False, not {value!r:.60}.")
    return bool(value)


def path_of(name: str, value: Any) -> Path:
    """Return text or a path-like object as a `Path`, with a leading ~ expanded."""
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise WorkbenchError(f"{name} must be a path, not {value!r:.60}.")
    return Path(os.path.expanduser(value))


def instance_of(name: str, value: Any, kind: type[T], how: str) -> T:
    """Return `value` if it is a `kind`. `how` says where to get one, such as "a model from wb.load()"."""
    if not isinstance(value, kind):
        raise WorkbenchError(f"{name} must be {how}, not {value!r:.60}.")
    return value


def whole_numbers(name: str, values: Any, low: int, high: int) -> NDArray[np.int64]:
    """Return a flat int64 copy of `values`, each in [low, high]. Compiled code checks no bounds, so this must."""
    try:
        array = np.asarray(list(values) if isinstance(values, range) else values)
    except (ValueError, TypeError):
        array = np.empty((0, 0))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise WorkbenchError(f"{name} must be a flat list of whole numbers, not {values!r:.60}.")
    if array.size and (array.min() < low or array.max() > high):
        culprit = array[(array < low) | (array > high)][0]
        raise WorkbenchError(f"{name} must be {_bounds(low, high)}, but one is {culprit}.")
    return array.astype(np.int64)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value` if it is among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise WorkbenchError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return value


def plain_spelling(name: str) -> str:
    """Return `name` in lower case and without spaces, dashes or underscores, for matching what a user typed."""
    return re.sub(r"[\s_-]", "", name.lower())


def first_line(error: BaseException) -> str:
    """Of a library's error, whose whole text may run to pages."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
