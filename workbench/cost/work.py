"""What a step must do at the least, counted from the model's shape. Nothing here is timed."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from workbench.errors import instance_of, real_number, whole_number
from workbench.model.config import Config
from workbench.model.formats import DEFAULT_KV_TYPE, FORMATS, Type, main_format
from workbench.model.model import Model
from workbench.sources.outline import Outline

GIGA = 1e9


@dataclass(frozen=True)
class Cost:
    """The matrices that a step multiplies by. Each weight is read once a step and costs 2 FLOPs a row.

    In a mixture, the layers' figures are of one row: they count only the experts that it uses.
    """

    layer_weights: int
    layer_bytes: int
    output_weights: int
    output_bytes: int
    idle_bytes: int = 0  # of the experts that one row does not use
    used_share: float = 1.0  # of the experts, by one row

    @classmethod
    def _of_sizes(cls, config: Config, nbytes: Callable[[str, int], float]) -> "Cost":
        """`nbytes` takes a tensor's name and its number of weights."""
        share = config.experts_used / config.experts if config.experts else 1.0
        weights = used_bytes = all_bytes = 0.0
        for name, shape in config.tensor_shapes().items():
            if name.startswith("blk.") and len(shape) > 1:
                used = share if len(shape) == 3 else 1
                size = nbytes(name, math.prod(shape))
                weights += used * math.prod(shape)
                used_bytes += used * size
                all_bytes += size
        output = config.vocab_size * config.width
        output_bytes = nbytes("token_embd.weight" if config.tied else "output.weight", output)
        return cls(round(weights), round(used_bytes), output, round(output_bytes), round(all_bytes - used_bytes), share)

    @classmethod
    def of(cls, model: Model) -> "Cost":
        instance_of("The model", model, Model, "a model from wb.load()")
        return cls._of_sizes(model.config, lambda name, _: model.tensors[name].nbytes)

    @classmethod
    def of_outline(cls, model: Outline) -> "Cost":
        sizes = model.sizes()
        return cls._of_sizes(model.config, lambda name, _: sizes[name])

    @classmethod
    def of_shape(cls, config: Config, bytes_per_weight: float) -> "Cost":
        instance_of("config", config, Config, "a model's config")
        real_number("bytes_per_weight", bytes_per_weight, 0)
        return cls._of_sizes(config, lambda _, weights: weights * bytes_per_weight)

    def layer_bytes_for(self, rows: float) -> float:
        """Each further row may choose experts that none has chosen yet. It is taken to choose at random."""
        count = rows if type(rows) is int and rows > 0 else real_number("rows", rows, 1)  # each simulated step asks
        return self.layer_bytes + self.idle_bytes * (1 - (1 - self.used_share) ** (count - 1))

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


def attention_work(config: Config, rows: int, depth: int, kv_type: str = DEFAULT_KV_TYPE) -> Work:
    """In all layers: K and V are read once, and each row multiplies by every K and V that it sees."""
    seen = cells = 0.0
    for window, layers in Counter(config.windows).items():
        seen += layers * sum(min(depth + row + 1, window or math.inf) for row in range(rows))
        cells += layers * (min(depth + 1, window or math.inf) + rows - 1)
    return Work(config.kv_bytes_per_token(kv_type) // config.layers * cells, 4 * config.heads * config.head_size * seen)


def step_work(
    config: Config, weight_type: str, rows: int, depth: int, kv_type: str = DEFAULT_KV_TYPE
) -> dict[str, Work]:
    """A step of `rows` rows of one sequence after `depth` tokens, with logits for the last."""
    weights = main_format(weight_type)
    cost = Cost.of_shape(config, weights.bytes_per_value)
    output_bytes = max(cost.output_bytes, cost.output_weights * FORMATS[Type.Q6_K].bytes_per_value)  # never narrower
    integers = weights.integers
    return {
        "layers": Work(cost.layer_bytes_for(rows), 2 * cost.layer_weights * rows, integers),
        "attention": attention_work(config, rows, depth, kv_type),
        "logits": Work(output_bytes, 2 * cost.output_weights, integers),
    }


def predicted_seconds(config: Config, weight_type: str, rows: int, depth: int, roofs: Roofs) -> float:
    instance_of("weight_type", weight_type, str, 'a name such as "q8_0"')
    whole_number("rows", rows, 1)
    whole_number("depth", depth, 0)
    for name, roof in instance_of("roofs", roofs, Roofs, "a lab.Roofs")._asdict().items():
        real_number(f"The roofs' {name}", roof, 1e-9)
    return sum(work.seconds(roofs) for work in step_work(config, weight_type, rows, depth).values())
