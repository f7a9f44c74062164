"""One group's keys and values on the device. Changes are made in place, because CUDA graphs hold their addresses."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from workbench.backends.protocol import Floats
from workbench.backends.torch.devices import out_of_memory
from workbench.backends.torch.layouts import LayerKV
from workbench.backends.torch.plain import encoded, gathered, hadamard_matrix, rotated, rotations, transformed
from workbench.cache.pools import Contents, SlotIds
from workbench.model.kv_rounding import scale_count
from workbench.model.layers import Group

DTYPES = {"f16": torch.float16, "f32": torch.float32, "q8_0": torch.int8}
TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
SPARE_SLOTS = 2  # for padding: see `ViewPlan.write`


def empty_cache(group: Group, leading: tuple[int, ...], kv_type: str, device: torch.device) -> LayerKV:
    heads = (*leading, 2 * group.kv_heads)
    cells = torch.zeros((*heads, group.head_size), dtype=DTYPES[kv_type], device=device)
    scales = torch.zeros((*heads, scale_count(kv_type, group.head_size)), dtype=torch.float16, device=device)
    return LayerKV(cells, scales)


class TorchStore:
    """`numbers` and `scales` are [layer][slot][all K heads, then all V heads][value].

    `frequencies` are RoPE's, for each layer of the model.
    """

    def __init__(self, group: Group, frequencies: Sequence[torch.Tensor], slots: int, kv_type: str) -> None:
        self.kv_type = group.stored_as(kv_type)
        self.rope: Callable[..., Any] | None = None
        self._group = group
        self._frequencies = frequencies
        self._device = frequencies[0].device
        self._allocate(slots)
        if self.numbers.dtype == torch.int8:  # a step must not be the one that moves this matrix to the device
            hadamard_matrix(group.head_size, self.numbers.device)

    def _allocate(self, slots: int) -> None:
        leading = (len(self._group.layers), slots + SPARE_SLOTS)
        self.numbers, self.scales = empty_cache(self._group, leading, self.kv_type, self._device)
        self.layers = dict(zip(self._group.layers, map(LayerKV, self.numbers, self.scales), strict=True))
        self.slots = slots

    def grow(self, slots: int) -> None:
        before = (self.numbers[:, : self.slots], self.scales[:, : self.slots])
        try:
            self._allocate(slots)
        except torch.OutOfMemoryError:
            needs = {"the sliding windows of so many sequences": slots * self._group.slot_bytes(self.kv_type)}
            raise out_of_memory(self._device, needs, "Run fewer sequences at once.") from None
        for old, new in zip(before, (self.numbers, self.scales), strict=True):
            new[:, : old.shape[1]] = old

    def _indices(self, slots: SlotIds | list[int]) -> torch.Tensor:
        return torch.from_numpy(np.array(slots, np.int64)).to(self._device)

    def read_tensors(self, layer: int, slots: SlotIds) -> tuple[torch.Tensor, torch.Tensor]:
        """Like `read`, but the keys and values stay on the device."""
        kv = self.layers[layer]
        keys, values = transformed(gathered(kv, self._indices(slots), torch.float32), kv).chunk(2, dim=1)
        return keys, values

    def read(self, layer: int, slots: SlotIds) -> tuple[Floats, Floats]:
        keys, values = self.read_tensors(layer, slots)
        return keys.cpu().numpy(), values.cpu().numpy()

    def zero(self, slots: SlotIds) -> None:
        for array in (self.numbers, self.scales):
            array.index_fill_(1, self._indices(slots), 0)

    def copy(self, sources: SlotIds, targets: SlotIds) -> None:
        read = self._indices(sources)
        written = self._indices(targets)
        for kv in self.layers.values():
            for array in kv:
                array[written] = array[read]

    def rotate_keys(self, slots: SlotIds, delta: int) -> None:
        if not len(slots):
            return
        indices = self._indices(slots)
        for layer, kv in self.layers.items():
            keys = LayerKV(*(array[:, : self._group.kv_heads] for array in kv))
            heads = transformed(gathered(keys, indices, torch.float32), keys)
            if self.rope:
                heads = self.rope(heads, np.full(len(slots), delta), self._frequencies[layer].clone())
            else:
                heads = rotated(heads, rotations(self._indices([delta]), self._frequencies[layer]))
            for array, values in zip(keys, encoded(transformed(heads, keys), keys), strict=False):
                array[indices] = values

    def dump(self, slots: SlotIds) -> Contents:
        numbers, scales = (
            array[:, self._indices(slots)].unflatten(2, (2, self._group.kv_heads)).transpose(1, 2).contiguous().cpu()
            for array in (self.numbers, self.scales)
        )
        return numbers.numpy(), scales.numpy()

    def load(self, slots: SlotIds, contents: Contents) -> None:
        for array, values in zip((self.numbers, self.scales), contents, strict=True):
            array[:, self._indices(slots)] = torch.tensor(values, device=self._device).transpose(1, 2).flatten(2, 3)
