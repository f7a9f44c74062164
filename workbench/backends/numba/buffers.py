"""The arrays that kernels write to. They are used again, because fresh memory costs a page fault for every 4 kB."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workbench.backends.numba.simd import GROUP
from workbench.backends.protocol import Floats
from workbench.model.tensors import Q8_BLOCK

CACHE_LINE = 64
KEPT_ROWS = 512  # an array for more is freed once the steps are small again
KEPT_BYTES = 1 << 25  # a larger array serves one step only


def padded(width: int) -> int:
    """A row length with space to read a whole tile past the end. It is an odd number of cache lines, so
    that a tile's rows do not compete for the same cache set."""
    return (-(-width // 16) + 4 | 1) * 16


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An array that starts on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


class Activations:
    """(rows, width) floats in the corner of a larger array, whose other values mean nothing.

    The array is free for other activations only once nothing refers to these, so no result is ever overwritten.
    """

    __slots__ = ("__weakref__", "padded", "rows", "width")

    def __init__(self, array: Floats, rows: int, width: int) -> None:
        self.padded = array
        self.rows = rows
        self.width = width

    @property
    def values(self) -> Floats:
        """A view, which is valid as long as this object lives."""
        return self.padded[: self.rows, : self.width]


class _Slot:
    """An array, and a weak reference to the activations that had it last."""

    def __init__(self) -> None:
        self.array: Floats = np.empty((0, 0), np.float32)
        self.user: Callable[[], Activations | None] = lambda: None


class Buffers:
    """One engine's arrays. Their size follows that of the steps, never that of the prompt."""

    def __init__(self) -> None:
        self._slots: defaultdict[int, list[_Slot]] = defaultdict(list)  # by width
        self._matmul_inputs: dict[int, tuple[NDArray[Any], ...]] = {}

    def take(self, rows: int, width: int) -> Activations:
        """The first array that is free, so that the same few stay in the CPU's cache."""
        slots = self._slots[width]
        for slot in slots:
            if slot.user() is None:
                break
        else:
            slots.append(slot := _Slot())
        if len(slot.array) < rows:
            slot.array = aligned_zeros((rows, padded(width)), np.float32)
        taken = Activations(slot.array, rows, width)
        slot.user = weakref.ref(taken)
        return taken

    def matmul_input(self, rows: int, width: int) -> tuple[NDArray[Any], ...]:
        """Where one matmul call prepares its rows: (floats, quants, scales, offsets)."""
        arrays = self._matmul_inputs.get(width)
        if arrays is None or len(arrays[0]) < rows:
            blocks = width // Q8_BLOCK
            quants = np.int8 if GROUP == 4 else np.int16
            layouts = [(width, np.float32), (width, quants), (blocks, np.float32), (blocks, np.int32)]
            arrays = tuple(aligned_zeros((rows, padded(count)), dtype) for count, dtype in layouts)
            self._matmul_inputs[width] = arrays
        return arrays

    def trim(self, rows: int) -> None:
        """After a step of `rows` rows, free what is too large to keep."""
        most = max(KEPT_ROWS, 4 * rows)
        for slots in self._slots.values():
            slots[:] = [slot for slot in slots if len(slot.array) <= most and slot.array.nbytes <= KEPT_BYTES]
        self._matmul_inputs = {width: kept for width, kept in self._matmul_inputs.items() if len(kept[0]) <= most}
