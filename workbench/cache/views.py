"""What a step's attention needs to know about the cache: where each row writes, and which slots it may read.

vLLM calls these the slot mapping and the block tables. A step has one `View` for each group of layers.

Without a sliding window, as in Llama, a view is simple: each sequence lists all its slots, and each row sees that list
from its beginning up to the row's own slot. `starts` and `skipped` are then 0.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.cache.pools import SlotIds

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class CheckedStep:
    """A step that fits the model and the cache. `tokens` and `positions` have one entry for each row."""

    tokens: Ints
    positions: Ints
    wanted: Ints  # the rows that get logits
    rows_of: dict[int, Ints]  # for each sequence, its rows


class SequenceView(NamedTuple):
    """One sequence's part of a view. Its list of slots is `past` and then `new`, in position order."""

    rows: Ints  # the sequence's rows in the step
    past: SlotIds  # of the cached tokens, from the start of the first row's window on
    new: SlotIds  # of the rows themselves
    starts: Ints  # for each row, the first entry of the list that it may see. The last one is the row's own.
    skipped: int  # the sequence's cells before the list, which lie outside the window; a whole number of tiles
    positions: Callable[[], Ints]  # returns the position of each entry. Only a reader's own attention asks for them.

    @property
    def slots(self) -> SlotIds:
        return np.concatenate([self.past, self.new])

    @property
    def stops(self) -> Ints:
        """For each row, the entry after its own. This is the causal mask."""
        return np.arange(1, len(self.new) + 1) + len(self.past)

    @property
    def mask(self) -> NDArray[np.bool_]:
        """(rows, entries): whether a row may see an entry of the list."""
        entries = np.arange(len(self.past) + len(self.new))
        return (self.starts[:, None] <= entries) & (entries < self.stops[:, None])


@dataclass(frozen=True)
class View:
    """The lists of all sequences of a step, flattened into arrays that a kernel can take."""

    written: Ints  # for each row, the slot that gets its K and V. It is empty if the group has them already.
    visible: SlotIds  # the sequences' lists, one after another
    spans: Ints  # (rows, 2): a row attends to visible[start:stop]
    edges: Ints  # for each row, where the kernel's tiles are counted from: the start of its list, minus `skipped`
    sequences: list[SequenceView]

    @classmethod
    def of(cls, sequences: list[SequenceView], writes: bool = True) -> "View":
        rows = sum(len(sequence.rows) for sequence in sequences)
        written = np.empty(rows, np.int64)
        spans = np.empty((rows, 2), np.int64)
        edges = np.empty(rows, np.int64)
        pieces = []
        end = 0
        for sequence in sequences:
            pieces += [sequence.past, sequence.new]
            origin = end
            end = origin + len(sequence.past) + len(sequence.new)
            written[sequence.rows] = sequence.new
            spans[sequence.rows, 0] = origin + sequence.starts
            spans[sequence.rows, 1] = origin + sequence.stops
            edges[sequence.rows] = origin - sequence.skipped
        return cls(written if writes else written[:0], np.concatenate(pieces), spans, edges, sequences)
