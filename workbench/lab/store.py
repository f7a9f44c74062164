"""The files of one experiment in its output folder. Whatever they would replace goes to `earlier/` first."""

import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.files import Stamp, announce, append_text, stamp_of, write_bytes, write_text
from workbench.measure.machine import describe_machine
from workbench.outputs import locked_file, set_aside
from workbench.results.format import JSON_END, Chart, Measurement, Results, json_start, read_file, row_json
from workbench.results.tables import csv_line, csv_record, row_columns, write_table

IMAGE_KINDS = ("png", "svg")
WAIT_SECONDS = 30  # for another process that is writing an experiment of the same name


def _identity(row: Measurement) -> Hashable:
    return row.experiment, row.arm, row.metric, row.origin, frozenset(row.all_conditions.items())


@dataclass
class _KeptRow:
    """A row with its text, so that rewriting the files does not format every row again."""

    row: Measurement
    source: Hashable
    identity: Hashable
    json: str
    csv: dict[tuple[str, ...], str] = field(default_factory=dict)  # by the table's columns

    def line(self, columns: tuple[str, ...]) -> str:
        if columns not in self.csv:
            self.csv = {columns: csv_line(map(csv_record(self.row).get, columns))}
        return self.csv[columns]


@dataclass
class _KeptChart:
    chart: Chart
    source: Hashable
    files: dict[str, bytes]  # by name


