"""What an estimate needs to know of a model: its tensors, and what each of its layers remembers.

A blueprint can describe models that the engine cannot run, such as DeepSeek's. It can also be cut into the *shard*
that one device holds under tensor parallelism.
"""

import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

from workbench.cost.scans import Scan
from workbench.cost.work import Cost, Work, recurrence_work
from workbench.errors import WorkbenchError
from workbench.model.config import Config
from workbench.model.kv_rounding import head_bytes
from workbench.model.layers import Attention

Shapes = dict[str, tuple[int, ...]]  # by GGUF name
# Every device holds these matrices whole: routers, and the projections into a latent.
NOT_SPLIT = re.compile(r"ffn_gate_inp|attn_q_a\.|attn_kv_a_mqa")


class Latent(NamedTuple):
    """Multi-head latent attention (MLA). It caches one short vector for a token, which gives all heads' K and V."""

    heads: int
    latent_size: int  # with the part of the key that RoPE turns
    key_size: int
    value_size: int


def _head_bytes(kv_type: str, size: int) -> int:
    return size if kv_type == "fp8" else head_bytes(kv_type, size)


@dataclass(frozen=True)
class Blueprint:
    """A blueprint names its sizes as a `Config` does, so that the cost model can take either."""

    layers: int
    width: int
    vocab_size: int
    context: int
    tied: bool
    shapes: Shapes = field(repr=False)
    attention_layers: dict[int, Attention | Latent] = field(repr=False)
    experts: int = 0
    experts_used: int = 0
    shared_kv_layers: int = 0
    state_bytes: int = 0  # of one sequence, in all recurrent layers
    state_flops: float = 0  # for one row

    @classmethod
    def of(cls, config: Config) -> Self:
        sizes = (config.layers, config.width, config.vocab_size, config.context, config.tied)
        mixture = (config.experts, config.experts_used)
        states = (config.state_bytes, recurrence_work(config, 1).flops)
        return cls(
            *sizes, config.tensor_shapes(), dict(config.attention_layers), *mixture, config.shared_kv_layers, *states
        )

    def tensor_shapes(self) -> Shapes:
        return self.shapes

    @property
    def total_weights(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def kv_layers(self) -> int:
        return self.layers - self.shared_kv_layers

    @cached_property
    def expert_layers(self) -> int:
        return sum(name.endswith("ffn_down_exps.weight") for name in self.shapes)

    @property
    def recurrence(self) -> Work:
        """A step reads and writes each of its sequences' states."""
        return Work(2 * self.state_bytes, self.state_flops)

    def cost(self, per_weight: dict[str, float]) -> Cost:
        """`per_weight` has the bytes of one weight in each tensor."""
        return Cost.of_sizes(self, lambda name, weights: weights * per_weight[name])

    def nbytes(self, per_weight: dict[str, float]) -> int:
        return round(sum(math.prod(shape) * per_weight[name] for name, shape in self.shapes.items()))

    def scans(self, kv_type: str) -> list[Scan]:
        """Return how each kind of attention layer reads the cache."""
        kinds: dict[Scan, int] = {}
        for layer in self.attention_layers.values():
            if isinstance(layer, Latent):
                flops = 2 * layer.heads * (layer.key_size + layer.value_size)
                scan = Scan(1, _head_bytes(kv_type, layer.latent_size), flops)
            else:
                size = 2 * layer.kv_heads * _head_bytes(kv_type, layer.head_size)
                flops = 4 * layer.heads * layer.head_size
                scan = Scan(1, size, flops, layer.window, only_logit_rows=layer.kv_from is not None)
            kinds[scan] = kinds.get(scan, 0) + 1
        return [scan._replace(layers=count) for scan, count in kinds.items()]

    def can_split(self, devices: int) -> bool:
        return not any(layer.heads % devices for layer in self.attention_layers.values())

    def shard(self, devices: int) -> Self:
        """Return what each of so many devices holds. Each has a whole K/V head at least, and all of a latent."""
        if not self.can_split(devices):
            heads = next(iter(self.attention_layers.values())).heads
            raise WorkbenchError(
                f"Tensor parallelism gives each device whole heads, and {devices} devices do not divide this model's "
                f"{heads}. Take a number that does."
            )

        def part(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
            if len(shape) == 1 or NOT_SPLIT.search(name):
                return shape
            pieces = devices
            if name.endswith(("attn_k.weight", "attn_v.weight")):
                pieces = min(devices, getattr(self.attention_layers[int(name.split(".")[1])], "kv_heads", devices))
            return (*shape[:-2], -(-shape[-2] // pieces), shape[-1])  # only the count matters, and not the axis

        def own_heads(layer: Attention | Latent) -> Attention | Latent:
            if isinstance(layer, Latent):
                return layer._replace(heads=layer.heads // devices)
            return replace(layer, heads=layer.heads // devices, kv_heads=-(-layer.kv_heads // devices))

        return replace(
            self,
            shapes={name: part(name, shape) for name, shape in self.shapes.items()},
            attention_layers={number: own_heads(layer) for number, layer in self.attention_layers.items()},
            state_bytes=self.state_bytes // devices,
            state_flops=self.state_flops / devices,
        )
