"""The processes in which students' answers run."""

import os
import tempfile
import threading
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from typing import Self

from workbench.bench.process import start_process

CLOSING_SECONDS = 3


def _enter(folder: str) -> None:
    """Nobody reads what an answer prints, or types for it."""
    os.chdir(folder)
    tempfile.tempdir = folder  # it is removed also if this process is killed
    os.environ["MPLBACKEND"] = "agg"
    for stream in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    import_module(f"{__package__}.answers")  # outside any exercise's time


def _start() -> tuple[ProcessPoolExecutor, ExitStack]:
    with ExitStack() as stack:
        scratch = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="workbench-check-", ignore_cleanup_errors=True)
        )
        pool, _ = start_process(stack)
        pool.submit(_enter, scratch).result()
        return pool, stack.pop_all()


class Markers:
    """Starting a process takes longer than marking a lesson, so for `count` notebooks the next one starts early."""

    def __init__(self, count: int = 0) -> None:
        self._count = count
        self._starter = ThreadPoolExecutor(1)
        self._spare = self._start_early()

    def _start_early(self) -> Future[tuple[ProcessPoolExecutor, ExitStack]] | None:
        self._count -= 1
        return self._starter.submit(_start) if self._count >= 0 else None

    def take(self, stack: ExitStack) -> ProcessPoolExecutor:
        """A fresh process, which is killed when `stack` ends."""
        pool, its_stack = self._spare.result() if self._spare else _start()
        stack.enter_context(its_stack)
        self._spare = self._start_early()
        return pool

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._spare and not self._spare.exception():
            self._spare.result()[1].close()
        self._starter.shutdown()


def let_end(pool: ProcessPoolExecutor) -> None:
    """Killed at once, a process would leave Numba's semaphores behind. But an answer's thread may never end."""
    closing = threading.Thread(target=pool.shutdown, daemon=True)
    closing.start()
    closing.join(CLOSING_SECONDS)
