"""`engine.trace`: when each operation of each step began and ended."""

import contextlib
import functools
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from workbench.backends.protocol import Forward, Operations
from workbench.engine.model_runner import ModelRunner
from workbench.engine.watching import watched
from workbench.errors import path_of
from workbench.files import write_text
from workbench.model.weights import Weights
from workbench.outputs import replacing


class Event(NamedTuple):
    """One operation, or with the name "step" a whole forward pass. Times are seconds since the trace began."""

    name: str
    start: float
    seconds: float
    layer: int | None = None
    matrix: str | None = None  # its field in `model/weights.py`, such as "qkv", "gate_up" or "output"


class _Recorder:
    def __init__(self, wait: Callable[[], None]) -> None:
        self.events: list[Event] = []
        self._wait = wait
        self._zero = time.perf_counter()
        self._matrices: dict[int, str] = {}  # names, by the packed matrix's id
        self._layer: int | None = None

    def forward(self, inner: Forward, ops: Operations, weights: Weights[Any]) -> Any:
        self._matrices = {id(tensor): name for name, tensor in weights.named()}
        self._layer = None
        watcher = functools.partial(self._operation, ops)
        return self._timed(ops, "step", None, None, lambda: inner(watched(ops, watcher), weights))

    def _operation(self, ops: Operations, name: str, arguments: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        if name == "enter":
            self._layer = arguments[0] if arguments[0] < ops.config.layers else None
            return run()
        matrix = self._matrices[id(arguments[2 if name == "norm_matmul" else 1])] if "matmul" in name else None
        return self._timed(ops, name, None if name == "wanted_rows" else self._layer, matrix, run)

    def _timed(self, ops: Operations, name: str, layer: int | None, matrix: str | None, run: Callable[[], Any]) -> Any:
        start = 0.0

        def begin() -> None:
            nonlocal start
            self._wait()
            start = time.perf_counter()

        def end() -> None:
            self._wait()
            self.events.append(Event(name, start - self._zero, time.perf_counter() - start, layer, matrix))

        ops.then(begin)
        result = run()
        ops.then(end)
        return result


def _chrome_event(event: Event) -> dict[str, Any]:
    """A complete event, in microseconds."""
    return {
        "name": f"{event.name} {event.matrix}" if event.matrix else event.name,
        "ph": "X",
        "ts": 1e6 * event.start,
        "dur": 1e6 * event.seconds,
        "pid": 1,
        "tid": 1,
        "args": {} if event.layer is None else {"layer": event.layer},
    }


@contextlib.contextmanager
def trace(runner: ModelRunner, path: str | os.PathLike[str] | None) -> Iterator[list[Event]]:
    """Record the block's operations. The file is written even if the block fails."""
    files = [] if path is None else [path_of("The trace's file", path)]
    recorder = _Recorder(runner.wait)
    with replacing(files, inputs=[runner.model.path]):
        try:
            with runner._wrapped(lambda inner: functools.partial(recorder.forward, inner)):
                yield recorder.events
        finally:
            recorder.events.sort(key=lambda event: event.start)
            for file in files:
                write_text(file, json.dumps({"traceEvents": list(map(_chrome_event, recorder.events))}))
