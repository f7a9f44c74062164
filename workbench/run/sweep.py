"""`workbench sweep`: a grid of lesson runs that can be killed and resumed."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from workbench.errors import real_number
from workbench.files import announce, write_bytes, write_text
from workbench.measure.comparison import Run, read_runs
from workbench.measure.results import ROW_COLUMNS, csv_text, row_record
from workbench.run import compare
from workbench.run.folder import locked, make_room
from workbench.run.plan import Point
from workbench.run.workers import Made, run_here, run_on_dask

DONE = ".done"  # written last, so a point counts only when all its files are whole


def _store(folder: Path, made: Made) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # what a failed or killed try of this same point left
    for name, content in made.files.items():
        write_bytes(folder / Path(name).name, content)
    if not made.failure:
        write_text(folder / DONE, "")


def _is_done(folder: Path) -> bool:
    """A results file that has been damaged since is made again."""
    return (folder / DONE).exists() and not (any(folder.glob("*.json")) and read_runs([folder])[1])


def _summarise(points: Sequence[Point], failures: list[str], folder: Path) -> None:
    runs: list[Run] = []
    records, names = [], list(dict.fromkeys(name for point in points for name in point.coordinates))
    for point in points:
        if _is_done(own := folder / "points" / point.name):
            for _, results in read_runs([own])[0]:
                runs.append((point.label, results))
                place = {"point": point.name} | {f"grid_{name}": value for name, value in point.coordinates.items()}
                records += [place | row_record(row) for row in results.rows]
    write_text(folder / "results.csv", csv_text(["point", *(f"grid_{n}" for n in names), *ROW_COLUMNS], records))
    compare.write_comparison(runs, failures, folder)


def sweep(points: Sequence[Point], folder: Path, timeout: float, scheduler: str | None) -> list[str]:
    """Run the points that `folder` does not hold yet. Returns a message for each that failed."""
    timeout, failures = real_number("--timeout", timeout, 1), []
    with locked(folder):
        make_room(folder, ["results.csv", *compare.NAMES])
        left = [point for point in points if not _is_done(folder / "points" / point.name)]
        announce(f"{len(points)} points, of which {len(points) - len(left)} are done already.")
        made_points = run_on_dask(left, timeout, scheduler) if scheduler and left else run_here(left, timeout)
        for count, (point, made) in enumerate(made_points, 1):
            _store(folder / "points" / point.name, made)
            message = f"{point.lesson} ({point.label}): " + (f"FAILED {made.failure}" if made.failure else "done")
            announce(f"[{count}/{len(left)}] {message}")
            failures += [message] if made.failure else []
        _summarise(points, failures, folder)
    return failures
