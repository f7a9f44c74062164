"""A `Timer` in a process of its own, where its library's threads and crashes cannot reach the others."""

import os
import signal
import threading
import time
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import psutil
from loky.backend import get_context

from workbench.bench.peers import Setup, Test, Timer
from workbench.errors import WorkbenchError
from workbench.signals import kill_tree
from workbench.sources.load import load

SETTLE_SECONDS = 0.05  # the last engine's threads spin for a moment before they sleep

_timer: Timer  # in the worker's process


def _prepare(parent: int) -> int:
    """Returns the worker's process id."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends Ctrl-C here too, and the parent acts on it
    os.dup2(2, 1)  # whatever a library prints must not land among the results
    threading.Thread(target=lambda: (psutil.Process(parent).wait(), os._exit(1)), daemon=True).start()
    return os.getpid()


def _load(setup: Setup) -> dict[str, Any]:
    global _timer
    _timer = Timer(setup, load(setup.path))
    return _timer.about


def _seconds(test: Test) -> float:
    return _timer.seconds(test)


class Worker:
    """It starts to load at once, and ends with `stack`."""

    def __init__(self, setup: Setup, stack: ExitStack) -> None:
        self.setup = setup
        # Unlike "spawn", loky's way of starting a process does not run the caller's script again.
        self._pool = stack.enter_context(ProcessPoolExecutor(1, get_context("loky")))
        self.pid = self._result(self._pool.submit(_prepare, os.getpid()))
        stack.callback(kill_tree, self.pid)
        self._loading = self._pool.submit(_load, setup)

    @property
    def about(self) -> dict[str, Any]:
        return self._result(self._loading)

    def seconds(self, test: Test) -> float:
        time.sleep(SETTLE_SECONDS)
        return self._result(self._pool.submit(_seconds, test))

    def _result(self, future: Future[Any]) -> Any:
        try:
            return future.result()
        except Exception as error:  # a peer fails in its own ways
            raise WorkbenchError(f"{self.setup.name} failed on {self.setup.path}: {error}") from error
