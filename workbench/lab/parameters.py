"""Lesson parameters, however they arrive: typed in the notebook, through papermill, or from `workbench run -p`."""

import ast
import difflib
from collections.abc import Collection, Iterable
from typing import Any

from IPython import get_ipython

from workbench.errors import WorkbenchError, one_of, whole_number

INJECTED = "# Parameters\n"  # how the cell that papermill adds begins


def assignments(source: str) -> dict[str, ast.expr]:
    """The names that a cell assigns at its top level, with the expression for each."""
    found: dict[str, ast.expr] = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            found |= {target.id: node.value for target in targets if isinstance(target, ast.Name)}
    return found


def check_names(given: Iterable[str], valid: Collection[str]) -> None:
    """Papermill only warns about a misspelt parameter, and then runs with the default."""
    for name in given:
        if name not in valid:
            guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, valid, 1))
            raise WorkbenchError(f"There is no parameter {name!r}.{guess} The valid names: {', '.join(sorted(valid))}.")


def injected_names() -> set[str]:
    """The parameters that papermill set in this kernel, checked against the `parameters` cell just before them."""
    cells = shell.user_ns["In"] if (shell := get_ipython()) else []
    for index, source in reversed(list(enumerate(cells))):
        if source.startswith(INJECTED):
            check_names(assignments(source), assignments(cells[index - 1]))
            return set(assignments(source))
    return set()


def split_list(text: str) -> list[str]:
    """The items of "1,8,32" or "[1, 8, 32]"."""
    items = text.strip().removeprefix("[").removesuffix("]").split(",")
    return [item.strip().strip("'\"") for item in items if item.strip()]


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


def name_list(name: str, value: Any, choices: Collection[str]) -> list[str]:
    """Names among `choices`, from a list or from text such as "a,b"."""
    items = split_list(value) if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    return [one_of(f"Each of {name}", item, choices) for item in dict.fromkeys(items) or [None]]


def size_list(name: str, value: Any, low: int = 1) -> list[int]:
    """Distinct whole numbers in rising order, from a list, one number, or text such as "1,8,32"."""
    items = (
        map(from_text, split_list(value))
        if isinstance(value, str)
        else value
        if isinstance(value, Iterable)
        else [value]
    )
    if not (sizes := sorted({whole_number(f"Each of {name}", item, low) for item in items})):
        raise WorkbenchError(f"{name} is empty. Give a list such as 1,8,32.")
    return sizes
