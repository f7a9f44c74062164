"""Put a checker's inputs, and the first difference between two values, into words."""

import re
from typing import Any

import numpy as np

from workbench.course.track.given import Layer, Weights
from workbench.model.config import Config

RESULT = "the result"
MOST_SHOWN = 24  # values of an array that a message prints
LONGEST_SHOWN = 100  # characters of a list or a dict; of a longer one, a message gives the first entry that differs


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        short = value.astype(float).round(4) if value.dtype.kind == "f" else value
        return f"array({short.tolist()})" if value.size <= MOST_SHOWN else f"<an array of shape {value.shape}>"
    if isinstance(value, Weights | Layer | Config):
        return "<of a small random model>"
    if hasattr(value, "keys") and hasattr(value, "length"):
        return f"<a cache that holds {value.length} tokens, and NaN in its other cells>"
    return value.__name__ if callable(value) else re.sub(r"np\.int64\((.*?)\)", r"\1", repr(value))[:600]


def described(case: dict[str, Any]) -> str:
    lines = "".join(f"\n    {name} = {_text(value)}" for name, value in case.items())
    return f"\nThe smallest input that fails, which is also in mine.failing:{lines}"


def _plain(value: Any) -> Any:
    """Replace NumPy's integers with Python's throughout a value. An answer may use either."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(map(_plain, value))
    return int(value) if isinstance(value, np.integer) else value


def _same(got: Any, expected: Any) -> bool:
    """Compare both type and value. `==` alone would accept 3.0, or an array that holds 3, for the int 3."""
    if type(got) is not type(expected):
        return False
    if isinstance(expected, dict):
        return got.keys() == expected.keys() and all(_same(got[key], expected[key]) for key in expected)
    if isinstance(expected, list | tuple):
        return len(got) == len(expected) and all(map(_same, got, expected))
    return bool(got == expected)


def _is_list_of_ints(value: Any) -> bool:
    return type(value) is list and all(type(item) is int for item in value)


def _plain_difference(name: str, got: Any, expected: Any) -> str:
    if _same(got, expected):
        return ""
    if type(got) is type(expected) and isinstance(expected, list | dict) and len(repr(expected)) > LONGEST_SHOWN:
        ours, theirs = (own if isinstance(own, dict) else dict(enumerate(own)) for own in (expected, got))
        for key in (key for key in ours if key in theirs and not _same(theirs[key], ours[key])):
            return _plain_difference(f"the entry {key} of {name}", theirs[key], ours[key])
        return f"{name} should have {len(expected)} entries, but it has {len(got)}."
    advice = " It must be a list of ints." * (expected != [] and _is_list_of_ints(expected) > _is_list_of_ints(got))
    return f"{name} should be {expected!r:.300}, but it is {got!r:.300}.{advice}"


def difference(name: str, got: Any, expected: Any, axes: tuple[str, ...] = ()) -> str:
    """Describe the first place where two values differ. Return "" if they agree."""
    if got is None and expected is not None:
        return f"{name} is None." + (" Is a `return` missing?" if name == RESULT else "")
    if not isinstance(expected, np.ndarray):
        return _plain_difference(name, _plain(got), _plain(expected))
    if not isinstance(got, np.ndarray) or got.dtype.kind not in "biufc":
        return f"{name} should be an array of numbers, but it is a {type(got).__name__}: {got!r:.60}."
    axes = axes if len(axes) == expected.ndim else ()
    if got.shape != expected.shape:
        meaning = f", which is ({', '.join(f'{axis}s' for axis in axes)})" if axes else ""
        return f"{name} should have the shape {expected.shape}{meaning}, but it has {got.shape}."
    if got.dtype != expected.dtype and not got.dtype.kind == expected.dtype.kind == "f":
        return f"{name} should have the dtype {expected.dtype}, but it has {got.dtype}."
    for index in np.argwhere(~np.isclose(got, expected, rtol=2e-4, atol=2e-4, equal_nan=True))[:1].tolist():
        place = ", ".join(f"{axis} {at}" for axis, at in zip(axes, index, strict=False)) or index
        pair = [
            f"{value:.4g}" if type(value) is float else value for value in (a.item(*index) for a in (expected, got))
        ]
        return f"in {name}, the first difference is at {place}: it should be {pair[0]}, but it is {pair[1]}."
    return ""
