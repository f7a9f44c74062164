"""The text of a saved part: a Python file that makes the part again without the notebook.

Imports, functions and classes are copied from the cells. Numbers, text, arrays and containers of those are written as
the values that they have now, so it does not matter how the notebook computed them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench.course.track.statements import DEFINITIONS, IMPORTS, Statement, statements
from workbench.errors import WorkbenchError

MOST_NUMBERS = 100_000  # of an array that is written out; a larger one is computed again by the cells' code


def literal(value: Any) -> str:
    """Python code for plain data. Raises TypeError for anything else."""
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or kind in (bool, int, float, str, bytes, range):
        return repr(value)
    if kind is dict:
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if kind in (list, tuple, set, frozenset):
        items = ", ".join(map(literal, value))
        return f"[{items}]" if kind is list else f"{kind.__name__}([{items}])"
    is_numpy = kind is np.ndarray or isinstance(value, np.generic)
    if is_numpy and value.dtype.kind in "biuf" and value.size <= MOST_NUMBERS:
        array = f"numpy.array({literal(value.ravel().tolist())}, '{value.dtype}')"
        return f"{array}.reshape({value.shape})" if kind is np.ndarray else f"{array}[0]"
    raise TypeError(kind)


def _as_data(name: str, before: int, program: Sequence[Statement], namespace: Mapping[str, Any]) -> str | None:
    """Return the value of a name as a literal, for the statement at index `before` that reads it.

    Returns None if the value is not plain data, was imported, or has been assigned again since that statement.
    """
    writers = [place for place, statement in enumerate(program) if name in statement.writes]
    if name not in namespace or (writers and (writers[-1] >= before or isinstance(program[writers[-1]].node, IMPORTS))):
        return None
    try:
        return literal(namespace[name])
    except (TypeError, RecursionError):
        return None


def _needed(program: Sequence[Statement], namespace: Mapping[str, Any]) -> tuple[list[Statement], dict[str, str]]:
    """Return the statements that the last one depends on, in order, and a literal for each name that holds data."""
    chosen = {place for place, own in enumerate(program) if "*" in own.writes or own.text.startswith("from __future__")}
    data = {}
    seen = set()
    # (a statement's place, the place of the statement that may call the functions which it makes)
    todo = [(len(program) - 1, len(program) - 1)]
    while todo:
        place, caller = item = todo.pop()
        if item in seen:
            continue
        seen.add(item)
        chosen.add(place)
        statement = program[place]
        uses = [(name, place) for name in statement.reads] + [(name, caller) for name in statement.reads_later]
        for name, before in uses:
            if (value := _as_data(name, before, program, namespace)) is not None:
                data[name] = value
                continue
            for earlier in reversed(range(before)):
                other = program[earlier]
                if name in other.writes or name in other.changes:
                    todo += [(earlier, before), (earlier, caller)]
                if name in other.writes and other.always_writes:
                    break
    return [program[place] for place in sorted(chosen)], data


def part_code(part: str, answer: Any, namespace: Mapping[str, Any]) -> str:
    """Return the text of a Python file that defines `answer` under the name `part`.

    `namespace` holds the notebook's variables. Its `In` lists the cells that have run, and the last of those is the one
    that is checking `answer`.
    """
    names = [name for name, value in namespace.items() if value is answer and not name.startswith("_")]
    if not names:
        raise WorkbenchError("Give it a name in a cell, and pass that name to check.")
    name = part if part in names else names[-1]
    *program, binding = statements([*namespace["In"], f"{part} = {name}"])
    running = (own for own in program if own.cell == binding.cell - 1)
    if check := next((own for own in running if f"build_{part}" in own.text), None):
        program = program[: program.index(check)]  # the rest of this cell has not run yet
    chosen, data = _needed([*program, binding], namespace)
    chosen = chosen[: -1 if name == part else None]

    imports = [statement.text for statement in chosen if isinstance(statement.node, IMPORTS)]
    imports += ["import numpy"] * any("numpy.array(" in value for value in data.values())
    imports.sort(key=lambda text: "__future__" not in text)
    values = [f"\n{name} = {value}\n" for name, value in sorted(data.items())]
    others = [
        f"\n\n{statement.text}\n" if isinstance(statement.node, DEFINITIONS) else f"\n{statement.text}\n"
        for statement in chosen
        if not isinstance(statement.node, IMPORTS)
    ]
    return "".join([*(f"{line}\n" for line in dict.fromkeys(imports)), *values, *others])
