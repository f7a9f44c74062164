"""One group's keys and values in NumPy arrays, for the Numba backend and the reference.

Numba's kernels read and write these arrays during a step. The rare work on whole slots is done here, in NumPy.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workbench.backends.numba.buffers import aligned_zeros, padded
from workbench.backends.protocol import Floats
from workbench.cache.pools import Contents, SlotIds
from workbench.errors import WorkbenchError
from workbench.hardware import memory_bytes, size_text
from workbench.model.kv_rounding import KV_DTYPES, decode, encode, scale_count
from workbench.model.layers import Group
from workbench.model.rope import Rope

CHUNK = 1024  # slots at a time, so that the temporaries stay in the CPU's cache


def _zeros(group: Group, slots: int, count: int, dtype: DTypeLike) -> tuple[NDArray[Any], NDArray[Any]]:
    """Allocate `count` items for each head of each slot. Returns padded rows for the kernels, and a view by slot."""
    shape = (2, len(group.layers), group.kv_heads)
    flat = aligned_zeros((*shape, padded(slots * count, dtype)), dtype)
    by_slot = flat[..., : slots * count].reshape(*shape, slots, count)
    return flat.view(np.uint16) if dtype == np.float16 else flat, by_slot


class HostStore:
    """`numbers` and `scales` are [K or V][layer][kv head][slot][value]. The OS supplies memory as slots are written."""

    def __init__(self, group: Group, ropes: Sequence[Rope], slots: int, kv_type: str) -> None:
        self.kv_type = group.stored_as(kv_type)
        self.rope: Callable[..., Any] | None = None
        self._group = group
        self._ropes = [ropes[layer] for layer in group.layers]
        self._allocate(slots)

    def _allocate(self, slots: int) -> None:
        group = self._group
        numbers, by_slot = _zeros(group, slots, group.head_size, KV_DTYPES[self.kv_type])
        scales, self.scales = _zeros(group, slots, scale_count(self.kv_type, group.head_size), np.float16)
        self.numbers = by_slot
        self.slots = slots
        # By the model's layer number, as `numba/kv_kernels.py` takes them.
        self.keys = dict(zip(group.layers, zip(numbers[0], scales[0], strict=True), strict=True))
        self.values = dict(zip(group.layers, zip(numbers[1], scales[1], strict=True), strict=True))

    def grow(self, slots: int) -> None:
        if (needed := (self.slots + slots) * self._group.slot_bytes(self.kv_type)) > memory_bytes():
            raise WorkbenchError(
                f"The sliding windows of so many sequences need {size_text(needed)}, and this machine has "
                f"{size_text(memory_bytes())}. Run fewer sequences at once."
            )
        before = (self.numbers, self.scales)
        self._allocate(slots)
        for old, new in zip(before, (self.numbers, self.scales), strict=True):
            new[:, :, :, : old.shape[3]] = old

    def read(self, layer: int, slots: SlotIds) -> tuple[Floats, Floats]:
        member = self._group.layers.index(layer)
        both = decode(self.numbers[:, member][:, :, slots], self.scales[:, member][:, :, slots])
        keys, values = np.ascontiguousarray(both.swapaxes(1, 2))
        return keys, values

    def write(self, layer: int, slots: NDArray[np.integer], keys: Floats, values: Floats) -> None:
        """Round keys and values, each (slots, kv_heads, head_size), to the cache's type, and store them."""
        member = self._group.layers.index(layer)
        encoded = encode(np.stack([keys, values]).swapaxes(1, 2), self.kv_type)
        self.numbers[:, member][:, :, slots], self.scales[:, member][:, :, slots] = encoded

    def zero(self, slots: SlotIds) -> None:
        self.numbers[:, :, :, slots] = 0
        self.scales[:, :, :, slots] = 0

    def copy(self, sources: SlotIds, targets: SlotIds) -> None:
        for array in filter(np.size, (self.numbers, self.scales)):
            for head in np.ndindex(array.shape[:3]):
                array[head][targets] = array[head][sources]

    def rotate_keys(self, slots: SlotIds, delta: int) -> None:
        for keys, scales, rope in zip(self.numbers[0], self.scales[0], self._ropes, strict=True):
            for start in range(0, len(slots), CHUNK):
                chunk = slots[start : start + CHUNK]
                turned = self._rotated(decode(keys[:, chunk], scales[:, chunk]), delta, rope)
                keys[:, chunk], scales[:, chunk] = encode(turned, self.kv_type)

    def _rotated(self, keys: Floats, delta: int, rope: Rope) -> Floats:
        """`keys` is (kv_heads, slots, head_size). Each pair of values is a complex number, which is multiplied."""
        if self.rope:
            turned: Floats = self.rope(keys.swapaxes(0, 1), np.full(keys.shape[1], delta), rope.frequencies)
            return turned.swapaxes(0, 1)
        turns = np.exp(1j * (delta * rope.frequencies)).astype(np.complex64)
        return np.asarray(keys.view(np.complex64) * turns).view(np.float32)

    def dump(self, slots: SlotIds) -> Contents:
        numbers, scales = (array[:, :, :, slots].transpose(1, 0, 3, 2, 4) for array in (self.numbers, self.scales))
        return np.ascontiguousarray(numbers), np.ascontiguousarray(scales)

    def load(self, slots: SlotIds, contents: Contents) -> None:
        for array, values in zip((self.numbers, self.scales), contents, strict=True):
            array[:, :, :, slots] = values.transpose(1, 0, 3, 2, 4)
