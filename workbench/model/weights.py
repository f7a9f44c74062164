"""The weights as the forward pass names them: first as tensors in a file, then as a backend packed them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from workbench.model.config import Config
from workbench.model.tensors import Tensor, stacked

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Layer(Generic[T]):
    """One transformer block. Matrices that read the same input are stacked."""

    attn_norm: T
    qkv: T
    attn_out: T
    ffn_norm: T
    gate_up: T
    down: T


@dataclass(frozen=True)
class Weights(Generic[T]):
    """In a tied model, `output` is the very object that `embedding` is."""

    embedding: T
    layers: list[Layer[T]]
    output_norm: T
    output: T
    ngram_table: T | None

    def map(self, pack: Callable[[T], U]) -> "Weights[U]":
        """Apply `pack` to each tensor, once."""
        embedding = pack(self.embedding)
        layers = [Layer(*map(pack, vars(layer).values())) for layer in self.layers]
        output = embedding if self.output is self.embedding else pack(self.output)
        ngram_table = None if self.ngram_table is None else pack(self.ngram_table)
        return Weights(embedding, layers, pack(self.output_norm), output, ngram_table)


def arrange(config: Config, tensors: dict[str, Tensor]) -> Weights[Tensor]:
    """Group a file's tensors for the forward pass."""

    def layer(index: int) -> Layer[Tensor]:
        def get(*names: str) -> Any:
            parts = [tensors[f"blk.{index}.{name}.weight"] for name in names]
            return stacked(*parts) if len(parts) > 1 else parts[0]

        return Layer(
            attn_norm=get("attn_norm"),
            qkv=get("attn_q", "attn_k", "attn_v"),
            attn_out=get("attn_output"),
            ffn_norm=get("ffn_norm"),
            gate_up=get("ffn_gate", "ffn_up"),
            down=get("ffn_down"),
        )

    embedding = tensors["token_embd.weight"]
    layers = [layer(index) for index in range(config.layers)]
    output = tensors.get("output.weight", embedding)
    return Weights(embedding, layers, tensors["output_norm.weight"], output, tensors.get("ngram_embd.weight"))
