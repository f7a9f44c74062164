"""Rearrange weights, once, into the order in which the kernels read them.

A panel is LANES neighbouring outputs. Its weights are stored input by input, so a vector's lanes are
different *outputs*. No sum ever crosses lanes, and each output adds its terms in input order whatever
the batch, tile or thread count. That is why the logits are the same to the last bit.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workbench.backends.numba.buffers import CACHE_LINE, aligned_zeros, padded
from workbench.backends.numba.matmul import matmul_floats, matmul_q8
from workbench.backends.numba.simd import GROUP, LANES, TARGET
from workbench.backends.protocol import Floats, Ints
from workbench.model.tensors import Q8_BLOCK, Tensor, Type, to_floats

SLAB_BYTES = 1 << 26
# The kernels tell the float types apart by dtype: see `simd.load`.
FLOAT_DTYPES: dict[Type, DTypeLike] = {Type.F32: np.float32, Type.F16: np.uint16, Type.BF16: np.int16}
NO_VECTOR = np.zeros((0, 0), np.float32)
NO_SCALES = np.zeros((0, 0), np.uint16)

Allocate = Callable[[int, int, DTypeLike], NDArray[Any]]  # (panels, items in a panel, their type)


class Matrix:
    """(outputs, inputs) weights. A subclass for each format holds them as wide as they were in the file."""

    kernel: Any  # the matmul that reads them
    arrays: tuple[NDArray[Any], NDArray[np.uint16], Floats]  # values, scales and bias, as the kernel takes them

    def __init__(self, tensor: Tensor) -> None:
        self.outputs, self.inputs = tensor.shape
        self.parts: list[Matrix] = []  # a fused matrix whose types differ has these, in place of a kernel and arrays

    def rows(self, indices: Ints) -> Floats:
        """Some rows, unpacked. This lets a tied model keep its embedding table only once."""
        raise NotImplementedError("A table is never fused.")


def _vector(tensor: Tensor | None) -> Floats:
    """One padded row of floats."""
    if tensor is None:
        return NO_VECTOR
    return np.pad(tensor.floats(), (0, padded(tensor.size) - tensor.size))[None]


def _fill_panels(panels: NDArray[Any], first_row: int, rows: NDArray[Any]) -> None:
    """Transpose (rows, items) into panels of [item][lane]."""
    rows = np.pad(rows, ((0, -len(rows) % LANES), (0, 0))) if len(rows) % LANES else rows
    source = rows.reshape(-1, LANES, rows.shape[1]).swapaxes(1, 2)
    panels[first_row // LANES :][: len(source)].view(rows.dtype).reshape(source.shape)[...] = source


class FloatPanels(Matrix):
    """Values are [panel][input][lane]."""

    def __init__(self, tensor: Tensor, allocate: Allocate) -> None:
        super().__init__(tensor)
        values = allocate(-(-tensor.rows // LANES), tensor.shape[1] * LANES, FLOAT_DTYPES[tensor.kind])
        for first_row, raw in tensor.chunks(LANES):
            _fill_panels(values, first_row, raw.view(values.dtype))
        self.kernel = matmul_floats
        self.arrays = (values, NO_SCALES, _vector(tensor.bias))
        self._kind = tensor.kind

    def rows(self, indices: Ints) -> Floats:
        values = self.arrays[0]
        panels, lanes = np.divmod(indices, LANES)
        raw = values.reshape(len(values), -1, LANES)[panels, :, lanes]
        return to_floats(np.ascontiguousarray(raw).view(np.uint8), self._kind)


class Q8Panels(Matrix):
    """Values are int8 [panel][input / GROUP][lane][GROUP], and scales float16 [panel][block][lane]."""

    def __init__(self, tensor: Tensor, allocate: Allocate) -> None:
        super().__init__(tensor)
        panels = -(-tensor.rows // LANES)
        values = allocate(panels, tensor.shape[1] * LANES, np.int8)
        scales = allocate(panels, tensor.shape[1] // Q8_BLOCK * LANES, np.uint16)
        for first_row, raw in tensor.chunks(LANES):
            blocks = raw.view([("scale", np.uint16), ("quants", np.uint8, Q8_BLOCK)])
            quants = (blocks["quants"] ^ np.uint8(TARGET.q8_offset)).reshape(len(raw), -1)
            _fill_panels(values, first_row, quants.view(f"u{GROUP}"))
            _fill_panels(scales, first_row, blocks["scale"])
        self.kernel = matmul_q8
        self.arrays = (values, scales, _vector(tensor.bias))

    def rows(self, indices: Ints) -> Floats:
        values, scales, _ = self.arrays
        panels, lanes = np.divmod(indices, LANES)
        stored = values.reshape(len(values), -1, LANES, GROUP)[panels, :, lanes]
        quants = (stored.view(np.uint8) ^ np.uint8(TARGET.q8_offset)).view(np.int8)
        own_scales = scales.view(np.float16).reshape(len(values), -1, LANES)[panels, :, lanes]
        blocks = quants.reshape(len(indices), -1, Q8_BLOCK) * own_scales.astype(np.float32)[:, :, None]
        return blocks.reshape(len(indices), -1)


PANELS: dict[Type, Callable[[Tensor, Allocate], Matrix]] = {
    Type.F32: FloatPanels,
    Type.F16: FloatPanels,
    Type.BF16: FloatPanels,
    Type.Q8_0: Q8Panels,
}


class Packer:
    """Packs one model's tensors into a few large slabs, which the OS can back with huge pages."""

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.zeros(0, np.uint8)

    def _allocate(self, rows: int, columns: int, dtype: DTypeLike) -> NDArray[Any]:
        size = rows * columns * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = aligned_zeros((max(size, SLAB_BYTES),), np.uint8)
        taken = self._free[:size]
        self._free = self._free[size + -size % CACHE_LINE :]
        return taken.view(dtype).reshape(rows, columns)

    def __call__(self, tensor: Tensor) -> Any:
        """A `Matrix`, or for a vector one padded row of floats."""
        if len(tensor.shape) == 1:
            return _vector(tensor)
        if not tensor.parts:
            return PANELS[tensor.kind](tensor, self._allocate)
        mixed = Matrix(tensor)
        mixed.parts = list(map(self, tensor.parts))
        return mixed
