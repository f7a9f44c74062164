"""A measurement, and the JSON file that holds those of one run. `docs/results.md` is the format's contract."""

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, datetime
from pathlib import Path
from types import GenericAlias
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, one_of, real_number
from workbench.files import write_text

FORMAT = 2
READABLE_FORMATS = (1, 2)  # format 1 lacks `conditions`, whose default serves
ORIGINS = ("measured", "recorded", "published", "estimated")
STANDARD_CONDITIONS = (
    "model",
    "weight_type",
    "backend",
    "device",
    "threads",
    "batch_size",
    "prompt_tokens",
    "generated_tokens",
    "depth",
)
JSON_END = "\n ]\n}\n"  # what follows the last row
SUMMARIES = ("median", "low", "high", "ci_low", "ci_high")
PER_SECOND = {"s": 1, "ms": 1e3, "µs": 1e6, "us": 1e6, "ns": 1e9}


def _check_types(record: Any) -> None:
    """A handed-in file may hold anything."""
    for column in fields(record):
        kind = column.type.__origin__ if isinstance(column.type, GenericAlias) else column.type
        if kind is not Any and not isinstance(value := getattr(record, column.name), kind):  # type: ignore[arg-type]
            raise WorkbenchError(f"The field {column.name} cannot be {value!r:.40}.")


def _plain(name: str, value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, str | int | float | None):
        raise WorkbenchError(
            f"The condition {name} must be a number or text, not {value!r:.40}. Give it a name, or use str()."
        )
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no infinity


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One quantity under one set of conditions, with all its samples. None means "does not apply"."""

    lesson: str = ""
    experiment: str = ""
    arm: str
    model: Any = None
    weight_type: Any = None
    backend: Any = None
    device: Any = None
    threads: Any = None
    batch_size: Any = None
    prompt_tokens: Any = None
    generated_tokens: Any = None
    depth: Any = None
    metric: str
    unit: str
    samples: list[float]  # in the order of the rounds, so that two arms' samples pair up
    origin: str = "measured"
    source: str | None = None  # the machine of a recorded row, the citation of a published one
    disturbed: bool = False
    conditions: dict[str, Any] = field(default_factory=dict)  # beyond the standard ones, by the reader's own names

    def __post_init__(self) -> None:
        if np.iterable(self.samples) and not isinstance(self.samples, str | bytes | dict):
            object.__setattr__(self, "samples", list(self.samples))
        _check_types(self)
        one_of("origin", self.origin, ORIGINS)
        samples = [real_number(f"A sample of {self.arm or self.metric}", value, -np.inf) for value in self.samples]
        if not samples:
            raise WorkbenchError(f"The row for {self.arm or self.metric} has no samples.")
        own = {name: _plain(name, value) for name, value in self.conditions.items()}
        check_condition_names(own.keys() - set(STANDARD_CONDITIONS))
        for name in STANDARD_CONDITIONS:  # one that is given among the reader's own goes to its field
            object.__setattr__(self, name, own.pop(name) if name in own else _plain(name, getattr(self, name)))
        object.__setattr__(self, "conditions", {name: value for name, value in own.items() if value is not None})
        object.__setattr__(self, "samples", samples)

    def get(self, name: str) -> Any:
        """A field, or a condition by the reader's own name."""
        return getattr(self, name) if name in FIELDS else self.conditions.get(name)

    @property
    def all_conditions(self) -> dict[str, Any]:
        standard = {name: value for name in STANDARD_CONDITIONS if (value := getattr(self, name)) is not None}
        return standard | self.conditions

    @property
    def label(self) -> str:
        return self.arm if self.origin == "measured" else f"{self.arm} ({self.origin})"

    @property
    def is_time(self) -> bool:
        return self.unit in PER_SECOND

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def low(self) -> float:
        return min(self.samples)

    @property
    def high(self) -> float:
        return max(self.samples)


FIELDS = tuple(column.name for column in fields(Measurement) if column.name != "conditions")


def check_condition_names(names: Iterable[str]) -> None:
    for name in names:
        if not isinstance(name, str):
            raise WorkbenchError(f"A condition's name must be text, not {name!r:.40}.")
        if name in (*FIELDS, *SUMMARIES) and name not in STANDARD_CONDITIONS:
            raise WorkbenchError(f"A condition cannot be called {name}: results have such a column. Rename it.")


@dataclass(frozen=True)
class Chart:
    """A chart's files are `stem`.png and `stem`.svg, beside the results file."""

    stem: str
    title: str


@dataclass
class Results:
    """All that one run of one notebook found."""

    lesson: str
    created: str
    parameters: dict[str, Any]
    machine: dict[str, Any]
    rows: list[Measurement] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    takeaway: str | None = None  # None until the lesson has run to its end


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def json_start(results: Results) -> str:
    """A results file up to its first row. The rows come last, one on each line, so that a file can grow at its end."""
    content = {"format": FORMAT, **asdict(replace(results, rows=[]))}
    del content["rows"]
    return json.dumps(content, indent=1).removesuffix("\n}") + ',\n "rows": ['


def row_json(row: Measurement) -> str:
    return "\n  " + json.dumps(asdict(row))


def write_json(path: Path, results: Results) -> None:
    write_text(path, json_start(results) + ",".join(map(row_json, results.rows)) + JSON_END)


def read_file(path: Path) -> Results:
    """Read a results file of this or an earlier release."""
    try:
        content = json.loads(path.read_bytes())
        if (version := content.pop("format")) not in READABLE_FORMATS:
            raise WorkbenchError(
                f"it has format {version!r}, and this release reads up to {FORMAT}. Upgrade the workbench"
            )
        content["rows"] = [Measurement(**row) for row in content["rows"]]
        content["charts"] = [Chart(**chart) for chart in content["charts"]]
        results = Results(**content)
        for record in (results, *results.charts):
            _check_types(record)
        return results
    except WorkbenchError as error:
        raise WorkbenchError(f"{path} cannot be read: {str(error).rstrip('.')}.") from error
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise WorkbenchError(f"{path} is damaged or is no results file ({error!r}). Run the lesson again.") from error
