"""Seeded random models of named shapes. They talk nonsense, at exactly the speed of the real thing."""

import itertools
import math
import string
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType

from workbench.errors import WorkbenchError, one_of, whole_number
from workbench.model.blocks import random_blocks
from workbench.model.config import ROPE_FACTORS, ROUTER, Config, Shapes
from workbench.model.formats import WEIGHT_TYPES, main_format
from workbench.model.mixes import mixed_types
from workbench.model.ngrams import NGrams
from workbench.model.rope import proportional_factors
from workbench.model.tensors import Bytes, Tensor, Type, from_floats
from workbench.sources.config_keys import GEMMA_PERIOD, config_keys, every
from workbench.sources.family_keys import DELTA_PERIOD, GEMMA_LOCAL_BASE
from workbench.sources.gguf_reader import GGUFFile
from workbench.sources.gguf_writer import converted_matrices, write_gguf
from workbench.tokenizer.bpe import BYTE_OF

NGRAM_SHAPE = "ngram-64m"
END_TOKEN = 257  # of every random model's vocabulary
SLICE_NGRAM_ROWS = 50_000  # for each head


def gemma(*sizes: Any, window: int, rope_scale: float = 1.0) -> Config:
    """With what all sizes of Gemma 3 have in common."""
    config = replace(Config(*sizes), architecture="gemma3", tied=True, norm_eps=1e-6, window=window)
    config = replace(config, rope_base=1e6, rope_scale=rope_scale, local_rope_base=GEMMA_LOCAL_BASE)
    return replace(config, global_layers=every(GEMMA_PERIOD, config.layers))


def qwen35(*sizes: Any, architecture: str = "qwen35", **others: Any) -> Config:
    """With what Qwen3.5 and qwen4exp have in common: three gated delta layers, then one attention layer."""
    recurrent = tuple(layer for layer in range(sizes[0]) if (layer + 1) % DELTA_PERIOD)
    common = {"norm_eps": 1e-6, "rope_base": 1e7, "unrotated": 192, "conv_taps": 4, "delta_head_size": 128}
    fields: dict[str, Any] = common | others | {"architecture": architecture, "recurrent_layers": recurrent}
    return Config(*sizes, **fields)


def ngram_table(size: int, heads_per_order: int, rows_per_head: int, vocab_size: int) -> dict[str, Any]:
    """The fields of `Config` for qwen4exp's n-gram table, with made-up hash constants."""
    return NGrams.from_primes(size, heads_per_order, rows_per_head, vocab_size).as_fields() | {
        "ngram_end_token": END_TOKEN
    }


