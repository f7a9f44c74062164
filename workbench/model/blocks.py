"""How a GGUF file lays out its low-bit blocks, and how to take them apart without changing a value.

Rows come last in every array here, and a uint32 word holds four bytes. Both keep NumPy's loops long, so that a
model loads in seconds.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.model.formats import FORMATS, Type

Words = NDArray[np.uint32]
EACH_BYTE = 0x01010101

# Each type's fields in the file's order: (name, type, count). "low" holds nibbles, and "high" the bits above them.
FIELDS: dict[Type, list[tuple[str, str, int]]] = {
    Type.Q4_0: [("scales", "f2", 1), ("low", "u4", 4)],
    Type.Q4_1: [("scales", "f2", 2), ("low", "u4", 4)],
    Type.Q5_0: [("scales", "f2", 1), ("high", "u4", 1), ("low", "u4", 4)],
    Type.Q5_1: [("scales", "f2", 2), ("high", "u4", 1), ("low", "u4", 4)],
    Type.Q4_K: [("scales", "f2", 2), ("sub_scales", "u1", 12), ("low", "u4", 32)],
    Type.Q5_K: [("scales", "f2", 2), ("sub_scales", "u1", 12), ("high", "u4", 8), ("low", "u4", 32)],
    Type.Q6_K: [("low", "u4", 32), ("high", "u4", 16), ("sub_scales", "i1", 16), ("scales", "f2", 1)],
}


class Blocks(NamedTuple):
    """Where a type has minimums, each scale is followed by its minimum."""

    quants: Words  # (inputs / 4, rows): one unsigned integer a byte, in input order
    scales: NDArray[np.float16]  # (blocks × 1 or 2, rows)
    sub_scales: NDArray[np.int8]  # (groups × 1 or 2, rows) in a K-quant, and otherwise empty


def _bit_fields(words: Words, bits: int, run: int) -> Words:
    """Of each `run` of words, the lowest `bits` of all its bytes, then the next `bits` of all its bytes, and so on."""
    rows = words.shape[-1]
    shifts = np.arange(0, 8, bits, dtype=np.uint32)[:, None, None]
    fields = words.reshape(-1, 1, run, rows) >> shifts
    fields &= EACH_BYTE * (2**bits - 1)
    return fields.reshape(-1, rows)


def _single_bits(words: Words) -> NDArray[Any]:
    """(blocks, 1, rows) words of 32 bits, as a byte for each bit."""
    nibbles = words >> np.arange(0, 32, 4, dtype=np.uint32)[:, None] & 15  # (blocks, 8, rows)
    spread = nibbles * np.uint32(0x00204081) & EACH_BYTE  # four copies 7 bits apart put bit n into byte n
    return spread.reshape(-1, words.shape[-1])


def _six_bit_pairs(packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Eight scales and minimums from (blocks, 12, rows). The last four keep their top bits beside the first four."""
    scales, minimums, nibbles = np.split(packed, 3, axis=1)
    all_scales = np.concatenate([scales & 63, nibbles & 15 | scales >> 6 << 4], axis=1)
    all_minimums = np.concatenate([minimums & 63, nibbles >> 4 | minimums >> 6 << 4], axis=1)
    return np.stack([all_scales, all_minimums], axis=2)  # (blocks, 8, 2, rows)


def _record(kind: Type) -> np.dtype[Any]:
    return np.dtype([(name, item, (count,)) for name, item, count in FIELDS[kind]])


def random_blocks(
    random: np.random.Generator, kind: Type, rows: int, inputs: int, gain: float = 1
) -> NDArray[np.uint8]:
    """(rows, bytes) in which every bit is random, except the float16 scales. Weights are about `gain` / 5 in size."""
    weights = FORMATS[kind]
    raw = random.integers(0, 256, (rows, inputs // weights.block * weights.block_bytes), np.uint8)
    scales = raw.view(_record(kind))["scales"]
    scales[...] = random.uniform(-gain, gain, scales.shape) / 2**weights.bits / (64 if weights.has_sub_scales else 1)
    return raw


def take_apart(raw: NDArray[np.uint8], kind: Type) -> Blocks:
    """`raw` is (rows, bytes), as in the file."""
    rows = len(raw)
    blocks = raw.view(_record(kind))
    fields: dict[str, Any] = {name: np.moveaxis(blocks[name], 0, -1).copy() for name, _, _ in FIELDS[kind]}
    scales = fields["scales"]  # (blocks, 1 or 2, rows)
    sub_scales = fields.get("sub_scales", np.empty(0, np.int8))
    if kind == Type.Q6_K:
        quants = _bit_fields(fields["low"], 4, run=16)
        quants |= _bit_fields(fields["high"], 2, run=8) << 4
    elif kind in (Type.Q4_K, Type.Q5_K):
        quants = _bit_fields(fields["low"], 4, run=8)
        if kind == Type.Q5_K:
            quants |= _bit_fields(fields["high"], 1, run=8) << 4
        scales[:, 1] = -scales[:, 1]  # these two types subtract their minimum
        sub_scales = _six_bit_pairs(sub_scales).view(np.int8)
    else:
        quants = _bit_fields(fields["low"], 4, run=4)
        if "high" in fields:
            quants |= _single_bits(fields["high"]) << 4
    return Blocks(quants, scales.reshape(-1, rows), sub_scales.reshape(-1, rows))
