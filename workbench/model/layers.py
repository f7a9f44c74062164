"""What each layer remembers about a sequence. The cache, the backends and the cost model all work from this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from workbench.model.kv_rounding import head_bytes

RopeKind = Literal["usual", "local", "none"]  # `model/rope.py` makes the frequencies of each kind


@dataclass(frozen=True)
class Attention:
    """A layer that keeps a key and a value for each token that it may still attend to."""

    heads: int  # query heads
    kv_heads: int  # key heads, and as many value heads. Several query heads may share one (GQA).
    head_size: int  # values in one head
    window: int  # a token sees this many positions, its own included; 0 means all earlier positions
    rope: RopeKind
    kv_from: int | None = None  # an earlier layer whose keys and values it reads. It then computes and stores none.

    @property
    def rotated_heads(self) -> int:
        """The heads at the start of its `qkv` that RoPE turns: the queries, and its own keys if it has any."""
        return self.heads + (self.kv_heads if self.kv_from is None else 0)


@dataclass(frozen=True)
class Recurrent:
    """A layer that keeps one state for a whole sequence, however long that is. The state cannot be rewound."""

    state_shape: tuple[tuple[str, tuple[int, ...]], ...]  # the name and the shape of each of its float32 arrays

    @property
    def state_bytes(self) -> int:
        return sum(4 * math.prod(shape) for _, shape in self.state_shape)


@dataclass(frozen=True)
class Group:
    """Layers that need the same memory for a token, for equally long. vLLM calls this a KV cache group.

    Each group has its own pool of slots in the KV cache. Llama has one group. Gemma 3 has two: its global layers, and
    its sliding-window layers.
    """

    heads: int
    kv_heads: int
    head_size: int
    window: int
    layers: tuple[int, ...]  # their numbers in the model
    is_indexer: bool = False  # it holds the keys by which sparse attention chooses, and not attention's own

    def stored_as(self, kv_type: str) -> str:
        """An indexer's choice is all or nothing, so its keys are never rounded to 8 bits."""
        return "f16" if self.is_indexer and kv_type == "q8_0" else kv_type

    def slot_bytes(self, kv_type: str) -> int:
        """Return the bytes of one token's keys and values in all layers of the group."""
        return 2 * len(self.layers) * self.kv_heads * head_bytes(self.stored_as(kv_type), self.head_size)


def grouped(layers: Sequence[Attention | Recurrent]) -> tuple[Group, ...]:
    """Sort the layers that store keys and values into groups, in the order of each group's first layer."""
    members: dict[tuple[int, int, int, int], list[int]] = {}
    for number, layer in enumerate(layers):
        if isinstance(layer, Attention) and layer.kv_from is None:
            members.setdefault((layer.heads, layer.kv_heads, layer.head_size, layer.window), []).append(number)
    return tuple(Group(*needs, tuple(numbers)) for needs, numbers in members.items())
