"""Where one step's time goes. Each part's time stands beside its bytes and FLOPs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from workbench.cost.work import Work, attention_work, choosing_work, recurrence_work
from workbench.engine.engine import Engine
from workbench.engine.step import Step
from workbench.engine.tracing import Event
from workbench.errors import instance_of, whole_number
from workbench.model.config import Config
from workbench.model.model import Model
from workbench.model.weights import Part as WeightPart

# Each part, in the order of a profile, with the matrices and the operations that belong to it. A matrix is named by its
# field in `model/weights.py`. `_part_of` has the cases that depend on the layer.
PARTS = {
    "Q, K, V": ("qkv",),
    "attention output": ("attn_out",),
    "recurrent matrices": ("mixer_in",),
    "gate and up": ("gate_up",),
    "down": ("down",),
    "experts": ("experts_add",),
    "shared expert": ("shared_gate",),
    "mixing streams": ("stream_down", "stream_up"),
    "n-gram input": ("ngram_kv",),
    "layer inputs": ("layer_projection", "input_gate", "input_out"),
    "recurrence": ("convolve", "delta_rule"),
    "choosing blocks": ("index_qk", "choose_blocks"),
    "attention": ("rope", "store_kv", "attend"),
    "logits": ("output",),
    "the rest": (),
}
PART_OF = {member: part for part, members in PARTS.items() for member in members}


@dataclass
class Part:
    seconds: float = 0.0
    bytes: float = 0.0
    flops: float = 0.0


def _part_of(config: Config, layer: int | None, name: str) -> str | None:
    """Return the part that a matrix or an operation belongs to, or None for the rest."""
    if name == "attn_out" and layer in config.recurrent_layers:
        return "recurrent matrices"
    if name in ("gate_up", "down") and config.experts:  # the routed experts run in one operation of their own
        return "shared expert"
    return PART_OF.get(name)


def _matrix_work(model: Model, rows: int) -> Iterator[tuple[str, Work]]:
    """Yield the part and the work of each matrix. After the last layer that stores K and V, one row is left."""
    config = model.config
    weights = model.weights
    stages = [(0, weights.layer_embeddings), *enumerate(weights.layers), (config.layers, weights.output_norm)]
    named = [(layer, *pair) for layer, stage in stages if isinstance(stage, WeightPart) for pair in stage.named()]
    for layer, name, tensor in [*named, (config.layers, "output", weights.output)]:
        count = rows if layer < config.kv_layers else 1
        if len(tensor.shape) == 3:
            touched = tensor.nbytes * config.experts_touched(count) / config.experts
            yield "experts", Work(touched, 2 * tensor.size * count * config.experts_used / config.experts)
        elif part := _part_of(config, layer, name):
            yield part, Work(tensor.nbytes, 2 * tensor.size * count)


def _traced_step(engine: Engine, rows: int, depth: int) -> list[Event]:
    step = Step(
        np.random.default_rng(0).integers(engine.model.config.vocab_size, size=rows),
        range(depth, depth + rows),
        [0] * rows,
        [False] * (rows - 1) + [True],
    )
    with engine.cache.lock:
        engine.refill()  # what an earlier rewind has left to recompute is no part of this step
        with engine.trace() as events:
            try:
                engine.step(step)
            finally:
                engine.cache.seq_rm(0, depth, -1)
    return events


def profile_step(engine: Engine, rows: int) -> dict[str, Part]:
    """Trace a step of `rows` rows on sequence 0, with logits for the last, and take it back.

    The result has those of `PARTS` that the model has. A matmul's time includes a norm or gate that is fused with it,
    attention's includes RoPE, and the experts' includes their router. "The rest" is the other operations, and the
    trace's own time between them. The bytes of "experts" are those that rows which choose at random would read.
    """
    config = instance_of("The engine", engine, Engine, "a wb.Engine").model.config
    rows = whole_number("rows", rows, 1, engine.context)
    depth = engine.length()
    events = _traced_step(engine, rows, depth)
    parts: dict[str, Part] = defaultdict(Part)
    for event in events:
        name = "experts_add" if event.matrix == "router" else event.matrix or event.name
        if part := _part_of(config, event.layer, name):
            parts[part].seconds += event.seconds
    seconds = sum(event.seconds for event in events if event.name == "step")
    parts["the rest"] = Part(seconds - sum(part.seconds for part in parts.values()))
    others = {
        "attention": attention_work(config, rows, depth, engine.kv_type),
        "choosing blocks": choosing_work(config, rows, depth, engine.kv_type),
        "recurrence": recurrence_work(config, rows),
    }
    for part, work in [*_matrix_work(engine.model, rows), *others.items()]:
        if work.flops:
            parts[part].bytes += work.bytes
            parts[part].flops += work.flops
    return {name: parts[name] for name in PARTS if name in parts}
