"""The arrays that kernels write to. They are used again, because fresh memory costs a page fault for every 4 kB."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workbench.backends.protocol import Floats
from workbench.model.formats import FORMATS

CACHE_LINE = 64
KEPT_ROWS = 512  # an array for more is freed once the steps are small again
KEPT_BYTES = 1 << 26  # a larger array serves one step only. The logits of 32 rows fit, even with Gemma's vocabulary.
SMALLEST_GROUP = min(weights.group for weights in FORMATS.values())


def padded(width: int, dtype: DTypeLike = np.float32) -> int:
    """A row length with space to read a whole tile past the end. It is an odd number of cache lines, so
    that a tile's rows do not compete for the same cache set."""
    per_line = CACHE_LINE // np.dtype(dtype).itemsize
    return (-(-width // per_line) + 4 | 1) * per_line


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An array that starts on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def _capacity(rows: int, width: int) -> int:
    """Return how many rows to allocate for an array of `width` floats a row.

    A recording keeps its arrays alive, so arrays grow in powers of two, and all recordings share a few. An array is not
    rounded up if that would make it too large to keep.
    """
    rounded = 1 << (rows - 1).bit_length()
    return rounded if rounded <= KEPT_ROWS and 4 * rounded * padded(width) <= KEPT_BYTES else rows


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

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._slots: defaultdict[int, list[_Slot]] = defaultdict(list)  # by width
        self._quantised: dict[tuple[int, DTypeLike], tuple[Floats, tuple[NDArray[Any], ...]]] = {}
        self._unpacked: dict[tuple[int, int], NDArray[np.int8]] = {}

    def take(self, rows: int, width: int) -> Activations:
        """The first array that is free, so that the same few stay in the CPU's cache."""
        slots = self._slots[width]
        for slot in slots:
            if slot.user() is None:
                break
        else:
            slots.append(slot := _Slot())
        if len(slot.array) < rows:
            slot.array = aligned_zeros((_capacity(rows, width), padded(width)), np.float32)
        taken = Activations(slot.array, rows, width)
        slot.user = weakref.ref(taken)
        return taken

    def quantised(self, rows: int, width: int, dtype: DTypeLike) -> tuple[Floats, tuple[NDArray[Any], ...]]:
        """Where a matmul's rows are prepared: a row of floats for each thread, and (quants, scales, offsets, sums)."""
        kept = self._quantised.get((width, dtype))
        if kept is None or len(kept[1][0]) < rows:
            groups = width // SMALLEST_GROUP
            layouts = [(width, dtype), (groups, np.float32), (groups, np.int32), (groups, np.float32)]
            capacity = _capacity(rows, width)
            arrays = tuple(aligned_zeros((capacity, padded(count, item)), item) for count, item in layouts)
            kept = self._quantised[width, dtype] = (aligned_zeros((self._threads, padded(width)), np.float32), arrays)
        return kept

    def unpacked(self, panels: int, size: int) -> NDArray[np.int8]:
        """Where each thread unpacks the low-bit weights of one tile: (threads, panels, at least `size` bytes)."""
        if (panels, size) not in self._unpacked:
            self._unpacked[panels, size] = aligned_zeros((self._threads, panels, padded(size, np.int8)), np.int8)
        return self._unpacked[panels, size]

    def trim(self, rows: int) -> None:
        """After a step of `rows` rows, free what is too large to keep."""
        most = max(KEPT_ROWS, 4 * rows)
        for slots in self._slots.values():
            slots[:] = [slot for slot in slots if len(slot.array) <= most and slot.array.nbytes <= KEPT_BYTES]
        self._quantised = {key: kept for key, kept in self._quantised.items() if len(kept[1][0]) <= most}
