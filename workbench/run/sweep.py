"""`workbench sweep`: a grid of lesson runs that can be killed and resumed."""

import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from workbench.errors import real_number
from workbench.files import announce, move, write_bytes, write_text
from workbench.measure.comparison import Run, read_runs
from workbench.measure.results import ROW_COLUMNS, row_record, write_csv
from workbench.outputs import check_inputs_are_safe
from workbench.run import compare
from workbench.run.folder import locked, make_room
from workbench.run.notebooks import named_files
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


def _adopt(point: Point, folder: Path) -> None:
    """A point that release 0.1 finished under another name still counts, if nothing has touched its model since."""
    if not point.model_stamp:
        return
    old, own = folder / point.first_name, folder / point.name
    if not own.exists() and (old / DONE).exists():
        paths = [os.path.expanduser(point.model), *(path for path, _, _ in point.model_stamp)]
        # A file that is moved into place keeps its time of writing, but not its ctime.
        touched = max(max(status.st_mtime_ns, status.st_ctime_ns) for status in map(os.lstat, paths))
        if touched < (old / DONE).stat().st_mtime_ns:
            move(old, own)


def _summarise(points: Sequence[Point], failures: list[str], folder: Path) -> None:
    runs: list[Run] = []
    records, names = [], list(dict.fromkeys(name for point in points for name in point.coordinates))
    for point in points:
        if _is_done(own := folder / "points" / point.name):
            for _, results in read_runs([own])[0]:
                runs.append((point.label, results))
                place = {"point": point.name} | {f"grid_{name}": value for name, value in point.coordinates.items()}
                records += [place | row_record(row) for row in results.rows]
    write_csv(folder / "results.csv", ["point", *(f"grid_{n}" for n in names), *ROW_COLUMNS], records)
    compare.write_comparison(runs, failures, folder)


def sweep(
    points: Sequence[Point], folder: Path, timeout: float, scheduler: str | None, inputs: Iterable[str | Path] = ()
) -> list[str]:
    """Run the points that `folder` does not hold yet. Returns a message for each that failed.

    `inputs` are the files that the plan was read from.
    """
    timeout, failures = real_number("--timeout", timeout, 1), []
    inputs = [*inputs, *(name for point in points for name in (point.model, *named_files(point.parameters)))]
    with locked(folder):
        for point in points:
            _adopt(point, folder / "points")
        left = [point for point in points if not _is_done(folder / "points" / point.name)]
        check_inputs_are_safe([folder / "points" / point.name for point in left], inputs)
        make_room(folder, ["results.csv", *compare.NAMES], inputs)
        announce(f"{len(points)} points, of which {len(points) - len(left)} are done already.")
        if others := {done.parent.name for done in folder.glob(f"points/*/{DONE}")} - {p.name for p in points}:
            announce(
                f"{len(others)} more in {folder / 'points'} are of another notebook, model or setting. They stay "
                "there, and `workbench compare` reads them."
            )
        made_points = run_on_dask(left, timeout, scheduler) if scheduler and left else run_here(left, timeout)
        for count, (point, made) in enumerate(made_points, 1):
            if point.model_changed:
                made = Made(f"{point.model} changed during the sweep, so this point may have measured either one.")
            _store(folder / "points" / point.name, made)
            message = f"{point.lesson} ({point.label}): " + (f"FAILED {made.failure}" if made.failure else "done")
            announce(f"[{count}/{len(left)}] {message}")
            failures += [message] if made.failure else []
        _summarise(points, failures, folder)
    return failures
