"""Where one step's time goes. The forward pass is handed operations that keep time, so it costs nothing otherwise."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workbench.engine.engine import Engine
from workbench.engine.forward import forward
from workbench.engine.step import Step
from workbench.errors import WorkbenchError
from workbench.measure.cost import attention_work
from workbench.model.weights import Weights

MATRICES = {"qkv": "Q, K, V", "attn_out": "attention output", "gate_up": "gate and up", "down": "down"}
PARTS = [*MATRICES.values(), "attention", "logits", "the rest"]


@dataclass
class Part:
    seconds: float = 0.0
    bytes: float = 0.0
    flops: float = 0.0


def _matrices(weights: Weights[Any]) -> list[tuple[str, Any]]:
    named = [(name, getattr(layer, field)) for layer in weights.layers for field, name in MATRICES.items()]
    return [*named, ("logits", weights.output)]


class _Timed:
    def __init__(self, ops: Any, weights: Weights[Any], parts: dict[str, Part], wait: Callable[[], None]) -> None:
        self._ops, self._parts, self._wait = ops, parts, wait
        self._names = {id(matrix): name for name, matrix in _matrices(weights)}

    def __getattr__(self, operation: str) -> Any:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = getattr(self._ops, operation)(*args, **kwargs)
            self._wait()
            if operation in ("matmul", "attend", "store_kv"):
                name = self._names[id(args[1])] if operation == "matmul" else "attention"
                self._parts[name].seconds += time.perf_counter() - start
            return result

        return timed


def profile_step(engine: Engine, rows: int) -> dict[str, Part]:
    """Run a step of `rows` rows on sequence 0, with logits for the last, and take it back.

    Numba's matmuls include the norm or gate before them. "The rest" is mostly Python.
    """
    if engine.cuda_graphs:
        raise WorkbenchError("A CUDA graph has no separate operations to time. Profile with cuda_graphs=False.")
    parts, depth = {name: Part() for name in PARTS}, engine.length()
    step = Step([0] * rows, range(depth, depth + rows), [0] * rows, [False] * (rows - 1) + [True])

    def wait() -> None:
        if engine.device != "cpu":
            from workbench.measure.gpu import wait_for  # imports torch

            wait_for(engine.device)

    with engine.cache.lock:
        try:
            engine._forward = lambda ops, weights: forward(_Timed(ops, weights, parts, wait), weights)
            start = time.perf_counter()
            engine.step(step)
            parts["the rest"].seconds = time.perf_counter() - start - sum(part.seconds for part in parts.values())
        finally:
            engine._forward = forward
            engine.cache.seq_rm(0, depth, -1)
    for name, tensor in _matrices(engine.model.weights):
        parts[name].bytes += tensor.nbytes
        parts[name].flops += 2 * tensor.size * (1 if name == "logits" else rows)
    parts["attention"].bytes, parts["attention"].flops, _ = attention_work(engine.model.config, rows, depth)
    return parts
