"""Rearrange weights, once, into the order in which the kernels read them.

A panel is LANES neighbouring outputs. Its weights are stored input by input, so a vector's lanes are
different *outputs*. No sum ever crosses lanes, and each output adds its terms in input order whatever
the batch, tile or thread count. That is why the logits are the same to the last bit.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workbench.backends.numba.simd import GROUP, LANES, TARGET
from workbench.backends.protocol import Floats, Ints
from workbench.model.tensors import Q8_BLOCK, Tensor, Type, to_floats

CACHE_LINE = 64
SLAB_BYTES = 1 << 26
# The kernels tell the float types apart by dtype: see `simd.load`.
DTYPES: dict[Type, DTypeLike] = {Type.F32: np.float32, Type.F16: np.uint16, Type.BF16: np.int16, Type.Q8_0: np.int8}
NO_VECTOR = np.zeros((0, 0), np.float32)
NO_SCALES = np.zeros((0, 0), np.uint16)


def padded(width: int) -> int:
    """A row length with room to read a whole tile past the end. It is an odd number of cache lines, so
    that a tile's rows do not compete for the same cache set."""
    return (-(-width // 16) + 4 | 1) * 16


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An array that starts on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


@dataclass(frozen=True)
class Matrix:
    """(outputs, inputs) weights in panels, as wide as they were in the file."""

    kind: Type
    outputs: int
    inputs: int
    values: NDArray[Any]  # [panel][input][lane]; for Q8_0 [panel][input / GROUP][lane][GROUP]
    scales: NDArray[np.uint16]  # for Q8_0, float16 [panel][block][lane]
    bias: Floats  # one padded row, or none

    def rows(self, indices: Ints) -> Floats:
        """Some rows, unpacked. This lets a tied model keep its embedding table only once."""
        panels, lanes = np.divmod(indices, LANES)
        if self.kind != Type.Q8_0:
            raw = self.values.reshape(len(self.values), -1, LANES)[panels, :, lanes]
            return to_floats(np.ascontiguousarray(raw).view(np.uint8), self.kind)
        stored = self.values.reshape(len(self.values), -1, LANES, GROUP)[panels, :, lanes]
        quants = (stored.view(np.uint8) ^ np.uint8(TARGET.q8_offset)).view(np.int8)
        scales = self.scales.view(np.float16).reshape(len(self.values), -1, LANES)[panels, :, lanes]
        blocks = quants.reshape(len(indices), -1, Q8_BLOCK) * scales.astype(np.float32)[:, :, None]
        return blocks.reshape(len(indices), -1)


def _fill_panels(panels: NDArray[Any], first_row: int, rows: NDArray[Any]) -> None:
    """Transpose (rows, items) into panels of [item][lane]."""
    rows = np.pad(rows, ((0, -len(rows) % LANES), (0, 0))) if len(rows) % LANES else rows
    source = rows.reshape(-1, LANES, rows.shape[1]).swapaxes(1, 2)
    panels[first_row // LANES :][: len(source)].view(rows.dtype).reshape(source.shape)[...] = source


class Packer:
    """Packs one model's tensors into a few large slabs, which the OS can back with huge pages."""

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.zeros(0, np.uint8)

    def _allocate(self, rows: int, columns: int, dtype: DTypeLike) -> NDArray[Any]:
        size = rows * columns * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = aligned_zeros((max(size, SLAB_BYTES),), np.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % CACHE_LINE :]
        return taken.view(dtype).reshape(rows, columns)

    def __call__(self, tensor: Tensor) -> Any:
        """A `Matrix`, or for a vector one padded row of floats."""
        inputs = tensor.shape[-1]
        if len(tensor.shape) == 1:
            return np.pad(tensor.floats(), (0, padded(inputs) - inputs))[None]
        panels = -(-tensor.rows // LANES)
        values = self._allocate(panels, inputs * LANES, DTYPES[tensor.kind])
        scales = (
            self._allocate(panels, inputs // Q8_BLOCK * LANES, np.uint16) if tensor.kind == Type.Q8_0 else NO_SCALES
        )
        for first_row, raw in tensor.chunks(LANES):
            if tensor.kind == Type.Q8_0:
                blocks = raw.view([("scale", np.uint16), ("quants", np.uint8, Q8_BLOCK)])
                quants = (blocks["quants"] ^ np.uint8(TARGET.q8_offset)).reshape(len(raw), -1)
                _fill_panels(values, first_row, quants.view(f"u{GROUP}"))
                _fill_panels(scales, first_row, blocks["scale"])
            else:
                _fill_panels(values, first_row, raw.view(values.dtype))
        return Matrix(tensor.kind, tensor.rows, inputs, values, scales, self(tensor.bias) if tensor.bias else NO_VECTOR)
