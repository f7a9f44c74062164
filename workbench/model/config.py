"""A model's shape: the numbers that the forward pass needs, and the tensors that they imply."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from workbench.errors import WorkbenchError, real_number, whole_number
from workbench.model.gguf_reader import REQUIRED, GGUFFile
from workbench.model.ngrams import NGrams

ARCHITECTURES = ("llama", "workbench-ngram")

# Field of `Config` -> its GGUF key, after the architecture's prefix.
KEYS = {
    "layers": "block_count",
    "width": "embedding_length",
    "ffn_width": "feed_forward_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "head_size": "attention.key_length",
    "context": "context_length",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_base": "rope.freq_base",
}
# Fields that are 0 when the file lacks their key.
OPTIONAL_KEYS = {
    "window": "attention.sliding_window",
    "ngram_size": "ngram.size",
    "ngram_heads": "ngram.heads_per_order",
    "ngram_rows": "ngram.rows_per_head",
}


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
    norm_eps: float = 1e-5
    rope_base: float = 10000.0
    rope_scale: float = 1.0  # linear scaling: positions are divided by it
    tied: bool = False  # the embedding table doubles as the output matrix
    window: int = 0  # a token sees only this many positions, its own included; 0 is all
    ngram_size: int = 0  # with 2 or more, the model embeds n-grams: see `NGrams`
    ngram_heads: int = 0
    ngram_rows: int = 0
    architecture: str = "llama"

    def __post_init__(self) -> None:
        whole_number("The model's number of layers", self.layers, 1, 4096)
        for name in ("width", "ffn_width", "heads", "kv_heads", "head_size", "vocab_size", "context"):
            whole_number(f"The model's {name}", getattr(self, name), 1, 2**31 - 1)
        real_number("The model's norm_eps", self.norm_eps, 0)
        real_number("The model's rope_base", self.rope_base, 1)
        real_number("The model's rope_scale", self.rope_scale, 1e-6)
        whole_number("The model's window", self.window, 0, 2**31 - 1)
        if self.ngram_size:
            for name, low, high in (("ngram_size", 2, 8), ("ngram_heads", 1, 16), ("ngram_rows", 2, 10**8)):
                whole_number(f"The model's {name}", getattr(self, name), low, high)
            if self.width % ((self.ngram_size - 1) * self.ngram_heads):
                raise WorkbenchError(f"The model's n-gram heads do not divide its width of {self.width}.")
        if self.heads % self.kv_heads or self.head_size % 2:
            raise WorkbenchError(
                f"The model has {self.heads} heads of size {self.head_size} over {self.kv_heads} key/value heads. "
                "The size must be even, and the heads must divide evenly."
            )

    @functools.cached_property
    def ngrams(self) -> NGrams | None:
        return NGrams(self.ngram_size, self.ngram_heads, self.ngram_rows, self.vocab_size) if self.ngram_size else None

    @property
    def attention_scale(self) -> float:
        return 1 / math.sqrt(self.head_size)

    @property
    def kv_values_per_token(self) -> int:
        """The K and V values that one cell holds, over all layers."""
        return 2 * self.layers * self.kv_heads * self.head_size

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that a model of this shape must have, by GGUF name."""
        width, q_width, kv_width = self.width, self.heads * self.head_size, self.kv_heads * self.head_size
        layer: dict[str, tuple[int, ...]] = {
            "attn_norm": (width,),
            "attn_q": (q_width, width),
            "attn_k": (kv_width, width),
            "attn_v": (kv_width, width),
            "attn_output": (width, q_width),
            "ffn_norm": (width,),
            "ffn_gate": (self.ffn_width, width),
            "ffn_up": (self.ffn_width, width),
            "ffn_down": (width, self.ffn_width),
        }
        shapes: dict[str, tuple[int, ...]] = {"token_embd": (self.vocab_size, width), "output_norm": (width,)}
        shapes |= {f"blk.{index}.{name}": shape for index in range(self.layers) for name, shape in layer.items()}
        if not self.tied:
            shapes["output"] = (self.vocab_size, width)
        if self.ngrams:
            shapes["ngram_embd"] = (int(self.ngrams.primes.sum()), width // self.ngrams.heads)
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def metadata(self) -> dict[str, Any]:
        """The GGUF keys that `read_config` turns back into this config."""
        keys = {key: getattr(self, field) for field, key in KEYS.items()}
        keys |= {key: value for field, key in OPTIONAL_KEYS.items() if (value := getattr(self, field))}
        keys |= {"attention.value_length": self.head_size, "rope.dimension_count": self.head_size}
        if self.rope_scale != 1:
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": self.rope_scale}
        prefixed = {f"{self.architecture}.{key}": value for key, value in keys.items()}
        return {"general.architecture": self.architecture, **prefixed}


def read_config(file: GGUFFile) -> Config:
    """The config of a GGUF file. Whatever the engine cannot honour is refused, never ignored."""
    architecture = file.get("general.architecture", str)

    def get(key: str, kind: type, default: Any = REQUIRED) -> Any:
        return file.get(f"{architecture}.{KEYS.get(key, key)}", kind, default)

    def refuse(what: str) -> WorkbenchError:
        return WorkbenchError(f"{file.path} uses {what}, which the engine does not run. See docs/models.md.")

    if architecture not in ARCHITECTURES:
        raise refuse(f"the architecture {architecture!r}")
    heads, width = get("heads", int), get("width", int)
    head_size = get("head_size", int, width // max(heads, 1))
    if get("expert_count", int, 0):
        raise refuse("a mixture of experts")
    if {get("attention.value_length", int, head_size), get("rope.dimension_count", int, head_size)} != {head_size}:
        raise refuse("value heads or a rotated part of another size than its key heads")
    if (scaling := get("rope.scaling.type", str, "linear")) not in ("none", "linear"):
        raise refuse(f"{scaling!r} RoPE scaling")
    if get("rope.scaling.attn_factor", float, 1.0) != 1:
        raise refuse("a RoPE attention factor")
    factor = get("rope.scaling.factor", float, get("rope.scale_linear", float, 1.0))
    return Config(
        layers=get("layers", int),
        width=width,
        ffn_width=get("ffn_width", int),
        heads=heads,
        kv_heads=get("kv_heads", int, heads),
        head_size=head_size,
        vocab_size=len(file.get_list("tokenizer.ggml.tokens", str)),
        context=get("context", int),
        norm_eps=get("norm_eps", float),
        rope_base=get("rope_base", float, 10000.0),
        rope_scale=factor if factor and scaling == "linear" else 1.0,
        tied="output.weight" not in file.tensors,
        architecture=architecture,
        **{field: get(key, int, 0) for field, key in OPTIONAL_KEYS.items()},
    )
