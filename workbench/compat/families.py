"""`workbench.model.families`, where `halves` said what `rope_style` says."""

from dataclasses import dataclass

from workbench.model import family
from workbench.model.family import FAMILIES

__all__ = ["FAMILIES"]

family.Family.halves = property(lambda self: self.rope_style == "neox")  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]  # in a Hugging Face config.json
    halves: bool = False  # RoPE pairs value i of a head with value i + rotated/2, not with its neighbour
    biased: tuple[str, ...] = ()  # matrices that always have a bias; in any family, others may
    qk_norm: bool = False  # each head of Q and K is normalised before RoPE
    fused: bool = False  # the file stacks Q, K and V as `attn_qkv`, and gate and up as `ffn_up`

    @property
    def rope_style(self) -> str:
        return "neox" if self.halves else "interleaved"
