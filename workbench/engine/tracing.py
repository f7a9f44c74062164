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

MATRICES = ("qkv", "attn_out", "gate_up", "down", "router")


class Event(NamedTuple):
    """One operation, or with the name "step" a whole forward pass. Times are seconds since the trace began."""

    name: str
    start: float
    seconds: float
    layer: int | None = None
    matrix: str | None = None  # one of MATRICES, or "output"


class _Recorder:
    def __init__(self, wait: Callable[[], None]) -> None:
        self.events: list[Event] = []
        self._wait = wait
        self._zero = time.perf_counter()
        self._matrices: dict[int, tuple[int | None, str]] = {}  # (layer, name), by the packed matrix's id
        self._layer: int | None = None

    def forward(self, inner: Forward, ops: Operations, weights: Weights[Any]) -> Any:
        self._matrices = {id(weights.output): (None, "output")}
        for index, layer in enumerate(weights.layers):
            self._matrices |= {id(getattr(layer, name)): (index, name) for name in MATRICES}
        self._matrices.pop(id(None), None)  # a router that is not there
        self._layer = None
        watcher = functools.partial(self._operation, ops)
        return self._timed(ops, "step", None, None, lambda: inner(watched(ops, watcher), weights))

    def _operation(self, ops: Operations, name: str, arguments: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        matrix = None
        if "matmul" in name:  # a layer starts with one, so the operations after it belong to its layer
            self._layer, matrix = next(self._matrices[id(a)] for a in arguments if id(a) in self._matrices)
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
