"""What a sweep is to run: from flags or a TOML file to a list of points."""

import functools
import hashlib
import itertools
import json
import math
import os
import tomllib
from dataclasses import dataclass, field
from typing import Any

from workbench.course.lessons import find_lessons
from workbench.errors import WorkbenchError
from workbench.files import Stamp, read_text
from workbench.lab.parameters import split_list
from workbench.run.notebook_parameters import check_given, defaults, named_files, own_parameters
from workbench.run.values import python_source
from workbench.sources.loader import stamp

MOST_POINTS = 10_000
# The parameters that name what a lesson reads. The model comes first.
INPUTS = ("model", "prompt_file", "gpu_file", "other_file", "other_model", "target_model")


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
    # For each of INPUTS, given or the notebook's own: what it names, and those files when the sweep was planned.
    inputs: dict[str, tuple[str, Stamp]]

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.coordinates.items()) or "defaults"

    @functools.cached_property
    def name(self) -> str:
        """Changes with the notebook, its parameters and the files that they name, so that nothing stale is resumed."""
        # A sweep resumes by these names, so for the same settings they must stay the same from release to release.
        model_stamp, *other_stamps = (planned for _, planned in self.inputs.values())
        model = str(self.parameters.get("model"))
        files: object = [(os.path.basename(path), size, changed) for path, size, changed in model_stamp] or None
        if others := [state for planned in other_stamps for _, *state in planned]:
            files = [files or [], others]
        elif len(model_stamp) < 2 and os.path.isfile(model):
            files = (os.path.getsize(model), os.path.getmtime(model))
        parameters = {name: _comparable(value) for name, value in self.parameters.items()}
        content = json.dumps([self.notebook, parameters, files], sort_keys=True)
        return f"{self.lesson}-{hashlib.sha256(content.encode()).hexdigest()[:10]}"

    @property
    def named_files(self) -> list[str]:
        """Whatever could be a file that this point reads."""
        return [*named_files(self.parameters), *(name for name, _ in self.inputs.values())]

    @property
    def changed_input(self) -> str | None:
        """A file that the parameters name, if it has changed since the sweep was planned."""
        return next((name for name, planned in self.inputs.values() if name and stamp(name) != planned), None)


def _comparable(value: Any) -> Any:
    """What JSON holds exactly stays as it is. Any other value is named by its source."""
    items = value if isinstance(value, list | tuple) else [value]
    return value if all(isinstance(item, str | int | float | None) for item in items) else {"": python_source(value)}


def grid_flags(flags: list[str]) -> dict[str, list[str]]:
    """From ["batch_size=8,32", ...]."""
    grid: dict[str, list[str]] = {}
    for flag in flags:
        name, equals, values = flag.partition("=")
        if not equals:
            raise WorkbenchError(f"--grid takes NAME=VALUE,VALUE,…, not {flag!r}.")
        grid.setdefault(name.strip(), []).extend(split_list(values))
    return grid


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
        return list(map(str, value)) if isinstance(value, list) else split_list(str(value))

    return Plan(
        items(content.get("lessons", [])),
        {name: items(values) for name, values in content.get("grid", {}).items()},
        {name: str(value) for name, value in content.get("parameters", {}).items()},
        content.get("quick", False),
    )


def points(plan: Plan) -> list[Point]:
    """Each lesson runs once for each combination of those grid names that it has."""
    if not plan.lessons:
        raise WorkbenchError("Name at least one lesson to sweep, or a .toml file that does.")
    for name, values in plan.grid.items():
        if not values or name in plan.parameters:
            raise WorkbenchError(f"The grid's {name} needs at least one value, and must not be a fixed parameter too.")
    known = {path: defaults(path) for path in find_lessons(plan.lessons)}
    check_given([*plan.parameters, *plan.grid], known.values())
    grids = {path: {name: values for name, values in plan.grid.items() if name in own} for path, own in known.items()}
    if (total := sum(math.prod(map(len, grid.values())) for grid in grids.values())) > MOST_POINTS:
        raise WorkbenchError(f"The grid has {total:,} points, and the limit is {MOST_POINTS:,}. Shorten its lists.")
    stamp_once = functools.cache(stamp)
    found = {}
    for path, grid in grids.items():
        notebook = read_text(str(path))
        for chosen in itertools.product(*grid.values()):
            place = dict(zip(grid, chosen, strict=True))
            parameters = own_parameters(plan.parameters | place, known[path], plan.quick)
            if "fit" in known[path] and not plan.quick:  # the points' sizes must not follow the machine's mood
                parameters.setdefault("fit", False)
            names = {name: str((known[path] | parameters).get(name) or "") for name in INPUTS}
            inputs = {name: (text, stamp_once(text) if text else ()) for name, text in names.items()}
            point = Point(path.stem, notebook, parameters, place, inputs)
            found[point.name] = point
    return list(found.values())
