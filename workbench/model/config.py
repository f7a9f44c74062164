"""A model's shape: the numbers that the forward pass needs, and the tensors that they imply."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from workbench.errors import WorkbenchError, one_of, real_number, truth_value, whole_number, whole_numbers
from workbench.model.family import FAMILIES, Family
from workbench.model.formats import DEFAULT_KV_TYPE, kv_type_named
from workbench.model.layers import Attention, Group, RopeKind, grouped
from workbench.model.ngrams import NGrams

Shapes = dict[str, tuple[int, ...]]
ROUTER = "ffn_gate_inp"
ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


@dataclass(frozen=True)
class Config:
    """Sizes are counts of values, not bytes."""

    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    context: int  # the longest sequence that the model was trained on
    architecture: str = "llama"
    tied: bool = False  # the embedding table doubles as the output matrix
    norm_eps: float = 1e-5
    window: int = 0  # a token sees only this many positions, its own included; 0 is all

    rope_base: float = 10000.0
    unrotated: int = 0  # values at the end of each head that RoPE leaves alone
    rope_scale: float = 1.0  # positions are divided by it
    yarn: bool = False  # ... but only for the slow pairs
    rope_gain: float = 1.0  # multiplies the rotated values of Q and K
    original_context: int = 0  # before the context was stretched; 0 if it never was

    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what a layer adds
    logit_divisor: float = 1.0
    score_scale: float = 0.0  # 0 is the usual 1 / sqrt(head_size)

    ngram_size: int = 0  # with 2 or more, the model embeds n-grams: see `NGrams`
    ngram_heads: int = 0
    ngram_rows: int = 0

    global_layers: tuple[int, ...] = ()  # these have `global_window` in place of `window`; the others are local
    global_window: int = 0
    local_rope_base: float = 0.0  # if not 0, local layers have it in place of `rope_base`, and no scaling

    experts: int = 0  # in a mixture, each layer has so many feed-forward parts of `ffn_width`
    experts_used: int = 0  # ... and each row goes through so many of them

    def __post_init__(self) -> None:
        sizes = ("width", "ffn_width", "heads", "kv_heads", "head_size", "vocab_size", "context")
        limits = {"layers": (1, 4096)} | dict.fromkeys(sizes, (1, 2**31 - 1))
        limits |= dict.fromkeys(("window", "global_window", "unrotated", "original_context"), (0, 2**31 - 1))
        limits |= dict.fromkeys(("ngram_size", "ngram_heads", "ngram_rows", "experts", "experts_used"), (0, 2**31 - 1))
        if self.ngram_size:
            limits |= {"ngram_size": (2, 8), "ngram_heads": (1, 16), "ngram_rows": (2, 10**8)}
        if self.experts or self.experts_used:
            limits |= {"experts": (1, 4096), "experts_used": (1, self.experts)}
        checked: dict[str, Any] = {}  # as Python's own types, which a GGUF file can hold
        for name, (low, high) in limits.items():
            checked[name] = whole_number(f"The model's {name}", getattr(self, name), low, high)
        scales = ("rope_scale", "rope_gain", "embedding_scale", "residual_scale", "logit_divisor")
        least = {"norm_eps": 0, "score_scale": 0, "rope_base": 2, "local_rope_base": 2 if self.local_rope_base else 0}
        for name, lowest in (least | dict.fromkeys(scales, 1e-6)).items():
            checked[name] = real_number(f"The model's {name}", getattr(self, name), lowest)
        for name in ("tied", "yarn"):
            checked[name] = truth_value(f"The model's {name}", getattr(self, name))
        global_layers = whole_numbers("The model's global_layers", self.global_layers, 0, 4095)
        vars(self).update(checked, global_layers=tuple(global_layers.tolist()))
        one_of("The model's architecture", self.architecture, FAMILIES)
        if self.experts and (self.family.fused or self.family.post_norms):
            raise WorkbenchError(f"The engine runs no mixture of experts with the architecture {self.architecture}.")
        if self.heads % self.kv_heads or self.head_size % 2 or self.rotated % 2 or self.rotated < 0:
            raise WorkbenchError(
                f"The model has {self.heads} heads of size {self.head_size} ({self.rotated} rotated) over "
                f"{self.kv_heads} key/value heads. The sizes must be even, and the heads must divide evenly."
            )
        if self.ngrams and self.width % self.ngrams.heads:
            raise WorkbenchError(f"The model's n-gram heads do not divide its width of {self.width}.")

    @property
    def family(self) -> Family:
        return FAMILIES[self.architecture]

    @functools.cached_property
    def ngrams(self) -> NGrams | None:
        return NGrams(self.ngram_size, self.ngram_heads, self.ngram_rows, self.vocab_size) if self.ngram_size else None

    @property
    def rotated(self) -> int:
        return self.head_size - self.unrotated

    @functools.cached_property
    def layer_descriptions(self) -> tuple[Attention, ...]:
        """What each layer attends to and remembers. The fields above are a file's short way to say this."""
        return tuple(map(self._describe, range(self.layers)))

    def _describe(self, layer: int) -> Attention:
        is_global = layer in self.global_layers
        rope: RopeKind = "local" if self.local_rope_base and not is_global else "usual"
        if self.family.no_rope_every and (layer + 1) % self.family.no_rope_every == 0:
            rope = "none"
        window = self.global_window if is_global else self.window
        return Attention(self.heads, self.kv_heads, self.head_size, window, rope)

    @functools.cached_property
    def groups(self) -> tuple[Group, ...]:
        """The groups of layers that share a pool in the KV cache."""
        return grouped(self.layer_descriptions)

    @functools.cached_property
    def group_of(self) -> dict[int, int]:
        """For each layer, the index of its group in `groups`."""
        return {layer: number for number, group in enumerate(self.groups) for layer in group.layers}

    @functools.cached_property
    def windows(self) -> tuple[int, ...]:
        """Each layer's sliding window; 0 means that it sees all positions."""
        return tuple(layer.window for layer in self.layer_descriptions)

    @property
    def input_scale(self) -> float:
        """What a token's row of the embedding table is multiplied by."""
        return self.embedding_scale * (math.sqrt(self.width) if self.family.scales_embedding else 1)

    @property
    def attention_scale(self) -> float:
        return self.score_scale or 1 / math.sqrt(self.head_size)

    def kv_bytes_per_token(self, kv_type: str = DEFAULT_KV_TYPE) -> int:
        """Return the bytes of one token's keys and values in all layers."""
        return sum(group.slot_bytes(kv_type_named(kv_type)) for group in self.groups)

    def visible_kv_bytes(self, tokens: int, kv_type: str = DEFAULT_KV_TYPE) -> int:
        """Return the bytes that attention reads after `tokens` tokens. A layer reads no more than its window."""
        real_number("tokens", tokens, 0)
        kv_type = kv_type_named(kv_type)
        return sum(min(tokens, group.window or tokens) * group.slot_bytes(kv_type) for group in self.groups)

    @property
    def total_weights(self) -> int:
        return sum(map(math.prod, self.tensor_shapes().values()))

    @property
    def active_weights(self) -> int:
        """Without the experts that a token does not go through."""
        return self.total_weights - self.layers * (self.experts - self.experts_used) * 3 * self.width * self.ffn_width

    def experts_touched(self, rows: float) -> float:
        """Of one layer, on average, if each row chose its experts at random."""
        rows = real_number("rows", rows, 0)
        return self.experts * (1 - (1 - self.experts_used / self.experts) ** rows) if self.experts else 0

    def layer_matrices(self) -> Shapes:
        """The (outputs, inputs) of each matrix in a layer. The experts' are (experts, outputs, inputs)."""
        width = self.width
        ffn = self.ffn_width
        q = self.heads * self.head_size
        kv = self.kv_heads * self.head_size
        if self.family.fused:
            rows = {"attn_qkv": q + 2 * kv, "ffn_up": 2 * ffn}
        else:
            rows = {"attn_q": q, "attn_k": kv, "attn_v": kv, "ffn_gate": ffn, "ffn_up": ffn}
        shapes: Shapes = {name: (count, width) for name, count in rows.items()}
        shapes |= {"attn_output": (width, q), "ffn_down": (width, ffn)}
        if self.experts:
            for name in ("ffn_gate", "ffn_up", "ffn_down"):
                shapes[f"{name}_exps"] = (self.experts, *shapes.pop(name))
            shapes[ROUTER] = (self.experts, width)
        return shapes

    def _in_every_layer(self, shapes: Shapes) -> Shapes:
        return {f"blk.{index}.{name}": shape for index in range(self.layers) for name, shape in shapes.items()}

    def tensor_shapes(self) -> Shapes:
        """Every tensor that a model of this shape must have, by GGUF name."""
        matrices = self.layer_matrices()
        layer = matrices | dict.fromkeys(("attn_norm", "ffn_norm"), (self.width,))
        shapes: Shapes = {"token_embd": (self.vocab_size, self.width), "output_norm": (self.width,)}
        if self.family.qk_norm:
            layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_size,))
        if self.family.post_norms:
            layer |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (self.width,))
        if not self.tied:
            shapes["output"] = shapes["token_embd"]
        if self.ngrams:
            shapes["ngram_embd"] = (int(self.ngrams.primes.sum()), self.width // self.ngrams.heads)
        biases = self._in_every_layer({f"{name}.bias": matrices[name][:1] for name in self.family.biased})
        return {f"{name}.weight": shape for name, shape in (shapes | self._in_every_layer(layer)).items()} | biases

    def optional_shapes(self) -> Shapes:
        """The tensors that it may have besides."""
        matrices = {} if self.family.large_activations else self.layer_matrices()
        biases: Shapes = {f"{name}.bias": shape[:1] for name, shape in matrices.items() if len(shape) == 2}
        return self._in_every_layer(biases) | dict.fromkeys(ROPE_FACTORS, (self.rotated // 2,))
