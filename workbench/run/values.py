"""A parameter's value on its way from the command line into a notebook: from text to Python, and back to source."""

import ast
import json
import math
from contextlib import suppress
from typing import Any

from workbench.errors import WorkbenchError
from workbench.lab.parameters import BRACKETS, from_text, split_items

COLLECTIONS = list | tuple | set | dict


class _Unreadable(ValueError):
    """Text that starts with a bracket, and is no value."""


def _is_bare_list(text: str) -> bool:
    return split_items(text) != [text]


def _value(text: str) -> Any:
    """A Python or JSON literal. Text needs no quotes, also as an item of a list or a tuple."""
    if not isinstance(simple := from_text(text), str):
        return simple
    for parse in (ast.literal_eval, json.loads):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            if (value := parse(text)) is not Ellipsis:
                return value
    if text[:1] + text[-1:] in ("[]", "()"):
        items = list(map(_value, split_items(text[1:-1])))
        return items if text[0] == "[" else tuple(items)
    if text[:1] in BRACKETS:
        raise _Unreadable
    return text


def _collection(text: str, default: Any) -> Any:
    """With brackets, a value arrives as it is written. Items without them become the default's kind of collection."""
    if _is_bare_list(text):
        return type(default)(map(_value, split_items(text)))
    value = _value(text)
    return value if isinstance(value, COLLECTIONS | None) else type(default)([value])


def _without_a_kind(text: str) -> Any:
    """For a default that is a number or None. Here, commas make a list only of numbers, since prose has them too."""
    if not _is_bare_list(text.strip()):
        value = _value(text.strip())
        return text if value == text.strip() else value
    numbers = list(map(from_text, split_items(text)))
    return numbers if numbers and all(isinstance(number, int | float) for number in numbers) else text


def typed(name: str, text: str, default: Any) -> Any:
    """Text from the command line, as the kind of value that the parameter's default is."""
    if isinstance(default, str):
        return text
    with suppress(_Unreadable, TypeError, RecursionError):  # a set cannot hold a list
        if isinstance(default, list | tuple | set):
            return _collection(text.strip(), default)
        value = _without_a_kind(text)
        if isinstance(default, bool) and value not in (True, False, None):  # Python would take "no" for true
            raise WorkbenchError(f"{name} must be True or False, not {text!r:.60}.")
        if not isinstance(default, dict) or isinstance(value, dict | None):
            return value
    raise WorkbenchError(
        f"Cannot read {text!r:.60} as a value of {name}, whose default is {default!r:.60}. Write it as in Python, with "
        "text in quotes, and put the whole value in quotes for the shell."
    )


def python_source(value: Any) -> str:
    """Like `repr`, but Python can also read its infinities back, and a set's items are in a fixed order."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{python_source(key)}: {python_source(item)}" for key, item in value.items()) + "}"
    if isinstance(value, set) and value:
        return "{" + ", ".join(sorted(map(python_source, value))) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(map(python_source, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)
