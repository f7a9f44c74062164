"""Rearrange weights, once, into the order in which the kernels read them.

A panel is LANES neighbouring outputs. Its weights are stored input by input, so a vector's lanes are
different *outputs*. No sum ever crosses lanes, and each output adds its terms in input order whatever
the batch, tile or thread count. That is why the logits are the same to the last bit.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workbench.backends.numba.buffers import CACHE_LINE, aligned_zeros, padded
from workbench.backends.numba.simd import LANES, TARGET
from workbench.backends.protocol import Floats, Ints
from workbench.model.blocks import Blocks, Bytes, dequantised, take_apart
from workbench.model.formats import FORMATS, LOW_BIT, Format, Plane
from workbench.model.tensors import Q8_BLOCK, Tensor, Type, stacked, to_floats, zeros

STEP = TARGET.products  # neighbouring inputs whose 8-bit weights a lane takes at once
SLAB_BYTES = 1 << 26
CACHED_BYTES = 1 << 20  # of a file are packed at a time, within the CPU's cache
# The kernels tell the float types apart by dtype: see `simd.load`.
FLOAT_DTYPES: dict[Type, DTypeLike] = {Type.F32: np.float32, Type.F16: np.uint16, Type.BF16: np.int16}
NO_VECTOR = np.zeros((0, 0), np.float32)
NO_SCALES = np.zeros((0, 0), np.uint16)
NO_SUB_SCALES = np.zeros((0, 0), np.int8)

Allocate = Callable[[int, int, DTypeLike], NDArray[Any]]  # (panels, items in a panel, their type)


class Matrix:
    """(outputs, inputs) weights. A subclass for each format holds them as wide as they were in the file."""

    arrays: tuple[NDArray[Any], NDArray[np.uint16], NDArray[np.int8]]  # values, scales and sub-scales, by panel

    def __init__(self, tensor: Tensor) -> None:
        self.outputs, self.inputs = tensor.shape[-2:]
        self.experts = 1  # with more, each has `outputs`, and starts on a panel of its own
        self.format = FORMATS[tensor.kind]
        self.bias = _vector(tensor.bias)
        self.parts: list[Matrix] = []  # a fused matrix whose types differ has these, in place of arrays

    def fill(self, first_row: int, raw: Bytes) -> None:
        """Pack some rows, as the file stores them. `first_row` starts a panel."""
        raise NotImplementedError("A fused matrix's parts are filled one by one.")

    def rows(self, indices: Ints) -> Floats:
        """Some rows, unpacked. This lets a tied model keep its embedding table only once."""
        raise NotImplementedError("A table is never fused.")


def _vector(tensor: Tensor | None) -> Floats:
    """One padded row of floats."""
    if tensor is None:
        return NO_VECTOR
    return np.pad(tensor.floats(), (0, padded(tensor.size) - tensor.size))[None]


def _whole_panels(rows: NDArray[Any]) -> NDArray[Any]:
    return np.pad(rows, ((0, -len(rows) % LANES), (0, 0))) if len(rows) % LANES else rows


def _fill_panels(panels: NDArray[Any], first_row: int, rows: NDArray[Any]) -> None:
    """Transpose (rows, items) into panels of [item][lane]."""
    source = _whole_panels(rows).reshape(-1, LANES, rows.shape[1]).swapaxes(1, 2)
    panels[first_row // LANES :][: len(source)].view(rows.dtype).reshape(source.shape)[...] = source


class FloatPanels(Matrix):
    """Values are [panel][input][lane]."""

    def __init__(self, tensor: Tensor, allocate: Allocate) -> None:
        super().__init__(tensor)
        values = allocate(-(-tensor.rows // LANES), tensor.shape[1] * LANES, FLOAT_DTYPES[tensor.kind])
        self.arrays = (values, NO_SCALES, NO_SUB_SCALES)

    def fill(self, first_row: int, raw: Bytes) -> None:
        _fill_panels(self.arrays[0], first_row, raw.view(self.arrays[0].dtype))

    def rows(self, indices: Ints) -> Floats:
        values = self.arrays[0]
        panels, lanes = np.divmod(indices, LANES)
        raw = values.reshape(len(values), -1, LANES)[panels, :, lanes]
        return to_floats(np.ascontiguousarray(raw).view(np.uint8), self.format.kind)


class Q8Panels(Matrix):
    """Values are int8 [panel][input / STEP][lane][STEP], and scales float16 [panel][block][lane]."""

    def __init__(self, tensor: Tensor, allocate: Allocate) -> None:
        super().__init__(tensor)
        panels = -(-tensor.rows // LANES)
        values = allocate(panels, tensor.shape[1] * LANES, np.int8)
        scales = allocate(panels, tensor.shape[1] // Q8_BLOCK * LANES, np.uint16)
        self.arrays = (values, scales, NO_SUB_SCALES)

    def fill(self, first_row: int, raw: Bytes) -> None:
        blocks = raw.view([("scale", np.uint16), ("quants", np.uint8, Q8_BLOCK)])
        quants = (blocks["quants"] ^ np.uint8(TARGET.q8_offset)).reshape(len(raw), -1)
        _fill_panels(self.arrays[0], first_row, quants.view(f"u{STEP}"))
        _fill_panels(self.arrays[1], first_row, blocks["scale"])

    def rows(self, indices: Ints) -> Floats:
        values, scales, _ = self.arrays
        panels, lanes = np.divmod(indices, LANES)
        stored = values.reshape(len(values), -1, LANES, STEP)[panels, :, lanes]
        quants = (stored.view(np.uint8) ^ np.uint8(TARGET.q8_offset)).view(np.int8)
        own_scales = scales.view(np.float16).reshape(len(values), -1, LANES)[panels, :, lanes]
        blocks = quants.reshape(len(indices), -1, Q8_BLOCK) * own_scales.astype(np.float32)[:, :, None]
        return blocks.reshape(len(indices), -1)


def panel_format(weights: Format) -> Format:
    """Return the format as it lies in a panel, where each plane's run is a whole number of 32-bit words."""
    return replace(weights, high=Plane(1, 4)) if weights.high == Plane(1, 1) else weights


