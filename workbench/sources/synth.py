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
from workbench.model.config import Config
from workbench.model.formats import FORMATS, WEIGHT_TYPES, main_format
from workbench.model.mixes import mixed_types
from workbench.model.tensors import Bytes, Tensor, Type
from workbench.sources.config_keys import GEMMA_LOCAL_BASE, GEMMA_PERIOD, config_keys, every
from workbench.sources.gguf_reader import GGUFFile
from workbench.sources.gguf_writer import converted_matrices, write_gguf
from workbench.tokenizer.bpe import BYTE_OF

NGRAM_SHAPE = "ngram-64m"


def gemma(*sizes: Any, window: int, rope_scale: float = 1.0) -> Config:
    """With what all sizes of Gemma 3 have in common."""
    config = replace(Config(*sizes), architecture="gemma3", tied=True, norm_eps=1e-6, window=window)
    config = replace(config, rope_base=1e6, rope_scale=rope_scale, local_rope_base=GEMMA_LOCAL_BASE)
    return replace(config, global_layers=every(GEMMA_PERIOD, config.layers))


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


def sliced(config: Config, layers: int | None = None, weights: int = 50_000_000) -> Config:
    """The fewest layers in which a token meets so many weights, which is too many for a CPU's cache, and a vocabulary
    cut in the same proportion. The matrices keep their shapes and the logits their share."""
    shapes = config.layer_matrices().values()
    active = sum(math.prod(shape[-2:]) * (config.experts_used if len(shape) == 3 else 1) for shape in shapes)
    layers = min(config.layers, math.ceil(weights / active) if layers is None else whole_number("layers", layers, 1))
    return replace(
        config,
        layers=layers,
        vocab_size=max(512, config.vocab_size * layers // config.layers),
        global_layers=tuple(index for index in config.global_layers if index < layers),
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
        "token_type": [int(TokenType.CONTROL if token in (256, 257) else TokenType.NORMAL) for token in range(size)],
        "merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "bos_token_id": 256,
        "eos_token_id": 257,
        "add_bos_token": False,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _random_tensor(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """Matrices keep a signal's size; a norm's weights lie near 1, a bias near 0."""

    def read(start: int, stop: int) -> Bytes:
        generator = np.random.default_rng([seed, zlib.crc32(name.encode()), start])
        values = generator.standard_normal((stop - start, shape[-1]), np.float32)
        return (values * shape[-1] ** -0.5 if len(shape) > 1 else ("norm" in name) + values / 8).view(np.uint8)

    return Tensor(name, shape, Type.F32, read)


def _random_k_quant(name: str, shape: tuple[int, ...], kind: Type, seed: int) -> Tensor:
    """The workbench cannot round weights to a K-quant, but any bits make valid blocks."""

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
    tensors = [_random_tensor(tensor, shape, seed) for tensor, shape in config.tensor_shapes().items()]
    if weight_type in WEIGHT_TYPES:
        tensors = converted_matrices(tensors, WEIGHT_TYPES[weight_type])
    elif main_format(weight_type).has_sub_scales:
        kinds = mixed_types(config, weight_type).values()
        tensors = [
            _random_k_quant(own.name, own.shape, kind, seed) if FORMATS[kind].has_sub_scales else own.converted(kind)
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
    return own | {"general.architecture": config.architecture} == keys and shapes == config.tensor_shapes()


def synthesize(shape: str, kind: Type | str, output: Path, seed: int = 0) -> None:
    """Write a random model of a named shape."""
    write_random_model(SHAPES[one_of("The shape", shape, SHAPES)], f"{shape} (random weights)", kind, output, seed)
