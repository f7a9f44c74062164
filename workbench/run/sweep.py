"""`workbench sweep`: a grid of lesson runs that can be killed and resumed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from workbench.errors import real_number, whole_number
from workbench.files import announce, write_bytes, write_text
from workbench.outputs import check_inputs_are_safe, locked, make_room, set_aside
from workbench.results.comparison import needs_rerun
from workbench.results.runs import ALL_ROWS, DONE, POINTS, RERUNS, Run, is_foreign, read_runs, results_files
from workbench.results.tables import csv_record, row_columns, write_csv
from workbench.run import compare
from workbench.run.plan import Point
from workbench.run.workers import PointResult, run_here, run_on_dask

MOST_PASSES = 100


def _store(folder: Path, result: PointResult) -> None:
    for name, content in result.files.items():
        if (folder / name).resolve().is_relative_to(folder.resolve()):  # the name comes from a worker
            write_bytes(folder / name, content)
    if not result.failure:
        write_text(folder / DONE, "")


def _is_done(folder: Path) -> bool:
    """A results file that has been damaged since is made again."""
    return (folder / DONE).exists() and not any(
        read_runs([file])[1] for file in results_files(folder) if not is_foreign(file)
    )


def _runs(points: Sequence[Point], folder: Path) -> list[tuple[Point, Run]]:
    return [
        (point, replace(run, label=point.label, coordinates=point.coordinates))
        for point in points
        if _is_done(own := folder / POINTS / point.name)
        for run in read_runs([own])[0]
    ]


def _summarise(points: Sequence[Point], failures: list[str], folder: Path) -> compare.Comparison:
    runs = _runs(points, folder)
    grid = dict.fromkeys(f"grid_{name}" for point in points for name in point.coordinates)
    taken = ["point", *grid]
    records = []
    for point, run in runs:
        place = {"point": point.name} | {f"grid_{name}": value for name, value in point.coordinates.items()}
        records += [place | csv_record(row, taken) for row in run.results.rows]
    columns = [*taken, *row_columns((row for _, run in runs for row in run.results.rows), taken)]
    write_csv(folder / ALL_ROWS, columns, records)
    recorded = {point.name for point, run in runs if run.results.rows}
    silent = dict.fromkeys(p.lesson for p in points if p.name not in recorded and _is_done(folder / POINTS / p.name))
    warnings = [
        f"{lesson} recorded nothing, so there is nothing to compare. It needs an output_dir parameter, and "
        "lab.Experiment(name, output_dir). `workbench new NAME` writes such a notebook."
        for lesson in silent
    ]
    if (finished := sum(_is_done(folder / POINTS / point.name) for point in points)) + len(failures) < len(points):
        warnings.append(f"This sweep is not finished: it has {finished} of {len(points)} points.")
    compared = compare.write_comparison([run for _, run in runs], failures + warnings, folder)
    return compared._replace(warnings=warnings + compared.warnings)


def _run_pass(
    points: Sequence[Point], folder: Path, folders: dict[str, Path], timeout: float, scheduler: str | None
) -> list[str]:
    """Run each point into its place in `folders`, under `folder`. Returns a message for each that failed."""
    failures = []
    results = run_on_dask(points, timeout, scheduler) if scheduler and points else run_here(points, timeout)
    for count, (point, result) in enumerate(results, 1):
        if changed := point.changed_input:
            result = PointResult(f"{changed} changed during the sweep, so this point may have measured either one.")
        set_aside(folder, [folders[point.name].relative_to(folder).as_posix()])  # a try that failed, or is damaged
        _store(folders[point.name], result)
        message = f"{point.lesson} ({point.label}): " + (f"FAILED {result.failure}" if result.failure else "done")
        announce(f"[{count}/{len(points)}] {message}")
        failures += [message] if result.failure else []
    return failures


def _confirm(points: Sequence[Point], folder: Path, passes: int, timeout: float, scheduler: str | None) -> list[str]:
    """Run one lesson's points again, in turns, for as long as drift could explain what they show."""
    for number in range(2, passes + 1):
        folders = {point.name: folder / RERUNS / point.name / str(number) for point in points}
        if not (left := [point for point in points if not _is_done(folders[point.name])]):
            continue
        if not needs_rerun([run for _, run in _runs(points, folder)]):
            break
        announce(f"Pass {number} of at most {passes} (--passes): telling differences from drift between runs.")
        if failures := _run_pass(left if number % 2 else left[::-1], folder, folders, timeout, scheduler):
            return failures
    return []


def sweep(
    points: Sequence[Point],
    folder: Path,
    timeout: float,
    scheduler: str | None,
    inputs: Iterable[str | Path] = (),
    passes: int = 1,
) -> tuple[list[str], compare.Comparison]:
    """Run the points that `folder` does not hold yet. Returns a message for each that failed, and the comparison.

    `inputs` are the files that the plan was read from.
    """
    timeout = real_number("--timeout", timeout, 1)
    whole_number("--passes", passes, 1, MOST_PASSES)
    inputs = [*inputs, *(name for point in points for name in point.named_files)]
    folders = {point.name: folder / POINTS / point.name for point in points}
    with locked(folder):
        left = [point for point in points if not _is_done(folders[point.name])]
        check_inputs_are_safe([folders[point.name] for point in left], inputs)
        make_room(folder, [ALL_ROWS, *compare.NAMES], inputs)
        announce(f"{len(points)} points, of which {len(points) - len(left)} are done already.")
        if others := {done.parent.name for done in folder.glob(f"{POINTS}/*/{DONE}")} - folders.keys():
            announce(
                f"{len(others)} more in {folder / POINTS} are of another notebook, model or setting. They stay "
                "there, and `workbench compare` reads them."
            )
        failures: list[str] = []
        try:
            failures += _run_pass(left, folder, folders, timeout, scheduler)
            for lesson in dict.fromkeys(point.lesson for point in points):
                done = [point for point in points if point.lesson == lesson and _is_done(folders[point.name])]
                failures += _confirm(done, folder, passes, timeout, scheduler)
        except KeyboardInterrupt:
            announce(
                f"The report of the finished points is {folder / 'index.html'}. The same command goes on from here."
            )
            raise
        finally:  # whoever stops a sweep still gets the tables
            compared = _summarise(points, failures, folder)
    return failures, compared
