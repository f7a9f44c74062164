"""The pool of sliding-window layers, which has fewer slots than the cache has cells.

These layers attend only to a sequence's latest `window` positions, so older cells can do without keys and values. The
cells themselves stay, with their tokens. If a rewind or a fork needs such a cell again, `recompute.py` refills it.

Nothing is freed eagerly. When the pool runs out of slots, it takes the oldest ones that are not *protected*:

- Each sequence's latest `window + SLACK` positions are protected, so a short rewind never has to recompute.
- So are the windows at the last few *checkpoints*, the places where a sequence was forked or cut. A system prompt that
  many requests share is therefore recomputed at most once.

If all slots are protected, the pool grows. So it can always serve as many sequences as the cells can.
"""

import numpy as np
from numpy.typing import NDArray

from workbench.cache.cells import Cells
from workbench.cache.index import NO_CELLS, CellIds, SequenceIndex
from workbench.cache.pools import Pool, SlotIds, Store
from workbench.cache.uninterruptible import uninterruptible
from workbench.model.config import Config
from workbench.model.layers import Group

NONE = -1  # a cell without a slot, or a slot without a cell
SLACK = 128
USUAL_STEP_ROWS = 512
MOST_CHECKPOINTS = 4
GROWTH = 1.5


def gives_slots_away(config: Config, group: Group) -> bool:
    """Beside recurrent layers, a window keeps all its slots, because recomputing a state reads old keys and values."""
    return bool(group.window) and not config.recurrent_layers


def first_slots(config: Config, context: int) -> list[int]:
    """Return the slots that each group's pool starts with: for a window, enough for one sequence and a large step."""
    return [
        min(context, 2 * group.window + USUAL_STEP_ROWS) if gives_slots_away(config, group) else context
        for group in config.groups
    ]


class WindowPool(Pool):
    """Maps cells to slots. `cells` is the cache that this pool belongs to."""

    def __init__(self, group: Group, store: Store, cells: Cells) -> None:
        super().__init__(group, store)
        self.lock = cells.lock
        self._indexes = cells.index
        self._slot_of = np.full(cells.size, NONE, np.int32)  # by cell
        self._cell_of = np.full(store.slots, NONE, np.int32)  # by slot
        self._assigned_at = np.zeros(store.slots, np.int64)  # by slot, on `_clock`
        self._clock = 0
        # By slot: its cell was recomputed for a sequence from which earlier cells had been removed or shifted. Another
        # owner of that cell may still have all of them, and must not take the result for its own.
        self._inexact = np.zeros(store.slots, bool)
        self._checkpoints: dict[int, CellIds] = {}  # by their last cell, the least recently used first

    def slots_of(self, cells: CellIds) -> SlotIds:
        return self._slot_of[cells]

    def missing(self, index: SequenceIndex, start: int) -> NDArray[np.bool_]:
        """Return, for each cell of a sequence from the place `start` on, whether it must be recomputed before use."""
        slots = self._slot_of[index.cells[start:]]
        missing = slots == NONE
        exact = max(0, index.exact - start)
        missing[:exact] |= self._inexact[slots[:exact]]
        return missing

    def find_slots(self, new_cells: CellIds) -> SlotIds:
        return self.free_slots(len(new_cells))

    def free_slots(self, count: int) -> SlotIds:
        """Return `count` free slots. To get them, the pool may take slots from unprotected cells, or grow."""
        free = np.flatnonzero(self._cell_of == NONE)
        if len(free) < count:
            self._reclaim_or_grow(count, lacking=count - len(free))
            free = np.flatnonzero(self._cell_of == NONE)
        return free[:count].astype(np.int32)

    @uninterruptible
    def _reclaim_or_grow(self, count: int, lacking: int) -> None:
        # Taking a few more than are lacking spares the next steps this search.
        self._forget(self._cell_of[self._unprotected()[: max(lacking, SLACK)]])
        needed = int(np.count_nonzero(self._cell_of != NONE)) + count
        if needed > self.store.slots:
            self._grow(max(needed, min(len(self._slot_of), int(GROWTH * self.store.slots))))

    def _unprotected(self) -> SlotIds:
        """Return the used slots that may be taken from their cells, the oldest first."""
        latest = (index.cells[self._protected_from(index) :] for index in self._indexes.values())
        protected = self._slot_of[np.concatenate([NO_CELLS, *latest, *self._checkpoints.values()])]
        candidates = self._cell_of != NONE
        candidates[protected[protected != NONE]] = False
        slots = np.flatnonzero(candidates).astype(np.int32)
        return slots[np.argsort(self._assigned_at[slots])]

    def _protected_from(self, index: SequenceIndex) -> int:
        return index.window_start(index.next_position - SLACK, self.group.window)

    def _grow(self, slots: int) -> None:
        added = (0, slots - self.store.slots)
        self.store.grow(slots)
        self._cell_of = np.pad(self._cell_of, added, constant_values=NONE)
        self._assigned_at = np.pad(self._assigned_at, added)
        self._inexact = np.pad(self._inexact, added)

    def assign(self, cells: CellIds, slots: SlotIds) -> None:
        self._slot_of[cells] = slots
        self._cell_of[slots] = cells
        self._inexact[slots] = False
        self._assigned_at[slots] = np.arange(self._clock, self._clock + len(slots))
        self._clock += len(slots)

    @uninterruptible
    def refill(self, cells: CellIds, slots: SlotIds, inexact: NDArray[np.bool_]) -> None:
        """Note that these slots hold the cells' recomputed keys and values."""
        self._forget(cells)
        self.assign(cells, slots)
        self._inexact[slots] = inexact

    def _forget(self, cells: CellIds) -> None:
        """Free the slots of those cells that have one."""
        slots = self._slot_of[cells]
        self._cell_of[slots[slots != NONE]] = NONE
        self._slot_of[cells] = NONE

    def release(self, cells: CellIds) -> None:
        self._forget(cells)
        self._checkpoints = {last: window for last, window in self._checkpoints.items() if last not in cells}

    def checkpoint(self, index: SequenceIndex, place: int) -> None:
        window = index.cells[index.window_start(index.position_at(place - 1), self.group.window) : place].copy()
        last = int(window[-1])
        self._checkpoints.pop(last, None)
        self._checkpoints[last] = window
        if len(self._checkpoints) > MOST_CHECKPOINTS:
            del self._checkpoints[next(iter(self._checkpoints))]

    def kept_places(self, index: SequenceIndex) -> NDArray[np.int64]:
        start = self._protected_from(index)
        return start + np.flatnonzero(~self.missing(index, start)).astype(np.int64)

    def count_held(self, cells: CellIds) -> int:
        return int(np.count_nonzero(self._slot_of[cells] != NONE))

    def make_room(self, slots: int) -> None:
        self.free_slots(slots)

    def copy(self, sources: CellIds, targets: CellIds) -> None:
        present = self._slot_of[sources] != NONE
        originals = self._slot_of[sources[present]]
        copies = self.free_slots(len(originals))
        self.store.copy(originals, copies)
        self.assign(targets[present], copies)

    def renumber(self, old: CellIds, new: CellIds) -> None:
        """Only the map changes. The keys and values stay in their slots."""
        slots = self._slot_of[old]
        self._slot_of[old] = NONE
        self._slot_of[new] = slots
        self._cell_of[slots[slots != NONE]] = new[slots != NONE]
        self._checkpoints = {}

    def rotate_keys(self, cells: CellIds, delta: int) -> None:
        slots = self._slot_of[cells]
        self.store.rotate_keys(slots[slots != NONE], delta)
