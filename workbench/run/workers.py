"""Run a sweep's points here or on Dask. A point's files come back as bytes, so no disk is shared."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from workbench.errors import WorkbenchError
from workbench.files import announce, write_text
from workbench.run.plan import Point
from workbench.run.runner import run_lesson

_one_point = threading.Lock()  # a worker may have several threads, and two points at once would spoil both timings


@dataclass(frozen=True)
class Made:
    failure: str | None
    files: dict[str, bytes] = field(default_factory=dict)


def run_point(point: Point, timeout: float, **options: Any) -> Made:
    with _one_point, TemporaryDirectory(prefix="workbench-point-", ignore_cleanup_errors=True) as scratch:
        notebook, folder = Path(scratch, f"{point.lesson}.ipynb"), Path(scratch, "out")
        write_text(notebook, point.notebook)
        failure = run_lesson(notebook, point.parameters, folder, timeout, **options).failure
        return Made(failure, {file.name: file.read_bytes() for file in folder.glob("*") if file.is_file()})


def run_here(points: Sequence[Point], timeout: float) -> Iterator[tuple[Point, Made]]:
    for point in points:
        yield point, run_point(point, timeout)


def _run_on_worker(point: Point, timeout: float) -> Made:
    """Dask starts its workers with one thread and an eager malloc. A kernel that inherited those would time them."""
    import dask

    imposed = dask.config.get("distributed.nanny.pre-spawn-environ", {})
    environment = {
        name: value for name, value in os.environ.items() if name not in imposed or value != str(imposed[name])
    }
    return run_point(point, timeout, env=environment)


def _connect(address: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise WorkbenchError("--scheduler needs Dask, here and on the workers: pip install distributed") from None
    try:
        return distributed.Client(address, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise WorkbenchError(f"Cannot reach a Dask scheduler at {address}: {error}. Check the address.") from error


def run_on_dask(points: Sequence[Point], timeout: float, address: str) -> Iterator[tuple[Point, Made]]:
    """No more points are out than there are workers. If a worker dies, Dask gives its point to another."""
    waiting, said = list(points), False
    out: dict[Any, Point] = {}  # by future
    with _connect(address) as client:
        while waiting or out:
            if client.status != "running":
                raise WorkbenchError(f"Lost the Dask scheduler at {address}. Run the same command again to resume.")
            workers = len(client.nthreads())
            if not workers and not said:
                announce("The Dask scheduler has no workers. Waiting for one.")
            said = not workers
            while waiting and len(out) < workers:
                point = waiting.pop(0)
                out[client.submit(_run_on_worker, point, timeout, pure=False)] = point
            for future in [future for future in out if future.done()]:
                try:
                    made = future.result(timeout=30)
                except TimeoutError:  # its worker died with the result, so it is being run again
                    continue
                except Exception as error:  # such as a point that kills every worker that it is given to
                    made = Made(f"on its worker: {type(error).__name__}: {error}")
                yield out.pop(future), made
            time.sleep(0.2)
