"""Seeded random models of named shapes. They talk nonsense, at exactly the speed of the real thing."""

import itertools
import string
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType

from workbench.errors import one_of, whole_number
from workbench.model.bpe import BYTE_OF
from workbench.model.config import Config
from workbench.model.gguf_writer import write_gguf
from workbench.model.tensors import Bytes, Tensor, Type

NGRAM_SHAPE = "ngram-64m"
# layers, width, ffn_width, heads, kv_heads, head_size, vocab_size, context
SHAPES = {
    "tiny": Config(2, 64, 160, 4, 2, 16, 512, 8192),
    "smollm2-135m": Config(30, 576, 1536, 9, 3, 64, 49152, 8192, rope_base=100000.0, tied=True),
    "llama-3.2-1b": Config(16, 2048, 8192, 32, 8, 64, 128256, 131072, rope_base=500000.0, tied=True),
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
    """Matrices keep a signal's size; vectors, which scale the norms, lie near 1."""

    def read(start: int, stop: int) -> Bytes:
        generator = np.random.default_rng([seed, zlib.crc32(name.encode()), start])
        values = generator.standard_normal((stop - start, shape[-1]), np.float32)
        return (values * shape[-1] ** -0.5 if len(shape) == 2 else 1 + values / 8).view(np.uint8)

    return Tensor(name, shape, Type.F32, read)


def write_random_model(config: Config, name: str, kind: Type, output: Path, seed: int = 0) -> None:
    """The same seed gives the same weights in every type, up to rounding."""
    seed = whole_number("seed", seed, 0)
    tensors = [_random_tensor(tensor, shape, seed) for tensor, shape in config.tensor_shapes().items()]
    metadata = {**config.metadata(), "general.name": name, **_vocabulary(config.vocab_size)}
    write_gguf(output, metadata, tensors, kind)


def synthesize(shape: str, kind: Type, output: Path, seed: int = 0) -> None:
    """Write a random model of a named shape."""
    write_random_model(SHAPES[one_of("The shape", shape, SHAPES)], f"{shape} (random weights)", kind, output, seed)
