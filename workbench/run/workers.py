"""Run a sweep's points here or on Dask. A point's files come back as bytes, so no disk is shared."""

import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from workbench.cluster.actors import connect
from workbench.errors import WorkbenchError
from workbench.files import announce, write_text
from workbench.run.lesson_runs import run_lesson
from workbench.run.plan import Point

_one_point = threading.Lock()  # a worker may have several threads, and two points at once would spoil both timings


@dataclass(frozen=True)
class PointResult:
    failure: str | None
    files: dict[str, bytes] = field(default_factory=dict)


def run_point(point: Point, timeout: float, **options: Any) -> PointResult:
    with _one_point, TemporaryDirectory(prefix="workbench-point-", ignore_cleanup_errors=True) as scratch:
        notebook = Path(scratch, f"{point.lesson}.ipynb")
        folder = Path(scratch, "out")
        write_text(notebook, point.notebook)
        failure = run_lesson(notebook, point.parameters, folder, timeout, **options).failure
        return PointResult(
            failure,
            {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()},
        )


def run_here(points: Sequence[Point], timeout: float) -> Iterator[tuple[Point, PointResult]]:
    for point in points:
        yield point, run_point(point, timeout)


def _run_on_worker(point: Point, timeout: float) -> PointResult:
    """Dask starts its workers with one thread and an eager malloc. A kernel that inherited those would time them."""
    import dask

    imposed = dask.config.get("distributed.nanny.pre-spawn-environ", {})
    environment = {
        name: value for name, value in os.environ.items() if name not in imposed or value != str(imposed[name])
    }
    return run_point(point, timeout, env=environment)


def run_on_dask(points: Sequence[Point], timeout: float, address: str) -> Iterator[tuple[Point, PointResult]]:
    """No more points are out than there are workers. If a worker dies, Dask gives its point to another."""
    waiting = list(points)
    out: dict[Any, Point] = {}  # by future
    with connect(address) as client:
        from distributed import as_completed

        if not client.nthreads():
            announce("The Dask scheduler has no workers. Waiting for one.")
        finished = as_completed(loop=client.loop, with_results=True, raise_errors=False)

        def hand_out() -> None:
            while waiting and len(out) < max(1, len(client.nthreads())):
                future = client.submit(_run_on_worker, waiting[0], timeout, pure=False)
                out[future] = waiting.pop(0)
                finished.add(future)

        hand_out()
        for future, result in finished:
            if future.cancelled():
                raise WorkbenchError(f"Lost the Dask scheduler at {address}. Run the same command again to resume.")
            if future.status == "error":  # such as a point that kills every worker that it is given to
                error = future.exception()
                result = PointResult(f"on its worker: {type(error).__name__}: {error}")
            yield out.pop(future), result
            hand_out()
