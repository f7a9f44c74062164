"""What each layer remembers about a sequence. The cache, the backends and the cost model all work from this."""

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

    def slot_bytes(self, kv_type: str) -> int:
        """Return the bytes of one token's keys and values in all layers of the group."""
        return 2 * len(self.layers) * self.kv_heads * head_bytes(kv_type, self.head_size)


def grouped(layers: Sequence[Attention]) -> tuple[Group, ...]:
    """Sort layers into groups, in the order of each group's first layer. RoPE does not affect the group."""
    members: dict[tuple[int, int, int, int], list[int]] = {}
    for number, layer in enumerate(layers):
        members.setdefault((layer.heads, layer.kv_heads, layer.head_size, layer.window), []).append(number)
    return tuple(Group(*needs, tuple(numbers)) for needs, numbers in members.items())