class Store:
    """Making a store touches no file. Each change is written at once, so a later failure loses nothing.

    Each row and chart has a `source`, which says what computed it. `drop` removes them by that.
    """

    def __init__(self, folder: Path, results: Results) -> None:
        self.folder = folder
        self.results = results
        self._json = folder / f"{results.lesson}.json"
        self._csv = folder / f"{results.lesson}.csv"
        self._rows: list[_KeptRow] = []
        self._charts: dict[str, _KeptChart] = {}  # by stem
        self._identities: set[Hashable] = set()
        self._sources: set[Hashable] = set()
        self._columns = tuple(row_columns([]))
        self._keep_earlier = False  # whether the files hold something that the next write would lose
        self._written: dict[str, Stamp] = {}  # by name: each file as this store left it
        self._appendable: object = None  # the JSON's start and the CSV's columns, while both files are up to date

    def add_rows(self, rows: list[Measurement], source: Hashable = None) -> None:
        """The rows take the place of those with the same names and conditions."""
        new = [_KeptRow(row, source, _identity(row), row_json(row)) for row in rows]
        identities = {kept.identity for kept in new}
        if not identities.isdisjoint(self._identities):
            self._reopen()
            self._keep_rows([kept for kept in self._rows if kept.identity not in identities])
        self._rows += new
        self.results.rows += rows
        self._identities |= identities
        self._sources.add(source)
        self._columns = tuple(dict.fromkeys([*self._columns, *row_columns(rows)]))
        self._save(new)

    def add_chart(self, chart: Chart, images: dict[str, bytes], source: Hashable = None) -> None:
        """`images` holds the file's content for each of `IMAGE_KINDS`."""
        files = {f"{chart.stem}.{kind}": image for kind, image in images.items()}
        if (old := self._charts.get(chart.stem)) and old.files[f"{chart.stem}.png"] != images["png"]:
            self._reopen()
        self._charts[chart.stem] = _KeptChart(chart, source, files)
        self._sources.add(source)
        self._save(images=files)

    def finish(self, takeaway: str) -> None:
        if takeaway != self.results.takeaway:
            self._reopen()
        self.results.takeaway = takeaway
        self._save()

    def sources_of(self, experiment: str | None) -> set[Any]:
        """Return the sources of the rows that were kept under this name, or with None of all rows."""
        return {kept.source for kept in self._rows if experiment in (None, kept.row.experiment)}

    def drop(self, is_outdated: Callable[[Any], object]) -> None:
        """Remove the rows and charts whose source is outdated. The files that hold them go to `earlier/`."""
        if not (outdated := set(filter(is_outdated, self._sources))):
            return
        self._sources -= outdated
        names = [kept.row.experiment for kept in self._rows if kept.source in outdated]
        names += [f"{stem}.png" for stem, kept in self._charts.items() if kept.source in outdated]
        if names:
            announce(f"Dropped what came from a cell that has run again or is gone: {', '.join(dict.fromkeys(names))}.")
            self._keep_rows([kept for kept in self._rows if kept.source not in outdated])
            self._charts = {stem: kept for stem, kept in self._charts.items() if kept.source not in outdated}
            self._columns = tuple(row_columns(self.results.rows))
            self._keep_earlier = True
            self.results.takeaway = None
            self._save()

    def _keep_rows(self, rows: list[_KeptRow]) -> None:
        self._rows = rows
        self.results.rows = [kept.row for kept in rows]
        self._identities = {kept.identity for kept in rows}
        self._appendable = None

    def _reopen(self) -> None:
        """Before part of a finished run is replaced, the whole is kept, and its takeaway no longer holds."""
        self._keep_earlier |= self.results.takeaway is not None
        self.results.takeaway = None

    def _stamp(self, name: str) -> Stamp:
        return stamp_of([self.folder / name])

    def _save(self, new_rows: list[_KeptRow] | None = None, images: dict[str, bytes] | None = None) -> None:
        """Lock, set aside and write. `new_rows` or `images` are what has been added since the last write."""
        self.results.machine = describe_machine() | {"load": self.results.machine["load"]}
        self.results.charts = [kept.chart for kept in self._charts.values()]
        start = json_start(self.results)
        appendable = self._appendable
        self._appendable = None  # if this write fails, the next one writes everything
        with locked_file(self._json, WAIT_SECONDS):
            touched = any(self._stamp(name) != stamp for name, stamp in self._written.items())
            if touched or self._keep_earlier or not self._written:
                self._set_run_aside()
                appendable = None
            self._write_charts(images or {})
            try:
                if not (new_rows and appendable == (start, self._columns) and self._append(new_rows)):
                    write_text(self._json, start + ",".join(kept.json for kept in self._rows) + JSON_END)
                    lines = [csv_line(self._columns), *(kept.line(self._columns) for kept in self._rows)]
                    if write_table(self._csv, "".join(lines)) != self._csv:
                        return
            finally:
                self._written |= {path.name: self._stamp(path.name) for path in (self._json, self._csv)}
        self._appendable = (start, self._columns) if self._rows else None

    def _append(self, rows: list[_KeptRow]) -> bool:
        """Add rows to the end of both files, so that a long loop of `record` stays cheap. False if that failed."""
        try:
            append_text(self._json, "".join(f",{kept.json}" for kept in rows), before=JSON_END)
            append_text(self._csv, "".join(kept.line(self._columns) for kept in rows))
        except OSError:  # rewriting the files either gets round the cause, such as Excel, or names it
            return False
        return True

    def _write_charts(self, changed: dict[str, bytes]) -> None:
        files = {name: image for kept in self._charts.values() for name, image in kept.files.items()}
        if new := [name for name in files if name not in self._written]:
            set_aside(self.folder, new)
        for name in dict.fromkeys([*new, *changed]):
            write_bytes(self.folder / name, files[name])
            self._written[name] = self._stamp(name)

    def _set_run_aside(self) -> None:
        """The JSON file names the charts, so it moves last."""
        stems = list(self._charts)
        with suppress(WorkbenchError):  # a missing, damaged or foreign file names no charts
            stems += [chart.stem for chart in read_file(self._json).charts]
        charts = [f"{stem}.{kind}" for stem in stems for kind in IMAGE_KINDS if os.path.basename(stem) == stem]
        names = [name for name in (*charts, *self._written) if name != self._json.name]
        set_aside(self.folder, [*names, self._csv.name, self._json.name])
        self._written = {}
        self._keep_earlier = False
