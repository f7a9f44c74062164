"""A pool of cells. Cell i owns row i of K and V in every layer; its number says nothing about its position.

Nothing here walks the pool: free cells wait on a stack, and each sequence has its index. These methods trust their
arguments, except `of`, which users call. `Cells` adds the checked operations.
"""

import threading
from collections import defaultdict
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from workbench.cache.index import CellIds, SequenceIndex
from workbench.errors import WorkbenchError, whole_number
from workbench.hardware import memory_bytes, size_text

MAX_SEQS = 256
MAX_POSITION = 2**31 - 1
EMPTY = -1
BYTES_PER_CELL = 52  # of the arrays below
NO_CELLS: CellIds = np.empty(0, np.int32)
BITS = 1 << np.arange(64, dtype=np.int64)

Mark = tuple[int, dict[int, int]]


class Pool:
    def __init__(self, size: int) -> None:
        self.size = size = whole_number("The number of cells", size, 1, MAX_POSITION)
        if size * BYTES_PER_CELL > memory_bytes():
            raise WorkbenchError(f"{size:,} cells need {size_text(size * BYTES_PER_CELL)}, more than this machine has.")
        self.lock = threading.RLock()
        self.positions = positions = np.full(size, EMPTY, np.int32)
        self.tokens = np.zeros(size, np.int32)
        self.owners = np.zeros((size, MAX_SEQS // 64), np.int64)  # one bit for each sequence
        self.stamps = np.zeros(size, np.int64)  # when the cell was added, which breaks ties
        self.stack = np.arange(size, dtype=np.int32)[::-1].copy()  # its first `free` entries are the free cells
        self.free = size
        self.top = 0  # no cell from here on is in use
        self._clock = 0
        self.index: defaultdict[int, SequenceIndex] = defaultdict(lambda: SequenceIndex(positions))

    def of(self, seq: int) -> CellIds:
        """The cells of `seq`, in position order."""
        return self.index[whole_number("seq", seq, 0, MAX_SEQS - 1)].cells

    def next_position(self, seq: int) -> int:
        cells = self.of(seq)
        return self.positions.item(cells[-1]) + 1 if len(cells) else 0

    def shared(self, cells: CellIds, seq: int) -> NDArray[np.bool_]:
        """Which of these cells of `seq` have another owner too."""
        others = self.owners[cells]
        others[:, seq >> 6] &= ~BITS[seq & 63]
        return np.asarray(others.any(axis=1))

    def held_only_by(self, seqs: Collection[int]) -> int:
        """How many cells would be freed if all these sequences were removed."""
        own = np.zeros(MAX_SEQS // 64, np.int64)
        for seq in seqs:
            own[seq >> 6] |= BITS[seq & 63]
        cells = np.concatenate([NO_CELLS, *map(self.of, seqs)])
        freed = np.zeros(self.top, bool)
        freed[cells[~(self.owners[cells] & ~own).any(axis=1)]] = True
        return int(freed.sum())

    def need(self, count: int, giving_up: CellIds = NO_CELLS, seq: int = 0) -> None:
        """Raise unless `count` cells are free, once `seq` has left the cells `giving_up`."""
        if count > self.free and count > (free := self.free + int((~self.shared(giving_up, seq)).sum())):
            raise WorkbenchError(
                f"The context is too small: {count:,} tokens do not fit in {free:,} free cells of {self.size:,}. "
                "Use a larger context, shorten the input, or free some cells."
            )

    def take(self, seq: int, positions: NDArray[np.integer], tokens: NDArray[np.integer]) -> CellIds:
        """Fill free cells. They are in no index yet."""
        count = len(tokens)
        cells = self.stack[self.free - count : self.free][::-1].copy()
        self.free = self.free - count
        self.top = max(self.top, int(cells.max()) + 1)
        self._clock = self._clock + count
        self.positions[cells] = positions
        self.tokens[cells] = tokens
        self.owners[cells, seq >> 6] = BITS[seq & 63]
        self.stamps[cells] = np.arange(self._clock - count, self._clock)
        return cells

    def leave(self, seq: int, cells: CellIds) -> None:
        """Take `seq` off these cells, and free those that it had alone. Its index is the caller's to mend."""
        freed = cells[~self.shared(cells, seq)]
        self.owners[cells, seq >> 6] &= ~BITS[seq & 63]
        self.positions[freed] = EMPTY
        self.stack[self.free : self.free + len(freed)] = freed[::-1]
        self.free += len(freed)
        if self.free == self.size:  # an empty pool fills from the front again
            self.stack[self.size - self.top :] = np.arange(self.top)[::-1]
            self.top = 0

    def append(self, seq: int, positions: NDArray[np.integer], tokens: NDArray[np.integer]) -> CellIds:
        """Add tokens whose positions rise, and follow all that `seq` holds."""
        cells = self.take(seq, positions, tokens)
        index = self.index[seq]
        index.splice(index.count, index.count, cells)
        return cells

    def mark(self, seqs: list[int]) -> Mark:
        return self.free, {seq: self.index[seq].count for seq in seqs}

    def undo_appends(self, mark: Mark) -> None:
        """Go back to `mark`, even from the middle of an append: taking a cell leaves its number on the stack."""
        free, counts = mark
        taken = self.stack[self.free : free]
        self.positions[taken] = EMPTY
        self.owners[taken] = 0
        self.free = free
        for seq, count in counts.items():
            self.index[seq].splice(count, self.index[seq].count, NO_CELLS)
