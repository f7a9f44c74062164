"""Where the keys and values of one group of layers are kept.

A backend allocates a `Store` for each group. A *slot* of the store holds one token's keys and values for all layers of
the group. A `Pool` says which cell has which slot. Layers that see every token need a slot for every cell, so their
pool, in this file, simply uses the cell's number. `windows.py` has the pool of sliding-window layers.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from workbench.cache.index import CellIds, SequenceIndex
from workbench.model.layers import Group

SlotIds = NDArray[np.int32]
# The numbers as they are stored, (layers, 2, slots, kv_heads, head_size), with K before V; and an 8-bit cache's float16
# scales, (layers, 2, slots, kv_heads, blocks). A cache of floats has 0 blocks.
Contents = tuple[NDArray[Any], NDArray[np.float16]]


class Store(Protocol):
    """The tensors of one group. Backends implement this."""

    kv_type: str  # a key of KV_FORMATS
    slots: int  # how many it has
    rope: Callable[..., Any] | None  # if set, `rotate_keys` calls this function, which is like the reference's

    def read(self, layer: int, slots: SlotIds) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return copies of one layer's keys and values, each (slots, kv_heads, head_size). `layer` is the model's."""

    def zero(self, slots: SlotIds) -> None: ...

    def copy(self, sources: SlotIds, targets: SlotIds) -> None:
        """Copy the contents of slots. The two lists may overlap."""

    def rotate_keys(self, slots: SlotIds, delta: int) -> None:
        """Rotate stored keys on by `delta` positions."""

    def dump(self, slots: SlotIds) -> Contents:
        """Return these slots' contents, bit for bit, in a layout that all backends share."""

    def load(self, slots: SlotIds, contents: Contents) -> None:
        """Write what `dump` returned."""

    def grow(self, slots: int) -> None:
        """Make the store this large, and keep its contents."""


class Pool:
    """The pool of layers without a window: cell i has slot i, for as long as the cell is in use."""

    def __init__(self, group: Group, store: Store) -> None:
        self.group = group
        self.store = store

    @property
    def nbytes(self) -> int:
        return self.store.slots * self.group.slot_bytes(self.store.kv_type)

    def slots_of(self, cells: CellIds) -> SlotIds:
        return cells

    def find_slots(self, new_cells: CellIds) -> SlotIds:
        """Return free slots for cells that are about to be filled. They stay free until `assign` is called."""
        return new_cells

    def assign(self, cells: CellIds, slots: SlotIds) -> None:
        """Note that these slots now hold the cells' keys and values."""

    def release(self, cells: CellIds) -> None:
        """Note that these cells have been freed."""

    def checkpoint(self, index: SequenceIndex, place: int) -> None:
        """Try to keep what a sequence needs to go on from `place`. This pool keeps everything anyway."""

    def kept_places(self, index: SequenceIndex) -> NDArray[np.int64]:
        """Return the places in a sequence whose keys and values an export must hold."""
        return np.arange(index.count, dtype=np.int64)

    def count_held(self, cells: CellIds) -> int:
        """Return how many of these cells have keys and values here."""
        return len(cells)

    def make_room(self, slots: int) -> None:
        """Make sure that this many slots are free for new cells, so that a later call cannot fail halfway."""

    def copy(self, sources: CellIds, targets: CellIds) -> None:
        self.store.copy(sources, targets)

    def renumber(self, old: CellIds, new: CellIds) -> None:
        """Follow cells that get other numbers."""
        self.store.copy(old, new)

    def rotate_keys(self, cells: CellIds, delta: int) -> None:
        """Follow a shift. A key is stored rotated by its position, and rotations add up. Values have no position."""
        self.store.rotate_keys(cells, delta)