def _moved_bits(high: Bytes, old_run: int, new_run: int) -> Bytes:
    """Give a one-bit plane of 32 integers a block another run."""
    bits = np.unpackbits(high.reshape(-1), bitorder="little").reshape(-1, 4 // old_run, old_run, 8)
    in_order = bits.swapaxes(2, 3).reshape(-1, 4 // new_run, 8, new_run)
    return np.packbits(in_order.swapaxes(2, 3), bitorder="little").reshape(high.shape)


class LowBitPanels(Matrix):
    """One form for all types of 2 to 6 bits: the file's own planes, with the outputs of a panel side by side.

    Values are 32-bit words [panel][block][word][lane], the low plane's words before the high plane's. Scales are
    float16 [panel][block][scale, minimum][lane], and a K-quant's sub-scales int8 [panel][block][item][lane].
    """

    def __init__(self, tensor: Tensor, allocate: Allocate) -> None:
        super().__init__(tensor)
        self._low_words = self.format.block * self.format.low.bits // 32
        panels = -(-tensor.rows // LANES)
        low, high, scales, sub_scales = take_apart(np.zeros((1, tensor.row_bytes), np.uint8), tensor.kind)
        self.arrays = (
            allocate(panels, (low.size + high.size) * LANES, np.int8),
            allocate(panels, scales.size * LANES, np.uint16),
            allocate(panels, sub_scales.size * LANES, np.int8),
        )

    def _by_row(self) -> list[NDArray[Any]]:
        """Return a view of each array of `Blocks`, as (panels, lanes, blocks, items). The planes' items are words."""
        shape = (len(self.arrays[0]), self.inputs // self.format.block, -1, LANES)
        arrays: tuple[NDArray[Any], ...] = self.arrays
        words, scales, sub_scales = (
            array.view(dtype).reshape(shape).transpose(0, 3, 1, 2)
            for array, dtype in zip(arrays, (np.uint32, np.float16, np.int8), strict=True)
        )
        return [words[..., : self._low_words], words[..., self._low_words :], scales, sub_scales]

    def fill(self, first_row: int, raw: Bytes) -> None:
        low, high, scales, sub_scales = take_apart(_whole_panels(raw), self.format.kind)
        if (run := panel_format(self.format).high.run) != self.format.high.run:
            high = _moved_bits(high, self.format.high.run, run)
        arrays: tuple[NDArray[Any], ...] = (low.view(np.uint32), high.view(np.uint32), scales, sub_scales)
        for view, rows in zip(self._by_row(), arrays, strict=True):
            panels = view[first_row // LANES :][: len(rows) // LANES]
            panels[...] = rows.reshape(panels.shape)

    def rows(self, indices: Ints) -> Floats:
        places = np.divmod(indices, LANES)
        low, high, *scales = (np.ascontiguousarray(view[places]) for view in self._by_row())
        return dequantised(Blocks(low.view(np.uint8), high.view(np.uint8), *scales), panel_format(self.format))


PANELS: dict[Type, Callable[[Tensor, Allocate], Matrix]] = {
    Type.F32: FloatPanels,
    Type.F16: FloatPanels,
    Type.BF16: FloatPanels,
    Type.Q8_0: Q8Panels,
    **dict.fromkeys(LOW_BIT, LowBitPanels),
}


class Packer:
    """Packs one model's tensors into a few large slabs, which the OS can back with huge pages."""

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.zeros(0, np.uint8)
        self._lock = threading.Lock()

    def _allocate(self, rows: int, columns: int, dtype: DTypeLike) -> NDArray[Any]:
        size = rows * columns * np.dtype(dtype).itemsize
        with self._lock:
            if size > len(self._free):
                self._free = aligned_zeros((max(size, SLAB_BYTES),), np.uint8)
            taken = self._free[:size]
            self._free = self._free[size + -size % CACHE_LINE :]
        return taken.view(dtype).reshape(rows, columns)

    def __call__(self, tensor: Tensor) -> Any:
        """A `Matrix`, or for a vector one padded row of floats."""
        if len(tensor.shape) == 1:
            return _vector(tensor)
        if tensor.parts:
            mixed = Matrix(tensor)
            mixed.parts = list(map(self, tensor.parts))
            return mixed
        if len(tensor.shape) == 2:
            matrix = PANELS[tensor.kind](tensor, self._allocate)
            step = max(1, CACHED_BYTES // tensor.row_bytes // LANES) * LANES
            for first_row in range(0, tensor.rows, step):
                matrix.fill(first_row, tensor.read(first_row, min(first_row + step, tensor.rows)))
            return matrix
        experts, outputs, inputs = tensor.shape
        padding = zeros("padding", (-outputs % LANES, inputs), tensor.kind)
        matrix = self(stacked(*(part for own in tensor.experts() for part in (own, padding))))
        matrix.experts = experts
        matrix.outputs = outputs
        return matrix
