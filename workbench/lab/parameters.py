"""Lesson parameters, however they arrive: typed in the notebook, through papermill, or from `workbench run -p`."""

import ast
import difflib
import math
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from IPython import get_ipython

from workbench.errors import WorkbenchError, one_of, whole_number
from workbench.lab import guard
from workbench.lab.cell_code import python_or_nothing, reads_at_top_level

INJECTED = "# Parameters\n"  # how the cell that papermill adds begins
BRACKETS = {"[": "]", "(": ")", "{": "}"}
TOKENS = re.compile(r"""(?<!\w)'[^']*'|(?<!\w)"[^"]*"|.""", re.DOTALL)  # quoted text, or one character


def assignments(source: str) -> dict[str, ast.expr]:
    """The names that a cell assigns at its top level, with the expression for each."""
    found: dict[str, ast.expr] = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            found |= {target.id: node.value for target in targets if isinstance(target, ast.Name)}
    return found


def folder_code(python: str) -> str | None:
    """The code with which a cell sets `output_dir`. `output_dir = Path(output_dir)` only converts it."""
    for statement in map(ast.unparse, ast.parse(python).body):
        if "output_dir" in assignments(statement) and "output_dir" not in reads_at_top_level(statement):
            return statement
    return None


def as_json(value: Any) -> Any:
    """A copy of a plain value, as a results file holds it. Raises TypeError for any other object."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(as_json, value), key=repr)
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, range | bytes | complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"{type(value).__name__} is not a plain value")
    return value


def check_names(given: Iterable[str], valid: Collection[str]) -> None:
    """Papermill only warns about a misspelt parameter, and then runs with the default."""
    for name in given:
        if name not in valid:
            guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, valid, 1))
            raise WorkbenchError(f"There is no parameter {name!r}.{guess} The valid names: {', '.join(sorted(valid))}.")


def injected_names() -> set[str]:
    """The parameters that papermill set in this kernel, checked against the `parameters` cells before them."""
    cells = shell.user_ns["In"] if (shell := get_ipython()) else []
    for index, source in reversed(list(enumerate(cells))):
        if is_injected(source, cells[index - 1]):
            known = {name for earlier in cells[:index] for name in assignments(python_or_nothing(earlier))}
            check_names(given := assignments(python_or_nothing(source)), known)
            return set(given)
    return set()


def is_injected(source: str, previous: str) -> bool:
    """A reader's own parameters cell may begin with the same comment as papermill's, and may be run twice in a row."""
    if not source.startswith(INJECTED):
        return False
    defaults = assignments(python_or_nothing(previous)).keys()
    overrides = not defaults.isdisjoint(["output_dir", *assignments(python_or_nothing(source))])
    return overrides and (guard.headless() or not previous.startswith(INJECTED))


def split_items(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes. If a bracket stays open, split at every comma."""
    items = [""]
    awaited: list[str] = []  # the closing brackets
    for token in TOKENS.findall(text):
        if token == "," and not awaited:
            items.append("")
            continue
        items[-1] += token
        if token in BRACKETS:
            awaited.append(BRACKETS[token])
        elif [token] == awaited[-1:]:
            awaited.pop()
    return [item.strip() for item in (text.split(",") if awaited else items) if item.strip()]


def split_list(text: str) -> list[str]:
    """The items of "1,8,32", "[1, 8, 32]" or "(1,2),(3,4)", without the quotes around any of them."""
    items = split_items(text)
    if len(items) == 1 and items[0][0] + items[0][-1] == "[]":
        items = split_items(items[0][1:-1])
    return [item[1:-1] if item[0] + item[1:][-1:] in ("''", '""') else item for item in items]


def from_text(text: str) -> Any:
    """The number, truth value or None that `text` spells, or else the text."""
    if (word := text.strip().lower()) in ("true", "false", "none"):
        return {"true": True, "false": False, "none": None}[word]
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    return text


def _items(value: Any) -> list[Any]:
    """Those of a list, of text such as "a,b", or a single one."""
    if isinstance(value, str):
        return split_list(value)
    return list(value) if np.iterable(value) and not isinstance(value, bytes) else [value]


def name_list(name: str, value: Any, choices: Collection[str]) -> list[str]:
    """Distinct names among `choices`, from a list or from text such as "a,b"."""
    return list(dict.fromkeys(one_of(f"Each of {name}", item, choices) for item in _items(value) or [None]))


def size_list(name: str, value: Any, low: int = 1) -> list[int]:
    """Distinct whole numbers in rising order, from a list, one number, or text such as "1,8,32"."""
    items = map(from_text, _items(value)) if isinstance(value, str) else _items(value)
    if not (sizes := sorted({whole_number(f"Each of {name}", item, low) for item in items})):
        raise WorkbenchError(f"{name} is empty. Give a list such as 1,8,32.")
    return sizes
