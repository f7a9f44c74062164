"""What a step must do at the least, counted from the model's shape. Nothing here is timed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from workbench.cost.scans import scans
from workbench.errors import instance_of, real_number, whole_number
from workbench.model.config import CONVOLUTIONS, LOOKED_UP, ROUTER, Config
from workbench.model.formats import DEFAULT_KV_TYPE, FORMATS, Type, main_format
from workbench.model.model import Model
from workbench.sources.outline import Outline

GIGA = 1e9
DELTA_FLOPS = 7  # for each value of a delta layer's state: its decay, and a multiply-add to look up, correct and query


class Sized(Protocol):
    """A `Config`, or a `Blueprint` of a model that the engine may not run."""

    @property
    def tied(self) -> bool: ...

    @property
    def kv_layers(self) -> int: ...

    @property
    def experts(self) -> int: ...

    @property
    def experts_used(self) -> int: ...

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]: ...


def _is_multiplied_by(config: Sized, name: str, shape: tuple[int, ...]) -> bool:
    """Tables are only looked up, and convolutions count in `recurrence_work`. A shared expert's gate has one row."""
    if name == "token_embd.weight":
        return config.tied
    is_matrix = len(shape) > 1 or name.endswith(f"{ROUTER}_shexp.weight")
    return is_matrix and name not in LOOKED_UP and not name.endswith(CONVOLUTIONS)


def _serves_only_logits(config: Sized, name: str) -> bool:
    if name.startswith("blk."):
        return int(name.split(".")[1]) >= config.kv_layers
    return name.startswith(("output", "token_embd"))


@dataclass(frozen=True)
class Cost:
    """The matrices that a step multiplies by. Each weight is read once a step and costs 2 FLOPs a row.

    Every row goes through those of `layer_weights`, and only a row with logits through those of `output_weights`. The
    latter are the output matrix, and in Gemma 4 also the last layers, which store no keys and values.
    In a mixture, the figures are of one row: they count only the experts that it uses.
    """

    layer_weights: int
    layer_bytes: int
    output_weights: int
    output_bytes: int
    idle_bytes: int = 0  # of the experts that one row does not use
    used_share: float = 1.0  # of the experts, by one row
    output_idle_bytes: int = 0  # like `idle_bytes`, in the layers that only rows with logits go through

    @classmethod
    def of_sizes(cls, config: Sized, nbytes: Callable[[str, int], float]) -> "Cost":
        """`nbytes` takes a tensor's name and its number of weights."""
        share = config.experts_used / config.experts if config.experts else 1.0

        def totals(of_output: bool) -> tuple[int, int, int]:
            weights = used_bytes = all_bytes = 0.0
            for name, shape in config.tensor_shapes().items():
                if _is_multiplied_by(config, name, shape) and _serves_only_logits(config, name) == of_output:
                    used = share if len(shape) == 3 else 1
                    size = nbytes(name, math.prod(shape))
                    weights += used * math.prod(shape)
                    used_bytes += used * size
                    all_bytes += size
            return round(weights), round(used_bytes), round(all_bytes - used_bytes)

        layer_weights, layer_bytes, idle_bytes = totals(of_output=False)
        output_weights, output_bytes, output_idle_bytes = totals(of_output=True)
        return cls(layer_weights, layer_bytes, output_weights, output_bytes, idle_bytes, share, output_idle_bytes)

    @classmethod
    def of(cls, model: Model) -> "Cost":
        instance_of("The model", model, Model, "a model from wb.load()")
        return cls.of_sizes(model.config, lambda name, _: model.tensors[name].nbytes)

    @classmethod
    def of_outline(cls, model: Outline) -> "Cost":
        sizes = model.sizes()
        return cls.of_sizes(model.config, lambda name, _: sizes[name])

    @classmethod
    def of_shape(cls, config: Config, bytes_per_weight: float) -> "Cost":
        instance_of("config", config, Config, "a model's config")
        real_number("bytes_per_weight", bytes_per_weight, 0)
        return cls.of_sizes(config, lambda _, weights: weights * bytes_per_weight)

    def layer_bytes_for(self, rows: float) -> float:
        """Each further row may choose experts that none has chosen yet. It is taken to choose at random."""
        count = rows if type(rows) is int and rows > 0 else real_number("rows", rows, 1)  # each simulated step asks
        return self.layer_bytes + self.idle_bytes * (1 - (1 - self.used_share) ** (count - 1))

    def output_bytes_for(self, logit_rows: float) -> float:
        """Return the further bytes that a step reads if this many of its rows get logits."""
        if not logit_rows:
            return 0
        return self.output_bytes + self.output_idle_bytes * (1 - (1 - self.used_share) ** (logit_rows - 1))

    @property
    def output_share(self) -> float:
        """The share of a full step's bytes that only logits need."""
        return self.output_bytes / (self.layer_bytes + self.output_bytes)


