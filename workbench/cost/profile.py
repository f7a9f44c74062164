"""Where one step's time goes. Each part's time stands beside its bytes and FLOPs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.cost.work import attention_work
from workbench.engine.engine import Engine
from workbench.engine.step import Step
from workbench.errors import instance_of, whole_number
from workbench.model.weights import Weights

MATRICES = {"qkv": "Q, K, V", "attn_out": "attention output", "gate_up": "gate and up", "down": "down"}
EXPERTS = "experts"
PARTS = [*MATRICES.values(), "attention", "logits", "the rest"]


@dataclass
class Part:
    seconds: float = 0.0
    bytes: float = 0.0
    flops: float = 0.0


def _matrices(weights: Weights[Any]) -> list[tuple[str, Any]]:
    named = [(name, getattr(layer, field)) for layer in weights.layers for field, name in MATRICES.items()]
    return [*named, ("logits", weights.output)]


def profile_step(engine: Engine, rows: int) -> dict[str, Part]:
    """Trace a step of `rows` rows on sequence 0, with logits for the last, and take it back.

    A matmul includes the norm or gate before it, and attention includes RoPE. "The rest" is the other
    operations, and the trace's own time between them. A mixture has "experts" in place of "gate and up" and
    "down"; their bytes are those that rows which choose at random would read.
    """
    config = instance_of("The engine", engine, Engine, "a wb.Engine").model.config
    rows = whole_number("rows", rows, 1, engine.context)
    renamed = {"gate and up": EXPERTS, "down": EXPERTS} if config.experts else {}
    parts = {renamed.get(name, name): Part() for name in PARTS}
    depth = engine.length()
    step = Step(
        np.random.default_rng(0).integers(config.vocab_size, size=rows),
        range(depth, depth + rows),
        [0] * rows,
        [False] * (rows - 1) + [True],
    )
    with engine.cache.lock, engine.trace() as events:
        try:
            engine.step(step)
        finally:
            engine.cache.seq_rm(0, depth, -1)
    for event in events:
        if event.matrix == "router" or event.name == "experts_add":
            parts[EXPERTS].seconds += event.seconds
        elif event.matrix:
            parts[MATRICES.get(event.matrix, "logits")].seconds += event.seconds
        elif event.name in ("rope", "store_kv", "attend"):
            parts["attention"].seconds += event.seconds
    seconds = sum(event.seconds for event in events if event.name == "step")
    parts["the rest"].seconds = seconds - sum(part.seconds for part in parts.values())
    for name, tensor in _matrices(engine.model.weights):
        if name in renamed:
            parts[EXPERTS].bytes += tensor.nbytes * config.experts_touched(rows) / config.experts
            parts[EXPERTS].flops += 2 * tensor.size * rows * config.experts_used / config.experts
        else:
            parts[name].bytes += tensor.nbytes
            parts[name].flops += 2 * tensor.size * (1 if name == "logits" else rows)
    work = attention_work(engine.model.config, rows, depth, engine.kv_type)
    parts["attention"].bytes = work.bytes
    parts["attention"].flops = work.flops
    return parts
