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

from workbench.cache.index import CellIds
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
    ends: Ints | None = None  # each row's `stops`, if the rows are not simply those of `new`

    @property
    def slots(self) -> SlotIds:
        return np.concatenate([self.past, self.new])

    @property
    def stops(self) -> Ints:
        """For each row, the entry after its own. This is the causal mask."""
        return np.arange(1, len(self.new) + 1) + len(self.past) if self.ends is None else self.ends

    def only(self, wanted: Ints) -> "SequenceView":
        """Return the view of those of its rows that are among the step's `wanted` rows, numbered as they are there."""
        kept = np.isin(self.rows, wanted)
        rows = wanted.searchsorted(self.rows[kept])
        return self._replace(rows=rows, starts=self.starts[kept], ends=self.stops[kept])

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
    owners: Ints  # for each row, the number of its list
    sequences: list[SequenceView]

    @classmethod
    def of(cls, sequences: list[SequenceView], writes: bool = True) -> "View":
        rows = sum(len(sequence.rows) for sequence in sequences)
        written = np.empty(rows * writes, np.int64)
        owners = np.empty(rows, np.int64)
        spans = np.empty((rows, 2), np.int64)
        edges = np.empty(rows, np.int64)
        pieces = []
        end = 0
        for number, sequence in enumerate(sequences):
            pieces += [sequence.past, sequence.new]
            origin = end
            end = origin + len(sequence.past) + len(sequence.new)
            if writes:
                written[sequence.rows] = sequence.new
            owners[sequence.rows] = number
            spans[sequence.rows, 0] = origin + sequence.starts
            spans[sequence.rows, 1] = origin + sequence.stops
            edges[sequence.rows] = origin - sequence.skipped
        return cls(written, np.concatenate(pieces), spans, edges, owners, sequences)

    def only(self, wanted: Ints) -> "View":
        """Return the view for layers that run only the `wanted` rows, and store nothing."""
        parts = (sequence.only(wanted) for sequence in self.sequences)
        return View.of([part for part in parts if len(part.rows)], writes=False)


@dataclass(frozen=True)
class StateView:
    """What a step's recurrent layers need to know: which slot each sequence starts from, and which states to keep."""

    rows: list[Ints]  # for each sequence, its rows in the step
    sources: list[int]  # for each sequence, the slot of its state so far; -1 for the 0s before its first token
    targets: Ints  # for each row, the slot that gets the state after it; -1 if that state is not kept

    @property
    def order(self) -> Ints:
        """The rows, sequence by sequence."""
        return np.concatenate(self.rows)

    @property
    def ranks(self) -> Ints:
        """For each row of `order`, how many rows of its sequence come before it."""
        return np.concatenate([np.arange(len(rows)) for rows in self.rows])

    @property
    def sources_in_order(self) -> Ints:
        return np.repeat(self.sources, list(map(len, self.rows)))

    @property
    def runs(self) -> Ints:
        """(sequences, 3): where a sequence's rows start and stop in `order`, and its source."""
        edges = np.cumsum([0, *map(len, self.rows)])
        return np.column_stack([edges[:-1], edges[1:], self.sources])


class Prepared(NamedTuple):
    """A step that has cells and slots waiting for it."""

    step: CheckedStep
    cells: dict[int, CellIds]  # for each sequence, the free cells that its rows will get
    views: list[View]  # one for each group of layers. If some layers run only the wanted rows, each has a second.
    revision: int  # the cache's, which must still be the same at the commit
    states: StateView | None = None  # if the model has recurrent layers