class Roofs(NamedTuple):
    """A machine's limits, each per second."""

    bandwidth: float
    float_rate: float
    integer_rate: float


class Work(NamedTuple):
    bytes: float
    flops: float
    integers: bool = False

    def seconds(self, roofs: Roofs) -> float:
        """Reading and arithmetic overlap, so the slower of the two sets the time."""
        return max(
            self.bytes / roofs.bandwidth, self.flops / (roofs.integer_rate if self.integers else roofs.float_rate)
        )


def _scan_work(config: Config, rows: int, depth: int, kv_type: str, of_indexer: bool) -> Work:
    amounts = [scan.work(rows, depth, 1) for scan in scans(config, kv_type) if scan.is_indexer == of_indexer]
    return Work(sum(size for size, _ in amounts), sum(flops for _, flops in amounts))


def attention_work(config: Config, rows: int, depth: int, kv_type: str = DEFAULT_KV_TYPE) -> Work:
    """In all attention layers: K and V are read once, and each row multiplies by every K and V that it sees."""
    return _scan_work(config, rows, depth, kv_type, of_indexer=False)


def choosing_work(config: Config, rows: int, depth: int, kv_type: str = DEFAULT_KV_TYPE) -> Work:
    """Before sparse attention, each row scores one key for every whole block. So this still grows with the depth."""
    return _scan_work(config, rows, depth, kv_type, of_indexer=True)


def recurrence_work(config: Config, rows: int) -> Work:
    """In all recurrent layers: a sequence's state is read and written once, at any depth, and each row updates it."""
    taps = sum(math.prod(shape) for name, shape in config.tensor_shapes().items() if name.endswith(CONVOLUTIONS))
    deltas = sum(math.prod(shape) for (_, name), shape in config.state_shapes.items() if name == "delta")
    return Work(2 * config.state_bytes, rows * (2 * taps + DELTA_FLOPS * deltas))


def step_work(
    config: Config, weight_type: str, rows: int, depth: int, kv_type: str = DEFAULT_KV_TYPE
) -> dict[str, Work]:
    """A step of `rows` rows of one sequence after `depth` tokens, with logits for the last."""
    weights = main_format(weight_type)
    cost = Cost.of_shape(config, weights.bytes_per_value)
    widening = max(0, FORMATS[Type.Q6_K].bytes_per_value - weights.bytes_per_value)  # the output is never narrower
    output_bytes = cost.output_bytes + widening * config.vocab_size * config.width
    integers = weights.integers
    work = {
        "layers": Work(cost.layer_bytes_for(rows), 2 * cost.layer_weights * rows, integers),
        "attention": attention_work(config, rows, depth, kv_type),
        "logits": Work(output_bytes, 2 * cost.output_weights, integers),
    }
    if config.sparse_budget:
        work["choosing blocks"] = choosing_work(config, rows, depth, kv_type)
    if config.recurrent_layers:
        work["recurrence"] = recurrence_work(config, rows)
    return work


def predicted_seconds(config: Config, weight_type: str, rows: int, depth: int, roofs: Roofs) -> float:
    instance_of("weight_type", weight_type, str, 'a name such as "q8_0"')
    whole_number("rows", rows, 1)
    whole_number("depth", depth, 0)
    for name, roof in instance_of("roofs", roofs, Roofs, "a lab.Roofs")._asdict().items():
        real_number(f"The roofs' {name}", roof, 1e-9)
    return sum(work.seconds(roofs) for work in step_work(config, weight_type, rows, depth).values())
