"""The weights as the forward pass names them: first as tensors in a file, then as a backend has packed them.

There is a class for each kind of layer, and `engine/forward.py` has a function for each. `arrange.py` fills them.
A matrix carries its bias, if it has one. Matrices that take the same input are stacked into one.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")


class Part:
    """Some weights, and the parts inside them. A field is a tensor, a part, a list of parts, a float or None."""

    def map(self, pack: Callable[[Any], Any]) -> Self:
        """Return the same with `pack` applied to each tensor. A tensor that stands in two places is packed once."""
        done: dict[int, Any] = {}

        def mapped(value: Any) -> Any:
            if value is None or isinstance(value, float):
                return value
            if isinstance(value, list):
                return list(map(mapped, value))
            if isinstance(value, Part):
                return type(value)(*map(mapped, vars(value).values()))
            if id(value) not in done:
                done[id(value)] = pack(value)
            return done[id(value)]

        result: Self = mapped(self)
        return result

    def named(self) -> Iterator[tuple[str, Any]]:
        """Yield each tensor with the name of its field."""
        for name, value in vars(self).items():
            for item in value if name == "layers" else [value]:
                if isinstance(item, Part):
                    yield from item.named()
                elif item is not None and not isinstance(item, float):
                    yield name, item


@dataclass(frozen=True)
class Layer(Part, Generic[T]):
    """Llama's layer, which most families share."""

    attn_norm: T
    qkv: T
    attn_out: T
    ffn_norm: T
    gate_up: T
    down: T
    qk_norm: T | None  # for all heads of Q and then of K
    attn_post_norm: T | None = None
    ffn_post_norm: T | None = None
    router: T | None = None  # with one, `gate_up` and `down` hold a matrix for each expert


# The parts of hybrid layers. A *mixer* is whatever carries information from earlier tokens to this one.


@dataclass(frozen=True)
class ShortConvolution(Part, Generic[T]):
    """LFM2's mixer."""

    mixer_in: T  # two gates and the input, each as wide as the model
    taps: T  # a vector: all channels' oldest tap first


@dataclass(frozen=True)
class GatedDelta(Part, Generic[T]):
    """Qwen3.5's recurrent mixer."""

    mixer_in: T  # q, k and v; the output gate; beta; alpha
    taps: T
    decay: T  # for each value head; negative
    decay_bias: T
    head_norm: T  # for all value heads


@dataclass(frozen=True)
class Indexer(Part, Generic[T]):
    """It chooses the blocks of tokens that sparse attention reads."""

    index_qk: T  # all query heads, and one key
    query_norm: T  # for all query heads
    key_norm: T


@dataclass(frozen=True)
class GatedAttention(Part, Generic[T]):
    """Qwen3.5's other mixer."""

    qkv: T  # and then the output gate
    qk_norm: T
    indexer: Indexer[T] | None


@dataclass(frozen=True)
class FeedForward(Part, Generic[T]):
    gate_up: T
    down: T


@dataclass(frozen=True)
class Mixture(Part, Generic[T]):
    """Routed experts, and one shared expert that every token goes through."""

    router: T
    experts: FeedForward[T]  # a matrix for each expert
    shared: FeedForward[T]
    shared_gate: T  # one output


@dataclass(frozen=True)
class HybridLayer(Part, Generic[T]):
    """A layer of LFM2 or Qwen3.5: Llama's, with another mixer."""

    mixer_norm: T
    mixer: ShortConvolution[T] | GatedDelta[T] | GatedAttention[T]
    attn_out: T
    ffn_norm: T
    ffn: FeedForward[T] | Mixture[T]


@dataclass(frozen=True)
class StreamMix(Part, Generic[T]):
    """How a block reads qwen4exp's residual streams, and writes back to them."""

    norm: T
    stream_down: T  # and then, unless the head reads them, one output for each stream: how much of the result it gets
    stream_up: T


@dataclass(frozen=True)
class NGramInput(Part, Generic[T]):
    """How qwen4exp's n-gram embeddings enter its streams."""

    ngram_table: T
    ngram_kv: T  # a key for each stream, and one value
    key_norm: T
    query_norm: T
    conv_norm: T
    taps: T


@dataclass(frozen=True)
class StreamLayer(Part, Generic[T]):
    """A layer of qwen4exp: Qwen3.5's blocks, between several residual streams."""

    ngrams: NGramInput[T] | None
    mixer_mix: StreamMix[T]
    mixer: GatedDelta[T] | GatedAttention[T]
    attn_out: T
    ffn_mix: StreamMix[T]
    ffn: Mixture[T]


@dataclass(frozen=True)
class GemmaExperts(Part, Generic[T]):
    """The routed experts that stand beside a Gemma 4 layer's dense feed-forward part."""

    dense_post_norm: T
    router_norm: T
    router: T
    norm: T
    experts: FeedForward[T]
    scales: T  # for each expert
    post_norm: T


@dataclass(frozen=True)
class LayerInput(Part, Generic[T]):
    """How a Gemma 4 layer takes in its own embedding of the token."""

    input_gate: T
    input_out: T
    post_norm: T


@dataclass(frozen=True)
class Gemma4Layer(Part, Generic[T]):
    attn_norm: T
    qkv: T  # only Q, in a layer that reads another's keys and values
    head_norm: T  # for all of those heads
    attn_out: T
    attn_post_norm: T
    ffn_norm: T
    ffn: FeedForward[T]
    mixture: GemmaExperts[T] | None
    ffn_post_norm: T
    input: LayerInput[T] | None
    output_scale: float


@dataclass(frozen=True)
class LayerEmbeddings(Part, Generic[T]):
    """Gemma 4 gives each layer a small embedding of its own: a row of a table, plus a projection of the usual one."""

    layer_table: T
    layer_projection: T
    norm: T  # for all layers


@dataclass(frozen=True)
class Weights(Part, Generic[T]):
    """In a tied model, `output` is the very object that `embedding` is."""

    embedding: T
    layers: list[Any]  # each a Layer, HybridLayer, StreamLayer or Gemma4Layer
    output_norm: T | StreamMix[T]
    output: T
    ngram_table: T | None
    layer_embeddings: LayerEmbeddings[T] | None = None

    def __iter__(self) -> Iterator[T]:
        """Yield each tensor, once."""
        return iter({id(tensor): tensor for _, tensor in self.named()}.values())
