"""The index by (sequence, position): for one sequence, its cells sorted by position.

It is a plain sorted array. Tokens nearly always arrive in position order, so keeping it sorted is an append, and
a lookup is a binary search. It is also the list of cells that attention reads.
"""

import bisect

import numpy as np
from numpy.typing import NDArray

CellIds = NDArray[np.int32]


class SequenceIndex:
    """Cells at one position stand in the order in which they were added."""

    def __init__(self, positions: NDArray[np.int32]) -> None:
        self._positions = positions  # of the whole pool
        self.buffer: CellIds = np.empty(0, np.int32)  # the first `count` entries are in use
        self.count = 0
        self.revision = 0  # changes whenever the sequence does
        self.exact = 0  # so many leading cells hold just the K and V that a fresh prefill would give

    @property
    def cells(self) -> CellIds:
        return self.buffer[: self.count]

    def place_of(self, position: int) -> int:
        """The place of the first cell at or after `position`."""
        return bisect.bisect_left(self.buffer, position, 0, self.count, key=self._positions.item)

    def splice(self, start: int, stop: int, cells: CellIds) -> None:
        """Put `cells` in place of those at [start, stop). Earlier cells cost nothing."""
        if stop < self.count:
            cells = np.concatenate([cells, self.buffer[stop : self.count]])
        count = start + len(cells)
        if count > len(self.buffer):
            self.buffer = np.concatenate([self.cells, np.empty(2 * count - self.count, np.int32)])
        self.buffer[start:count] = cells
        self.count = count
        self.revision = self.revision + 1
        self.exact = min(self.exact, start)
