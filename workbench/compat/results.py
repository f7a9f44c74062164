"""`workbench.measure.results`."""

from collections.abc import Iterable
from typing import Any

from workbench.errors import WorkbenchError
from workbench.results.format import FIELDS, FORMAT, ORIGINS, Chart, Results, now, write_json
from workbench.results.format import Measurement as Row
from workbench.results.format import read_file as read_results
from workbench.results.tables import csv_record as row_record
from workbench.results.tables import csv_text, write_csv, write_results
from workbench.results.tables import write_rows as _write_rows

__all__ = [
    "FORMAT",
    "ORIGINS",
    "Chart",
    "Results",
    "Row",
    "csv_text",
    "now",
    "read_results",
    "row_record",
    "write_csv",
    "write_json",
    "write_results",
]

ROW_COLUMNS = [*FIELDS, "median", "low", "high"]


def write_rows(path: Any, rows: Iterable[Row]) -> None:
    _write_rows(path, list(rows))


def select(rows: Iterable[Row], **conditions: Any) -> list[Row]:
    """The rows whose fields have the given values."""
    return [row for row in rows if all(getattr(row, name) == value for name, value in conditions.items())]


def one(rows: Iterable[Row], **conditions: Any) -> Row:
    """The only row whose fields have the given values."""
    if len(found := select(rows, **conditions)) != 1:
        raise WorkbenchError(f"Expected one row with {conditions}, found {len(found)}.")
    return found[0]