# A shape with a real model's name has the sizes in that model's config.json on Hugging Face.
# layers, width, ffn_width, heads, kv_heads, head_size, vocab_size, context
SHAPES = {
    "tiny": Config(2, 64, 160, 4, 2, 16, 512, 8192),
    "smollm2-135m": Config(30, 576, 1536, 9, 3, 64, 49152, 8192, rope_base=100000.0, tied=True),
    "llama-3.2-1b": Config(16, 2048, 8192, 32, 8, 64, 128256, 131072, rope_base=500000.0, tied=True),
    "tinyllama-1.1b": Config(22, 2048, 5632, 32, 4, 64, 32000, 2048),
    "mistral-7b": Config(32, 4096, 14336, 32, 8, 128, 32000, 32768, window=4096),
    "qwen2.5-0.5b": Config(24, 896, 4864, 14, 2, 64, 151936, 32768, "qwen2", tied=True, norm_eps=1e-6, rope_base=1e6),
    "qwen3-0.6b": Config(28, 1024, 3072, 16, 8, 128, 151936, 40960, "qwen3", tied=True, norm_eps=1e-6, rope_base=1e6),
    "deepseek-r1-distill-qwen-1.5b": Config(28, 1536, 8960, 12, 2, 128, 151936, 131072, "qwen2", norm_eps=1e-6),
    "phi-3-mini": Config(32, 3072, 8192, 32, 32, 96, 32064, 4096, "phi3", window=2047, original_context=4096),
    "granite-3.1-2b": Config(
        40,
        2048,
        8192,
        32,
        8,
        64,
        49155,
        131072,
        "granite",
        tied=True,
        rope_base=5e6,
        embedding_scale=12.0,
        residual_scale=0.22,
        logit_divisor=8.0,
        score_scale=0.015625,
    ),
    "smollm3-3b": Config(36, 2048, 11008, 16, 4, 128, 128256, 65536, "smollm3", True, 1e-6, rope_base=5e6),
    "gemma-3-270m": gemma(18, 640, 2048, 4, 1, 256, 262144, 32768, window=512),
    "gemma-3-1b": gemma(26, 1152, 6912, 4, 1, 256, 262144, 32768, window=512),
    "granite-3.1-1b-a400m": Config(
        *(24, 1024, 512, 16, 8, 64, 49155, 131072, "granitemoe"),
        tied=True,
        norm_eps=1e-6,
        rope_base=1.5e6,
        embedding_scale=12.0,
        residual_scale=0.22,
        logit_divisor=6.0,
        score_scale=0.015625,
        experts=32,
        experts_used=8,
    ),
    "ministral-3-3b": Config(
        *(26, 3072, 9216, 32, 8, 128, 131072, 262144, "mistral3"),
        tied=True,
        rope_base=1e6,
        rope_scale=16.0,
        yarn=True,
        original_context=16384,
        query_growth=0.1,
        yarn_log_multiplier=1.0,
    ),
    "lfm2-350m": Config(
        *(16, 1024, 4608, 16, 8, 64, 65536, 128000, "lfm2"),
        tied=True,
        rope_base=1e6,
        recurrent_layers=(0, 1, 3, 4, 6, 7, 9, 11, 13, 15),
        conv_taps=3,
    ),
    "qwen3.5-0.8b": qwen35(
        *(24, 1024, 3584, 8, 2, 256, 248320, 262144), tied=True, delta_key_heads=16, delta_value_heads=16
    ),
    "gemma-4-e2b": Config(
        *(35, 1536, 6144, 8, 1, 256, 262144, 131072, "gemma4"),
        tied=True,
        norm_eps=1e-6,
        window=512,
        rope_base=1e6,
        local_rope_base=GEMMA_LOCAL_BASE,
        score_scale=1.0,
        global_layers=every(5, 35),
        global_head_size=512,
        shared_kv_layers=20,
        ffn_widths=(6144,) * 15 + (12288,) * 20,
        layer_input_width=256,
        logit_cap=30.0,
    ),
    # Qwen3.8-Flash-Next's structure, head sizes and sparse budget, with fewer and narrower layers, heads and experts.
    "qwen4exp-small": qwen35(
        *(8, 512, 256, 8, 2, 256, 16384, 262144),
        architecture="qwen4exp",
        tied=True,
        delta_key_heads=2,
        delta_value_heads=6,
        experts=16,
        experts_used=2,
        shared_ffn_width=256,
        streams=4,
        stream_rank=64,
        sparse_budget=2048,
        sparse_block=4,
        indexer_heads=4,
        indexer_size=128,
        ngram_layer=1,
        ngram_width=32,
        ngram_taps=4,
        **ngram_table(3, 8, 40000, 16384),
    ),
    # No real model's shape: n-gram embeddings, and a window. 256k cells take 1.6 GB.
    NGRAM_SHAPE: Config(
        12,
        512,
        1536,
        8,
        2,
        64,
        32000,
        262144,
        tied=True,
        window=512,
        ngram_size=3,
        ngram_heads=4,
        ngram_rows=24000,
        architecture="workbench-ngram",
    ),
}


def _layers_with(config: Config, weights: int) -> int:
    """Return the fewest first layers in which a token meets this many weights, or else all layers."""
    for layer in range(config.layers):
        shapes = config.layer_matrices(layer).values()
        weights -= sum(math.prod(shape[-2:]) * (config.experts_used if len(shape) == 3 else 1) for shape in shapes)
        if weights <= 0:
            return layer + 1
    return config.layers


def sliced(config: Config, layers: int | None = None, weights: int = 50_000_000) -> Config:
    """Return a model's first layers, with a vocabulary cut in the same proportion.

    The matrices keep their shapes, and the logits their part of a step's work. By default, a token meets too many
    weights for a CPU's cache. A hybrid keeps at least one attention layer, and Gemma 4 at least one global layer.
    """
    layers = _layers_with(config, weights) if layers is None else whole_number("layers", layers, 1)
    needed = [min(config.attention_layers), config.ngram_layer, *config.global_layers[: bool(config.global_head_size)]]
    layers = min(config.layers, max(layers, max(needed) + 1))
    vocab_size = max(512, config.vocab_size * layers // config.layers)
    table = {}
    if config.ngram_sizes:
        rows = min(SLICE_NGRAM_ROWS, config.ngram_sizes[0])
        table = ngram_table(config.ngram_size, config.ngram_heads, rows, vocab_size)
    widths = config.ffn_widths[:layers]
    return replace(
        config,
        layers=layers,
        vocab_size=vocab_size,
        global_layers=tuple(index for index in config.global_layers if index < layers),
        recurrent_layers=tuple(index for index in config.recurrent_layers if index < layers),
        shared_kv_layers=max(0, layers - config.kv_layers),
        ffn_widths=widths if set(widths) != {config.ffn_width} else (),
        **table,
    )


def _vocabulary(size: int) -> dict[str, Any]:
    """Every byte, two control tokens, then all runs of two, three and four letters until it is full."""
    letters = "Ġ" + string.ascii_lowercase  # Ġ spells a space
    runs = (
        first + "".join(rest)
        for length in itertools.count(1)
        for first in letters
        for rest in itertools.product(letters[1:], repeat=length)
    )
    words = list(itertools.islice(runs, size - 258))
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*sorted(BYTE_OF, key=BYTE_OF.__getitem__), "<s>", "</s>", *words],
        "token_type": [
            int(TokenType.CONTROL if token in (256, END_TOKEN) else TokenType.NORMAL) for token in range(size)
        ],
        "merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "bos_token_id": 256,
        "eos_token_id": END_TOKEN,
        "add_bos_token": False,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _stored_shapes(config: Config) -> Shapes:
    """The tensors of a random model. Every real Gemma 4 also has RoPE factors and a scale for each layer."""
    optional = config.optional_shapes() if config.family.layer == "gemma4" else {}
    return config.tensor_shapes() | {name: shape for name, shape in optional.items() if name not in ROPE_FACTORS[1:]}


