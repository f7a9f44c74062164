"""Read the parameters that a notebook takes, and give each notebook those of the command line that it has."""

import ast
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from workbench.course.lessons import read_notebook
from workbench.errors import WorkbenchError, whole_number
from workbench.lab.parameters import assignments, check_names
from workbench.measure.turns import MOST_REPEATS
from workbench.run.values import COLLECTIONS, typed


def parameter_cells(path: Path) -> list[Any]:
    return [cell for cell in read_notebook(path).cells if "parameters" in cell.metadata.get("tags", [])]


def defaults(path: Path) -> dict[str, Any]:
    """The values in the `parameters` cell."""
    cells = parameter_cells(path)
    try:
        return {name: ast.literal_eval(value) for cell in cells for name, value in assignments(cell.source).items()}
    except (SyntaxError, ValueError) as error:
        raise WorkbenchError(
            f"The parameters cell of {path} may hold only plain values. One that is derived there would keep its "
            "default when a run sets the others, so move it to the next cell."
        ) from error


def _texts(value: Any) -> list[str]:
    if isinstance(value, COLLECTIONS):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts(item)]
    return [value] if isinstance(value, str) else []


def named_files(parameters: dict[str, Any]) -> list[str]:
    """The values that could name a file which the notebook reads."""
    return _texts({name: value for name, value in parameters.items() if name != "output_dir"})


def check_given(names: Collection[str], known: Iterable[dict[str, Any]]) -> None:
    """`known` are the defaults of the chosen lessons. A name that none of them has is an error."""
    check_names(names, {name for own in known for name in own})
    if "output_dir" in names:
        raise WorkbenchError("Each lesson gets its own output_dir inside the run's folder. Name that folder with -o.")


def own_parameters(given: dict[str, str], known: dict[str, Any], quick: bool) -> dict[str, Any]:
    """Those of the given parameters that a lesson with the defaults `known` has."""
    given = {"quick": "true"} | given if quick else given
    own = {name: typed(name, text, known[name]) for name, text in given.items() if name in known}
    if isinstance(own.get("repeats"), int) and own["repeats"] > MOST_REPEATS:  # say so before any kernel starts
        whole_number("repeats", own["repeats"], 1, MOST_REPEATS)
    return own


def share_out(paths: Iterable[Path], given: dict[str, str], quick: bool = False) -> dict[Path, dict[str, Any]]:
    """For each lesson, those of the given parameters that it has."""
    known = {path: defaults(path) for path in paths}
    check_given(given, known.values())
    return {path: own_parameters(given, own, quick) for path, own in known.items()}
