"""The files of one experiment in its output folder. Whatever they would replace goes to `earlier/` first."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.files import Stamp, announce, move, stamp_of, write_bytes
from workbench.measure.machine import describe_machine
from workbench.outputs import new_archive
from workbench.results.format import Chart, Measurement, Results, read_file
from workbench.results.tables import write_results

IMAGE_KINDS = ("png", "svg")


def _identity(row: Measurement) -> tuple[object, ...]:
    return row.experiment, row.arm, row.metric, row.origin, frozenset(row.all_conditions.items())


class Store:
    """Making one touches no file. Each change is written at once, so a later failure loses nothing."""

    def __init__(self, folder: Path, results: Results) -> None:
        self.folder = folder
        self.results = results
        self._file = folder / f"{results.lesson}.json"
        self._written: Stamp = ()

    def add_rows(self, rows: list[Measurement], replacing: str | None = None) -> None:
        """They take the place of rows with the same names and conditions, and of the experiment `replacing`."""
        self._claim()
        new = set(map(_identity, rows))
        kept = [row for row in self.results.rows if _identity(row) not in new and row.experiment != replacing]
        if len(kept) < len(self.results.rows):
            self._reopen()
        self.results.rows = kept + rows
        self._save()

    def add_chart(self, chart: Chart, images: dict[str, bytes]) -> None:
        self._claim()
        old = self.folder / f"{chart.stem}.png"
        if old.is_file() and old.read_bytes() != images["png"]:
            self._reopen()
        for kind, image in images.items():
            write_bytes(self.folder / f"{chart.stem}.{kind}", image)
        self.results.charts = list(({c.stem: c for c in self.results.charts} | {chart.stem: chart}).values())
        self._save()

    def finish(self, takeaway: str) -> None:
        self._claim()
        if takeaway != self.results.takeaway:
            self._reopen()
        self.results.takeaway = takeaway
        self._save()

    def _reopen(self) -> None:
        """Before part of a finished run is replaced, the whole is kept, and its takeaway no longer holds."""
        if self.results.takeaway and self._file.exists():
            self._set_aside(shutil.copy2)
        self.results.takeaway = None

    def _claim(self) -> None:
        if self._file.exists() and stamp_of([self._file]) != self._written:  # another run wrote it
            self._set_aside(move)

    def _set_aside(self, transfer: Callable[[Path, Path], object]) -> None:
        names = {self._file.name, f"{self.results.lesson}.csv"}
        with contextlib.suppress(WorkbenchError):  # a damaged file names no charts
            names |= {f"{chart.stem}.{kind}" for chart in read_file(self._file).charts for kind in IMAGE_KINDS}
        archive = new_archive(self.folder)
        for path in [path for path in self.folder.iterdir() if path.name in names]:
            (shutil.copy2 if path.suffix == ".csv" else transfer)(path, archive / path.name)  # Excel may hold it
        announce(f"The earlier results of {self.results.lesson} are in {archive}.")

    def _save(self) -> None:
        self.results.machine = describe_machine() | {"load": self.results.machine["load"]}
        write_results(self.folder, self.results)
        self._written = stamp_of([self._file])
