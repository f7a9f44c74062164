"""CSV files that are safe to open in a spreadsheet, and that a spreadsheet cannot block."""

import contextlib
import csv
import io
import json
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.files import FileInUse, announce, write_text
from workbench.outputs import set_aside, spare_table
from workbench.results.format import FIELDS, SUMMARIES, Measurement
from workbench.results.statistics import interval_of

# Without a byte-order mark, Excel reads the local code page. Elsewhere, programs would take it for part of a name.
CSV_MARK = "\ufeff" if sys.platform == "win32" else ""

_spare_tables: set[Path] = set()


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. A leading apostrophe keeps it text."""
    risky = isinstance(value, str) and (
        value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    )
    return "'" + value if risky else value


def csv_line(cells: Iterable[Any], line_end: str = "\r\n") -> str:
    """One line of CSV that is safe to open in a spreadsheet."""
    text = io.StringIO()
    csv.writer(text).writerow(map(_cell, cells))
    return text.getvalue().removesuffix("\r\n") + line_end


def csv_text(columns: list[str], records: Iterable[Mapping[str, Any]], line_end: str = "\r\n") -> str:
    return "".join(csv_line(cells, line_end) for cells in [columns, *(map(own.get, columns) for own in records)])


def write_table(path: Path, text: str) -> Path:
    """Write a CSV file, and return where it went.

    While Excel has the file open, the table goes beside it instead, so that the run goes on and loses nothing.
    """
    spare = spare_table(path)
    try:
        write_text(path, CSV_MARK + text)
    except FileInUse as error:
        if spare not in _spare_tables:
            set_aside(spare.parent, [spare.name])
            announce(f"warning: {error} Until then, the current table is in {spare}.")
        write_text(spare, CSV_MARK + text)
        _spare_tables.add(spare)
        return spare
    if spare in _spare_tables:
        with contextlib.suppress(OSError):
            spare.unlink()
            _spare_tables.remove(spare)
    return path


def write_csv(path: Path, columns: list[str], records: Iterable[Mapping[str, Any]]) -> None:
    write_table(path, csv_text(columns, records))


def _column(condition: str, taken: Collection[str]) -> str:
    """`taken` are the columns that a larger table adds."""
    return f"condition_{condition}" if condition in taken else condition


def row_columns(rows: Iterable[Measurement], taken: Collection[str] = ()) -> list[str]:
    """The fixed columns, and then the conditions that a reader named."""
    return [*FIELDS, *SUMMARIES, *dict.fromkeys(_column(name, taken) for row in rows for name in row.conditions)]


def row_record(row: Measurement, taken: Collection[str] = ()) -> dict[str, Any]:
    """A row by its columns."""
    ci_low, ci_high = interval_of(row) or (None, None)
    summaries = {"median": row.median, "low": row.low, "high": row.high, "ci_low": ci_low, "ci_high": ci_high}
    return (
        {name: getattr(row, name) for name in FIELDS}
        | summaries
        | {_column(name, taken): value for name, value in row.conditions.items()}
    )


def csv_record(row: Measurement, taken: Collection[str] = ()) -> dict[str, Any]:
    """An arm that was not measured here says so, or a pivot table would average it with the one that was."""
    return row_record(row, taken) | {"arm": row.label, "samples": json.dumps(row.samples)}


def write_rows(path: Path, rows: Sequence[Measurement]) -> None:
    write_csv(path, row_columns(rows), map(csv_record, rows))
