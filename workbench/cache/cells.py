"""A pool of cells. Cell i owns row i of K and V in every layer; its number says nothing about its position."""

import numpy as np
from numpy.typing import NDArray

from workbench.errors import WorkbenchError

MAX_SEQS = 256
MAX_POSITION = 2**31 - 1
EMPTY = -1


class Cells:
    """Keeps, for each sequence, the list of its cells in position order: that list is what attention reads."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.positions = np.full(size, EMPTY, np.int32)
        self.tokens = np.full(size, EMPTY, np.int32)
        self._lists: dict[int, NDArray[np.int32]] = {}
        self._revisions = np.zeros(MAX_SEQS, np.int64)

    @property
    def free(self) -> int:
        return self.size - sum(map(len, self._lists.values()))

    def of(self, seq: int) -> NDArray[np.int32]:
        """The cells of `seq`, in position order."""
        return self._lists.get(seq, np.empty(0, np.int32))

    def next_position(self, seq: int) -> int:
        cells = self.of(seq)
        return int(self.positions[cells[-1]]) + 1 if len(cells) else 0

    def revision(self, seq: int) -> int:
        """A number that changes whenever `seq` does."""
        return int(self._revisions[seq])

    def need(self, count: int, replacing: int | None = None) -> None:
        """Raise unless `count` tokens fit, once the sequence `replacing` has been emptied."""
        free = self.free + (0 if replacing is None else len(self.of(replacing)))
        if count > free:
            raise WorkbenchError(
                f"The context is too small: {count:,} tokens do not fit in {free:,} free cells of "
                f"{self.size:,}. Make the engine with a larger context=, shorten the input, or call reset()."
            )

    def append(self, seq: int, positions: NDArray[np.int64], tokens: NDArray[np.int64]) -> NDArray[np.int32]:
        """Give free cells to tokens that follow all that `seq` holds."""
        self.need(len(tokens))
        unused = np.ones(self.size, bool)
        for cells in self._lists.values():
            unused[cells] = False
        taken = np.flatnonzero(unused)[: len(tokens)].astype(np.int32)
        self.positions[taken], self.tokens[taken] = positions, tokens
        self._revisions[seq] += 1
        self._lists[seq] = np.concatenate([self.of(seq), taken])
        return taken

    def truncate(self, seq: int, count: int) -> None:
        """Keep only the first `count` cells of `seq`."""
        self._revisions[seq] += 1
        self._lists[seq] = self.of(seq)[:count]

    def clear(self) -> None:
        self._revisions += 1
        self._lists = {}
