"""The tidy rows that every lesson writes, and the files that hold them. `docs/results.md` is the format's contract."""

import contextlib
import csv
import io
import json
import statistics
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from types import GenericAlias
from typing import Any

from workbench.errors import WorkbenchError, one_of, real_number
from workbench.files import FileInUse, announce, write_text

FORMAT = 1
ORIGINS = ("measured", "recorded", "published", "estimated")
# Without a byte-order mark, Excel reads the local code page. Elsewhere, programs would take it for part of a name.
CSV_MARK = "\ufeff" if sys.platform == "win32" else ""

_spare_tables: set[Path] = set()


def _check_types(record: Any) -> None:
    """A handed-in file may hold anything."""
    for column in fields(record):
        kind = column.type.__origin__ if isinstance(column.type, GenericAlias) else column.type
        if not isinstance(value := getattr(record, column.name), kind):  # type: ignore[arg-type]
            raise WorkbenchError(f"The field {column.name} cannot be {value!r:.40}.")


@dataclass(frozen=True, kw_only=True)
class Row:
    """One quantity under one set of conditions, with all its samples. None means "does not apply"."""

    lesson: str = ""
    experiment: str = ""
    arm: str
    model: str | None = None
    weight_type: str | None = None
    backend: str | None = None
    device: str | None = None
    threads: int | None = None
    batch_size: int | None = None
    prompt_tokens: int | None = None
    generated_tokens: int | None = None
    depth: int | None = None
    metric: str
    unit: str
    samples: list[float]  # in the order of the rounds, so that two arms' samples pair up
    origin: str = "measured"
    source: str | None = None  # the machine of a recorded row, the citation of a published one
    disturbed: bool = False

    def __post_init__(self) -> None:
        one_of("origin", self.origin, ORIGINS)
        samples = [real_number(f"A sample of {self.arm}", sample, float("-inf")) for sample in self.samples]
        if not samples:
            raise WorkbenchError(f"The row for {self.arm} has no samples.")
        object.__setattr__(self, "samples", samples)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def low(self) -> float:
        return min(self.samples)

    @property
    def high(self) -> float:
        return max(self.samples)


@dataclass(frozen=True)
class Chart:
    """A chart's files are `stem`.png and `stem`.svg, beside the results file."""

    stem: str
    title: str


@dataclass
class Results:
    """All that one run of one lesson found."""

    lesson: str
    created: str
    parameters: dict[str, Any]
    machine: dict[str, Any]
    rows: list[Row] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    takeaway: str | None = None  # None until the lesson has run to its end


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def select(rows: Iterable[Row], **conditions: Any) -> list[Row]:
    """The rows whose fields have the given values."""
    return [row for row in rows if all(getattr(row, name) == value for name, value in conditions.items())]


def one(rows: Iterable[Row], **conditions: Any) -> Row:
    """The only row whose fields have the given values."""
    if len(found := select(rows, **conditions)) != 1:
        raise WorkbenchError(f"Expected one row with {conditions}, found {len(found)}.")
    return found[0]


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. A leading apostrophe keeps it text."""
    risky = isinstance(value, str) and (
        value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    )
    return "'" + value if risky else value


def csv_text(columns: list[str], records: Iterable[Mapping[str, Any]], line_end: str = "\r\n") -> str:
    """CSV that is safe to open in a spreadsheet."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator=line_end)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(record.get(column)) for column in columns] for record in records)
    return text.getvalue()


def write_csv(path: Path, columns: list[str], records: Iterable[Mapping[str, Any]]) -> None:
    """While Excel has the file open, the table goes beside it instead, so that the run goes on and loses nothing."""
    text = CSV_MARK + csv_text(columns, records)
    spare = path.with_suffix(".new.csv")
    try:
        write_text(path, text)
    except FileInUse as error:
        write_text(spare, text)
        if spare not in _spare_tables:
            announce(f"warning: {error} Until then, the current table is in {spare}.")
        _spare_tables.add(spare)
    else:
        if spare in _spare_tables:
            with contextlib.suppress(OSError):
                spare.unlink()
                _spare_tables.remove(spare)


ROW_COLUMNS = [*(column.name for column in fields(Row)), "median", "low", "high"]


def row_record(row: Row) -> dict[str, Any]:
    """A row as one line of CSV."""
    return asdict(row) | {"samples": json.dumps(row.samples), "median": row.median, "low": row.low, "high": row.high}


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    write_csv(path, ROW_COLUMNS, map(row_record, rows))


def write_json(path: Path, results: Results) -> None:
    write_text(path, json.dumps({"format": FORMAT, **asdict(results)}, indent=1) + "\n")


def write_results(folder: Path, results: Results) -> None:
    """Write LESSON.json and LESSON.csv, each atomically."""
    write_json(folder / f"{results.lesson}.json", results)
    write_rows(folder / f"{results.lesson}.csv", results.rows)


def read_results(path: Path) -> Results:
    """Read a results file of this or an earlier release."""
    try:
        content = json.loads(path.read_bytes())
        if (version := content.pop("format")) != FORMAT:
            raise WorkbenchError(
                f"it has format {version!r}, and this release reads up to {FORMAT}. Upgrade the workbench"
            )
        content["rows"] = [Row(**row) for row in content["rows"]]
        content["charts"] = [Chart(**chart) for chart in content["charts"]]
        results = Results(**content)
        for record in (results, *results.rows, *results.charts):
            _check_types(record)
        return results
    except WorkbenchError as error:
        raise WorkbenchError(f"{path} cannot be read: {str(error).rstrip('.')}.") from error
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise WorkbenchError(f"{path} is damaged or is no results file ({error!r}). Run the lesson again.") from error
