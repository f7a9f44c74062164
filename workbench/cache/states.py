"""The pool of recurrent states. A *slot* holds one state of all recurrent layers: the state after one particular cell.

A state belongs to a cell, and not to a sequence. So a fork shares it, and a rewind finds whichever states earlier cells
still have. A step reads one slot for each sequence and writes others, so nothing is lost if it is not committed.

The pool has a fixed size. When a step needs slots, it takes them in this order:

1. from *passing* states, which a sequence has left behind, once there are more than a short rewind needs;
2. slots that are free;
3. from the other passing states, and then from checkpoints: first the one whose idle time ÷ weight is largest;
4. only if the step cannot run otherwise, from the latest states of sequences that are not in the step.

A state that is gone is computed again, from the nearest earlier one.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from workbench.cache.views import Ints
from workbench.errors import whole_number
from workbench.model.config import Config

NONE = -1
PASSING_KEPT = 8  # for each sequence that is under way
# A state's weight says how likely a later request is to start from it.
PASSING = 0
FALLBACK = 1  # a checkpoint that only shortens a rewind
MESSAGE_START = 4
PROMPT_END = 32  # a checkpoint also gains this much each time that a sequence starts from it
MOST_WEIGHT = 1024
DEFAULT_BYTES = 1 << 30
SLOTS_PER_SEQUENCE = 3  # one to read, one to write, and one for a checkpoint
FEWEST_BY_DEFAULT = 24
MOST_BY_DEFAULT = 256 * SLOTS_PER_SEQUENCE


class StateStore(Protocol):
    """The tensors of all recurrent states. Backends implement this."""

    slots: int

    def dump(self, slots: Ints) -> NDArray[np.float32]:
        """Return these slots as (slots, values): the arrays of `config.state_shapes`, flat and one after another."""

    def load(self, slots: Ints, states: NDArray[np.float32]) -> None:
        """Write what `dump` returned."""


def state_slots(config: Config, asked: int | None = None) -> int:
    """Return the size of an engine's pool: as asked, or about 1 GiB. A model without recurrent layers has none."""
    if asked is not None:
        whole_number("state_slots", asked, SLOTS_PER_SEQUENCE)
    if not config.state_bytes:
        return 0
    return asked or min(max(DEFAULT_BYTES // config.state_bytes, FEWEST_BY_DEFAULT), MOST_BY_DEFAULT)


class StatePool:
    """Cells are named by their stamps here, because a stamp is never used twice, and `defrag` does not change it."""

    def __init__(self, store: StateStore, slot_bytes: int) -> None:
        self.store = store
        self.nbytes = store.slots * slot_bytes
        self.stamps = np.full(store.slots, NONE, np.int64)  # by slot
        self.weights = np.zeros(store.slots, np.int64)
        self._used_at = np.zeros(store.slots, np.int64)
        self._clock = 0

    def slot_of(self, stamp: int) -> int:
        """Return the slot that holds the state after this cell, or NONE."""
        slot = int((self.stamps == stamp).argmax())
        return slot if self.stamps[slot] == stamp else NONE

    def touch(self, slot: int, weight: int) -> None:
        """Note that a state has just been used, and give it this weight."""
        self._clock += 1
        self._used_at[slot] = self._clock
        self.weights[slot] = min(weight, MOST_WEIGHT)

    def assign(self, slot: int, stamp: int, weight: int) -> None:
        self.touch(slot, weight)
        self.stamps[slot] = stamp

    def forget(self, stamps: Ints) -> None:
        self.stamps[np.isin(self.stamps, stamps)] = NONE

    def take(self, needed: int, wanted: int, read: list[int], latest: list[int]) -> list[int]:
        """Empty `needed` slots, and up to `wanted` more, and return them. There may be fewer if the pool is too small.

        `read` are the stamps whose states the step reads, and `latest` those of all sequences that are under way.
        """
        is_used = self.stamps != NONE
        is_latest = np.isin(self.stamps, latest)
        passing = np.flatnonzero(is_used & (self.weights == PASSING) & ~is_latest)
        passing = passing[np.argsort(self._used_at[passing])]
        rank = np.where(is_latest, 4, np.where(is_used, 3, 1))
        rank[passing] = 2
        rank[passing[: -PASSING_KEPT * max(1, len(latest))]] = 0
        rank[np.isin(self.stamps, read)] = 5
        idle = (self._clock - self._used_at) * is_used
        order = np.lexsort((-idle / self.weights.clip(min=1), rank))
        # What a step only wants may displace half of the checkpoints, so that no one step wipes out the best ones.
        spare = np.count_nonzero(rank < 3) + np.count_nonzero(rank == 3) // 2
        count = max(min(needed + wanted, spare), min(needed, np.count_nonzero(rank < 5)))
        self.stamps[order[:count]] = NONE
        return list(order[:count].tolist())
