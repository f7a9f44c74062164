"""CUDA graphs: record a step's kernel launches once, then replay them all with one call.

A graph freezes every address, shape and Python number. So each shape of step gets a graph and an input buffer of
its own, and a new step changes nothing but that buffer's contents.
"""

import gc
import time
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch

from workbench.backends.protocol import GraphCounts
from workbench.errors import FallbackWarning, first_line

TORCH_STREAMS = 32
MOST_FAILURES = 3  # after so many, an engine does without graphs

Work = Callable[[torch.Tensor], Any]  # from an input buffer to tensors
Replay = Callable[[], Any]
Recorder = Callable[[Work, torch.Tensor], Replay]


class _Arena:
    """A memory pool and a stream, for graphs that live and die together.

    Freeing a graph frees its stream's cuBLAS workspace, which all graphs of that stream use (pytorch issue 193402).
    And torch hands out the same few streams in turn. So a stream stays taken while any graph of it lives.
    """

    _taken: ClassVar[weakref.WeakValueDictionary[int, "_Arena"]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        stream = self._free_stream()
        if stream is None:
            gc.collect()  # engines that nobody holds any more
            stream = self._free_stream()
        if stream is None:
            raise RuntimeError("too many engines hold graphs. Delete some")
        self.stream = stream
        self.pool = torch.cuda.graph_pool_handle()
        self._taken[stream.cuda_stream] = self

    def _free_stream(self) -> torch.cuda.Stream | None:
        streams = (torch.cuda.Stream() for _ in range(TORCH_STREAMS))
        return next((stream for stream in streams if stream.cuda_stream not in self._taken), None)


class CudaRecorder:
    """Its graphs share one memory pool. That is safe because each result is read before the next replay."""

    def __init__(self) -> None:
        self._arena: _Arena | None = None

    def __call__(self, work: Work, buffer: torch.Tensor) -> Replay:
        arena = self._arena or _Arena()
        self._arena = None  # if anything below fails, the next capture takes a new one
        stream = arena.stream
        # Libraries set themselves up on their first run, which a graph must not hold. Repeating a step is harmless.
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                work(buffer)
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        graph: Any = torch.cuda.CUDAGraph()
        graph.arena = arena
        # The outer block restores the current stream, which a failed capture would leave switched.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, arena.pool, stream, capture_error_mode="thread_local"):
            outputs = work(buffer)
        self._arena = arena

        def replay() -> Any:
            graph.replay()
            return outputs

        return replay


class Graphs:
    """Static buffers by key, each with its graph. Without a recorder, as on the CPU, the work runs on the buffer."""

    def __init__(self, device: torch.device, recorder: Recorder | None, counts: GraphCounts) -> None:
        self.device = device
        self.recorder = recorder
        self.counts = counts
        self._buffers: dict[Hashable, torch.Tensor] = {}
        self._replays: dict[Hashable, Replay] = {}
        self._failed: set[Hashable] = set()

    def forget(self) -> None:
        """Drop all graphs, because memory that they use has moved. Later graphs get a new memory pool."""
        self._replays.clear()
        if isinstance(self.recorder, CudaRecorder):
            self.recorder = CudaRecorder()

    def will_capture(self, key: Hashable) -> bool:
        """Whether the next `run` with this key records a graph."""
        return self.recorder is not None and key not in self._replays and key not in self._failed

    def run(self, key: Hashable, work: Work, inputs: torch.Tensor) -> Any:
        if key not in self._buffers:
            self._buffers[key] = torch.empty_like(inputs, device=self.device)
        buffer = self._buffers[key].copy_(inputs, non_blocking=True)
        if self.recorder and self.will_capture(key):
            self._capture(self.recorder, key, work, buffer)
        if key not in self._replays:
            return work(buffer)
        self.counts.replays += 1
        return self._replays[key]()

    def _capture(self, recorder: Recorder, key: Hashable, work: Work, buffer: torch.Tensor) -> None:
        start = time.perf_counter()
        collecting = gc.isenabled()
        gc.disable()  # freeing an old engine's graph during a capture would spoil it
        try:
            self._replays[key] = recorder(work, buffer)
            self.counts.captures += 1
        except BaseException as error:
            self._replays.clear()  # the failed graph takes their workspace with it: see `_Arena`
            if isinstance(error, torch.OutOfMemoryError) or not isinstance(error, RuntimeError):
                raise
            self._give_up(key, error)
        finally:
            if collecting:
                gc.enable()
            self.counts.capture_seconds += time.perf_counter() - start

    def _give_up(self, key: Hashable, error: RuntimeError) -> None:
        self._failed.add(key)
        if len(self._failed) == MOST_FAILURES:
            self.recorder = None
        which = "steps of this shape" if self.recorder else "all steps"
        cause = error.__context__ or error  # ending a spoiled capture raises an error of its own, which says nothing
        message = f"Capturing a CUDA graph failed, so {which} run without one: {first_line(cause)}"
        warnings.warn(message, FallbackWarning, stacklevel=1)
