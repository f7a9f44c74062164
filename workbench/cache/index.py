"""One sequence's cells, sorted by position. It is vLLM's block table, with blocks of one token.

The index is a plain sorted array. Tokens nearly always arrive in position order, so keeping it sorted is an append, and
finding a position is a binary search. A cell's *place* is its index in this array. Until cells are removed from the
middle of a sequence, place and position are equal.
"""

import bisect

import numpy as np
from numpy.typing import ArrayLike, NDArray

CellIds = NDArray[np.int32]
NO_CELLS: CellIds = np.empty(0, np.int32)
# The CPU's attention kernel works in tiles of this many cells, counted from a sequence's first cell. A window must not
# move the edges of those tiles, or sums would be added in another order and the logits' last bits would change.
ALIGNMENT = 64


def common_length(a: ArrayLike, b: ArrayLike) -> int:
    """Return the length of the common prefix of two lists of tokens."""
    first, second = map(np.asarray, (a, b))
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


class SequenceIndex:
    """The sorted cells of one sequence. Cells at one position stand in the order in which they were added."""

    def __init__(self, positions: NDArray[np.int32]) -> None:
        self._positions = positions  # of all cells, by cell number
        self.buffer = NO_CELLS  # the first `count` entries are in use
        self.count = 0
        self.exact = 0  # this many leading cells hold the very K and V that a fresh prefill of their tokens would give
        # A `Generation` compares these two between its steps, to learn what others did to its sequence.
        self.additions = 0  # cells that have ever joined the sequence
        self.shifts = 0  # calls of `seq_add` that have moved its cells

    @property
    def cells(self) -> CellIds:
        return self.buffer[: self.count]

    @property
    def next_position(self) -> int:
        """The position after the last cell's, or 0 if the sequence is empty."""
        return self.position_at(self.count - 1) + 1 if self.count else 0

    def position_at(self, place: int) -> int:
        return self._positions.item(self.buffer[place])

    def place_of(self, position: int) -> int:
        """Return the place of the first cell at or after `position`."""
        return bisect.bisect_left(self.buffer, position, 0, self.count, key=self._positions.item)

    def window_start(self, position: int, window: int) -> int:
        """Return the first place that attention reads for a row at `position`: its window's, rounded down to a tile."""
        return self.place_of(position - window + 1) // ALIGNMENT * ALIGNMENT if window else 0

    def splice(self, start: int, stop: int, cells: CellIds) -> None:
        """Replace the cells at the places [start, stop) with `cells`. The cells before `start` are not touched."""
        if stop < self.count:
            cells = np.concatenate([cells, self.buffer[stop : self.count]])
        count = start + len(cells)
        if count > len(self.buffer):
            self.buffer = np.concatenate([self.cells, np.empty(2 * count - self.count, np.int32)])
        self.buffer[start:count] = cells
        self.count = count
        self.exact = min(self.exact, start)
