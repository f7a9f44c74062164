"""CUDA graphs: record a step's kernel launches once, then replay them all with one call.

A graph freezes every address, shape and Python number. So each shape of step gets a graph and an input buffer of
its own, and a new step changes nothing but that buffer's contents.
"""

import gc
import time
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch

from workbench.backends.protocol import GraphCounts

Work = Callable[[torch.Tensor], Any]  # from an input buffer to tensors
Replay = Callable[[], Any]
Recorder = Callable[[Work, torch.Tensor], Replay]


def cuda_recorder() -> Recorder:
    """Its graphs share one memory pool. That is safe because each result is read before the next replay."""
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream()

    def record(work: Work, buffer: torch.Tensor) -> Replay:
        # Libraries set themselves up on their first run, which a graph must not hold. Repeating a step is harmless.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work(buffer)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # The outer block restores the current stream, which a failed capture would leave switched.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            outputs = work(buffer)

        def replay() -> Any:
            graph.replay()
            return outputs

        return replay

    return record


class Graphs:
    """Static buffers by key, each with its graph. Without a recorder, as on the CPU, the work runs on the buffer."""

    def __init__(self, device: torch.device, recorder: Recorder | None, counts: GraphCounts) -> None:
        self.device = device
        self.recorder = recorder
        self.counts = counts
        self._buffers: dict[Hashable, torch.Tensor] = {}
        self._replays: dict[Hashable, Replay] = {}

    def run(self, key: Hashable, work: Work, inputs: torch.Tensor) -> Any:
        if key not in self._buffers:
            self._buffers[key] = torch.empty_like(inputs, device=self.device)
        buffer = self._buffers[key].copy_(inputs)
        if self.recorder and key not in self._replays:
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
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.recorder = None
            warnings.warn(
                f"Capturing a CUDA graph failed, so new shapes of step run without one: {error}", stacklevel=1
            )
        finally:
            if collecting:
                gc.enable()
        self.counts.capture_seconds += time.perf_counter() - start