def _random_tensor(config: Config, name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """Matrices keep a signal's size. Norms and scales lie near 1, and biases near 0."""
    if name == ROPE_FACTORS[0]:
        return from_floats(name, proportional_factors(shape[0], shape[0] // 4))

    def read(start: int, stop: int) -> Bytes:
        generator = np.random.default_rng([seed, zlib.crc32(name.encode()), start])
        values = generator.standard_normal((stop - start, shape[-1]), np.float32)
        if len(shape) > 1 or ROUTER + "_shexp" in name:
            values *= shape[-1] ** -0.5
        elif name.endswith("ssm_a"):  # a typical head's state fades to 1/e in about 50 tokens
            values[:] = -np.exp(values) / 40
        else:
            values[:] = ("norm" in name or "scale" in name) + values / 8
        if name.endswith("attn_k_norm.weight") and config.family.layer == "gemma4":
            values *= shape[-1] ** -0.5  # its attention scores are not scaled
        return values.view(np.uint8)

    return Tensor(name, shape, Type.F32, read)


def _random_k_quant(name: str, shape: tuple[int, ...], kind: Type, seed: int) -> Tensor:
    """The workbench cannot round weights to a K-quant or to a table's entries, but any bits make valid blocks."""

    def read(start: int, stop: int) -> Bytes:
        generator = np.random.default_rng([seed, zlib.crc32(name.encode()), start])
        return random_blocks(generator, kind, stop - start, shape[-1], gain=5 * shape[-1] ** -0.5)

    return Tensor(name, shape, kind, read)


def write_random_model(config: Config, name: str, kind: Type | str, output: Path, seed: int = 0) -> None:
    """`kind` is a tensor type, or the name of a mix such as "q4_k_m".

    The same seed gives the same weights in every type, up to rounding. K-quants are the exception.
    """
    seed = whole_number("seed", seed, 0)
    weight_type = kind if isinstance(kind, str) else kind.name.lower()
    tensors = [_random_tensor(config, tensor, shape, seed) for tensor, shape in _stored_shapes(config).items()]
    if weight_type in WEIGHT_TYPES:
        tensors = converted_matrices(tensors, WEIGHT_TYPES[weight_type])
    elif main_format(weight_type).kind not in WEIGHT_TYPES.values():
        mix = mixed_types(config, weight_type)
        kinds = [mix.get(tensor.name, Type.F32) for tensor in tensors]
        tensors = [
            own.converted(kind) if kind in WEIGHT_TYPES.values() else _random_k_quant(own.name, own.shape, kind, seed)
            for own, kind in zip(tensors, kinds, strict=True)
        ]
    else:
        raise WorkbenchError(f"The engine has no kernel for {weight_type}, and runs such weights as q8_0. Name that.")
    metadata = {**config_keys(config), "general.name": name, **_vocabulary(config.vocab_size)}
    write_gguf(output, metadata, tensors, weight_type)


def has_shape(file: GGUFFile, config: Config) -> bool:
    """Whether `file` was written for this config, whose numbers it stores as float32."""
    keys = {key: float(np.float32(v)) if isinstance(v, float) else v for key, v in config_keys(config).items()}
    own = {key: value for key, value in file.metadata.items() if key.startswith(f"{config.architecture}.")}
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    return own | {"general.architecture": config.architecture} == keys and shapes == _stored_shapes(config)


def synthesize(shape: str, kind: Type | str, output: Path, seed: int = 0) -> None:
    """Write a random model of a named shape."""
    write_random_model(SHAPES[one_of("The shape", shape, SHAPES)], f"{shape} (random weights)", kind, output, seed)
