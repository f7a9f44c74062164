"""A `Timer` in a process of its own, so that engines cannot disturb each other."""

import time
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from workbench.bench.peers import Setup, Test, Timer
from workbench.bench.process import start_process
from workbench.errors import WorkbenchError
from workbench.sources.loader import load

SETTLE_SECONDS = 0.05  # the last engine's threads spin for a moment before they sleep

_timer: Timer  # in the worker's process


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
        self._pool, self.pid = start_process(stack)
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
