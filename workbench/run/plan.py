"""What a sweep is to run: from flags or a TOML file to a list of points."""

import hashlib
import itertools
import json
import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.files import read_text
from workbench.run.notebooks import find_lessons, share_out
from workbench.teach.parameters import split_list


@dataclass
class Plan:
    """Values are text, as on the command line; each lesson types them by its own defaults."""

    lessons: list[str] = field(default_factory=list)
    grid: dict[str, list[str]] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)
    quick: bool = False


@dataclass(frozen=True)
class Point:
    """One run of one lesson. It carries the notebook itself, so a worker needs none of our files."""

    lesson: str
    notebook: str
    parameters: dict[str, Any]
    coordinates: dict[str, str]  # its place in the grid

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.coordinates.items()) or "defaults"

    @property
    def name(self) -> str:
        """Changes with the notebook, the parameters and the model's file, so that nothing stale is resumed."""
        model = str(self.parameters.get("model"))
        file = (os.path.getsize(model), os.path.getmtime(model)) if os.path.isfile(model) else None
        content = json.dumps([self.notebook, self.parameters, file], sort_keys=True)
        return f"{self.lesson}-{hashlib.sha256(content.encode()).hexdigest()[:10]}"


def grid_flags(flags: list[str]) -> dict[str, list[str]]:
    """From ["batch_size=8,32", ...]."""
    grid: dict[str, list[str]] = {}
    for flag in flags:
        name, equals, values = flag.partition("=")
        if not equals:
            raise WorkbenchError(f"--grid takes NAME=VALUE,VALUE,…, not {flag!r}.")
        grid.setdefault(name.strip(), []).extend(split_list(values))
    return grid


def _text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def read_plan(path: str) -> Plan:
    try:
        content = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        hint = (
            " Write a Windows path in single quotes." if "escape" in str(error).lower() or "hex" in str(error) else ""
        )
        raise WorkbenchError(f"{path} is not valid TOML: {error}.{hint}") from error
    kinds: dict[str, Any] = {"lessons": list | str, "grid": dict, "parameters": dict, "quick": bool}
    for key, value in content.items():
        if key not in kinds or not isinstance(value, kinds[key]):
            raise WorkbenchError(
                f"{path}: cannot use {key} = {value!r:.40}. A sweep file has a list `lessons`, `quick` as true or "
                "false, and the tables [grid] and [parameters]."
            )

    def items(value: Any) -> list[str]:
        return list(map(_text, value)) if isinstance(value, list) else split_list(_text(value))

    return Plan(
        items(content.get("lessons", [])),
        {name: items(values) for name, values in content.get("grid", {}).items()},
        {name: _text(value) for name, value in content.get("parameters", {}).items()},
        content.get("quick", False),
    )


def points(plan: Plan) -> list[Point]:
    """Each lesson runs once for each combination of those grid names that it has."""
    if not plan.lessons:
        raise WorkbenchError("Name at least one lesson to sweep, or a .toml file that does.")
    for name, values in plan.grid.items():
        if not values or name in plan.parameters:
            raise WorkbenchError(f"The grid's {name} needs at least one value, and must not be a fixed parameter too.")
    paths, found = find_lessons(plan.lessons), {}
    for chosen in itertools.product(*plan.grid.values()):
        place = dict(zip(plan.grid, chosen, strict=True))
        for path, parameters in share_out(paths, plan.parameters | place, plan.quick).items():
            own = {name: value for name, value in place.items() if name in parameters}
            point = Point(path.stem, Path(path).read_text("utf-8"), parameters, own)
            found[point.name] = point
    return list(found.values())
