"""How a GGUF file lays out its low-bit blocks, and how to take them apart without changing a value."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.model.formats import FORMATS, Format, Plane, Type

Bytes = NDArray[np.uint8]
EACH_BYTE = 0x01010101

# Each type's fields in the file's order: (name, type, count). "low" and "high" are the planes of its `Format`.
FIELDS: dict[Type, list[tuple[str, str, int]]] = {
    Type.Q4_0: [("scales", "f2", 1), ("low", "u1", 16)],
    Type.Q4_1: [("scales", "f2", 2), ("low", "u1", 16)],
    Type.Q5_0: [("scales", "f2", 1), ("high", "u1", 4), ("low", "u1", 16)],
    Type.Q5_1: [("scales", "f2", 2), ("high", "u1", 4), ("low", "u1", 16)],
    Type.Q2_K: [("sub_scales", "u1", 16), ("low", "u1", 64), ("scales", "f2", 2)],
    Type.Q3_K: [("high", "u1", 32), ("low", "u1", 64), ("sub_scales", "u1", 12), ("scales", "f2", 1)],
    Type.Q4_K: [("scales", "f2", 2), ("sub_scales", "u1", 12), ("low", "u1", 128)],
    Type.Q5_K: [("scales", "f2", 2), ("sub_scales", "u1", 12), ("high", "u1", 32), ("low", "u1", 128)],
    Type.Q6_K: [("low", "u1", 128), ("high", "u1", 64), ("sub_scales", "u1", 16), ("scales", "f2", 1)],
    Type.IQ4_NL: [("scales", "f2", 1), ("low", "u1", 16)],
    Type.IQ4_XS: [("scales", "f2", 1), ("sub_scales", "u1", 6), ("low", "u1", 128)],
}


class Blocks(NamedTuple):
    """Each array is (rows, blocks, items), and has no items in a type that lacks it.

    Where a type has minimums, each scale is followed by its minimum, and each sub-scale by its sub-minimum.
    """

    low: Bytes
    high: Bytes
    scales: NDArray[np.float16]
    sub_scales: NDArray[np.int8]


def _record(kind: Type) -> np.dtype[Any]:
    return np.dtype([(name, item, (count,)) for name, item, count in FIELDS[kind]])


def random_blocks(random: np.random.Generator, kind: Type, rows: int, inputs: int, gain: float = 1) -> Bytes:
    """(rows, bytes) in which every bit is random, except the float16 scales. Weights are about `gain` / 5 in size."""
    weights = FORMATS[kind]
    raw = random.integers(0, 256, (rows, inputs // weights.block * weights.block_bytes), np.uint8)
    scales = raw.view(_record(kind))["scales"]
    integer_range = 256 if weights.table else 2**weights.bits
    sub_scale_range = 16 if weights.has_nibble_sub_scales else 64 if weights.has_sub_scales else 1
    scales[...] = random.uniform(-gain, gain, scales.shape) / integer_range / sub_scale_range
    return raw


def _spread(packed: Bytes, plane: Plane) -> Bytes:
    """Give each integer of a plane a byte of its own, along the first axis."""
    shifts = np.arange(0, 8, plane.bits, dtype=np.uint8)[:, None, None]
    fields = packed.reshape(-1, 1, plane.run, packed.shape[1]) >> shifts & 2**plane.bits - 1
    return fields.reshape(-1, packed.shape[1])


def _sub_scales(packed: Bytes, kind: Type) -> Bytes:
    """Unpack sub-scales of 6 bits, from (bytes, blocks) to (sub-scales, blocks). That keeps NumPy's loops long."""
    if kind == Type.Q3_K:
        return (_spread(packed[:8], Plane(4, 8)) | _spread(packed[8:], Plane(2, 4)) << 4) - np.uint8(32)
    if kind == Type.IQ4_XS:
        return (_spread(packed[2:], Plane(4, 1)) | _spread(packed[:2], Plane(2, 1)) << 4) - np.uint8(32)
    # Q4_K and Q5_K have eight scales and minimums. The last four of each keep their top bits beside the first four.
    scales, minimums, nibbles = np.split(packed, 3)
    all_scales = np.concatenate([scales & 63, nibbles & 15 | scales >> 6 << 4])
    all_minimums = np.concatenate([minimums & 63, nibbles >> 4 | minimums >> 6 << 4])
    return np.stack([all_scales, all_minimums], axis=1).reshape(16, -1)


def take_apart(raw: Bytes, kind: Type) -> Blocks:
    """`raw` is (rows, bytes), as in the file. The planes stay as they are there."""
    blocks = raw.view(_record(kind))
    nothing = np.empty((*blocks.shape, 0), np.uint8)
    fields: dict[str, Any] = {"high": nothing, "sub_scales": nothing}
    fields |= {name: blocks[name] for name, *_ in FIELDS[kind]}
    scales = fields["scales"]
    sub_scales = fields["sub_scales"]
    if 0 < sub_scales.shape[-1] < 16:  # otherwise there is a byte for each group already
        sub_scales = _sub_scales(sub_scales.reshape(blocks.size, -1).T.copy(), kind).T.reshape(*blocks.shape, -1)
    if FORMATS[kind].has_minimum and FORMATS[kind].has_sub_scales:  # these types subtract their minimum
        scales = scales.copy()
        np.negative(scales[..., 1], out=scales[..., 1])
    return Blocks(fields["low"], fields["high"], scales, sub_scales.view(np.int8))


def dequantised(blocks: Blocks, weights: Format) -> NDArray[np.float32]:
    """Return the (rows, inputs) weights that these blocks stand for."""
    rows = len(blocks.low)
    quants = _spread(blocks.low.reshape(rows, -1).T, weights.low)
    if weights.high.bits:
        quants |= _spread(blocks.high.reshape(rows, -1).T, weights.high) << weights.low.bits
    integers = np.array(weights.table or range(2**weights.bits), np.float32)[quants.T] - weights.zero
    factors = blocks.scales.astype(np.float32)[:, :, None]  # (rows, blocks, groups, scale and any minimum)
    sub_scales = blocks.sub_scales
    if weights.has_nibble_sub_scales:
        sub_scales = np.stack([sub_scales & 15, sub_scales >> 4 & 15], axis=-1)
    with np.errstate(all="ignore"):  # damaged weights are reported once, by the sampler
        if weights.has_sub_scales:
            factors = factors * sub_scales.reshape(*factors.shape[:2], -1, factors.shape[3])
        floats = integers.reshape(*factors.shape[:3], -1) * factors[..., :1]
        return (floats + factors[..., 1:] if weights.has_minimum else floats).reshape(rows, -1)
