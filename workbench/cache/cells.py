"""The cells of the KV cache, and llama.cpp's operations on sequences.

`Cells` is the allocator, like vLLM's BlockPool with blocks of one token. A *cell* stands for one cached token.
It has a position, a token id, and a set of sequences that own it, so sequences can share a prefix. A cell's number
says nothing about its position. Free cells wait on a stack, and each sequence has an index of its own cells, so no
common operation has to walk through all cells.

`wb.Cells` is this bookkeeping alone. An engine's cache also has `pools`, which hold the cells' keys and values.
Ranges of positions are [p0, p1), and a negative p1 means "to the end".
"""

import threading
from collections import defaultdict
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from workbench.cache.index import NO_CELLS, CellIds, SequenceIndex
from workbench.cache.lookups import TokenLookup
from workbench.cache.pools import Pool
from workbench.cache.uninterruptible import uninterruptible
from workbench.cache.verify import Verifier
from workbench.errors import WorkbenchError, whole_number
from workbench.hardware import memory_bytes, size_text

MAX_SEQS = 256
MAX_POSITION = 2**31 - 1
MAX_LOOK_BACK = 1 << 24
EMPTY = -1  # the position of a free cell
BYTES_PER_CELL = 52  # of the arrays in `Cells`
BITS = 1 << np.arange(64, dtype=np.int64)  # sequence s owns a cell if owners[cell, s >> 6] has the bit BITS[s & 63]


def checked_seq(seq: int, low: int = 0) -> int:
    return whole_number("seq", seq, low, MAX_SEQS - 1)


class Cells:
    """`size` cells, which up to 256 sequences share. An operation that is refused changes nothing."""

    def __init__(self, size: int, lookup: str | None = None) -> None:
        self.size = size = whole_number("The number of cells", size, 1, MAX_POSITION)
        if size * BYTES_PER_CELL > memory_bytes():
            raise WorkbenchError(f"{size:,} cells need {size_text(size * BYTES_PER_CELL)}, more than this machine has.")
        self.lock = threading.RLock()
        self.positions = positions = np.full(size, EMPTY, np.int32)
        self.tokens = np.zeros(size, np.int32)
        self.owners = np.zeros((size, MAX_SEQS // 64), np.int64)  # one bit for each sequence
        self.stamps = np.zeros(size, np.int64)  # when each cell was added; it orders the cells at one position
        self.stack = np.arange(size, dtype=np.int32)[::-1].copy()  # its first `free` entries are the free cells
        self.free = size
        self.top = 0  # no cell from this number on is in use
        self.index: defaultdict[int, SequenceIndex] = defaultdict(lambda: SequenceIndex(positions))
        self.pools: list[Pool] = []
        self.last_token = 2**31 - 1  # the highest token id that `add` accepts
        self.revision = 0  # rises whenever a cell is taken, left or moved
        self._clock = 0
        self._lookup = TokenLookup(lookup)

    # Questions

    def of(self, seq: int) -> CellIds:
        """Return the cells of `seq`, in position order."""
        return self.index[checked_seq(seq)].cells

    def places(self, seq: int, p0: int, p1: int) -> tuple[int, int]:
        """Return where the positions [p0, p1) start and stop in the sequence's index."""
        p0, p1 = (whole_number(name, end, -MAX_POSITION - 1, MAX_POSITION) for name, end in (("p0", p0), ("p1", p1)))
        index = self.index[seq]
        start = index.place_of(p0)
        return start, index.count if p1 < 0 else max(start, index.place_of(p1))

    def shared(self, cells: CellIds, seq: int) -> NDArray[np.bool_]:
        """Return, for each of these cells of `seq`, whether another sequence owns it too."""
        others = self.owners[cells]
        others[:, seq >> 6] &= ~BITS[seq & 63]
        return np.asarray(others.any(axis=1))

    def held_only_by(self, seqs: Collection[int]) -> int:
        """Return how many cells would become free if all these sequences were removed."""
        their_bits = np.zeros(MAX_SEQS // 64, np.int64)
        for seq in seqs:
            their_bits[seq >> 6] |= BITS[seq & 63]
        cells = np.concatenate([NO_CELLS, *map(self.of, seqs)])
        freed = np.zeros(self.top, bool)
        freed[cells[~(self.owners[cells] & ~their_bits).any(axis=1)]] = True
        return int(freed.sum())

    def need(self, count: int, giving_up: CellIds = NO_CELLS, seq: int = 0) -> None:
        """Raise an error unless `count` cells will be free once `seq` has left its cells `giving_up`."""
        if count > self.free and count > (free := self.free + int((~self.shared(giving_up, seq)).sum())):
            raise WorkbenchError(
                f"The context is too small: {count:,} tokens do not fit in {free:,} free cells of {self.size:,}. "
                "Use a larger context, shorten the input, or free some cells."
            )

    # Taking and leaving cells. These methods trust their arguments.

    def next_cells(self, count: int) -> CellIds:
        """Return the cells that `take` would fill next, without taking them."""
        return self.stack[self.free - count : self.free][::-1].copy()

    def take(self, seq: int, positions: NDArray[np.integer], tokens: NDArray[np.integer]) -> CellIds:
        """Fill free cells with these tokens, and return them. The caller must put them into the sequence's index."""
        count = len(tokens)
        cells = self.next_cells(count)
        self.revision += 1
        self.free -= count
        self.top = max(self.top, int(cells.max()) + 1)
        self._clock += count
        self.positions[cells] = positions
        self.tokens[cells] = tokens
        self.owners[cells, seq >> 6] = BITS[seq & 63]
        self.stamps[cells] = np.arange(self._clock - count, self._clock)
        return cells

    def append(self, seq: int, positions: NDArray[np.integer], tokens: NDArray[np.integer]) -> CellIds:
        """Add tokens after all that `seq` holds, and return their cells. Their positions must rise."""
        cells = self.take(seq, positions, tokens)
        index = self.index[seq]
        index.splice(index.count, index.count, cells)
        index.additions += len(cells)
        return cells

    def remove(self, seq: int, start: int, stop: int) -> None:
        """Remove the places [start, stop) from the sequence."""
        if start < stop:
            self._leave(seq, self.of(seq)[start:stop])
            self.index[seq].splice(start, stop, NO_CELLS)

    def _leave(self, seq: int, cells: CellIds) -> None:
        """Take `seq` off these cells, and free those that no other sequence owns. The caller must mend the index."""
        freed = cells[~self.shared(cells, seq)]
        self.revision += 1
        self.owners[cells, seq >> 6] &= ~BITS[seq & 63]
        self.positions[freed] = EMPTY
        self.stack[self.free : self.free + len(freed)] = freed[::-1]
        self.free += len(freed)
        for pool in self.pools:
            pool.release(freed)
        if self.free == self.size:  # an empty cache fills from the front again
            self.stack[self.size - self.top :] = np.arange(self.top)[::-1]
            self.top = 0

    def _insert(self, seq: int, cells: CellIds) -> None:
        """Merge cells, which are in position order themselves, into the sequence's index."""
        if len(cells):
            index = self.index[seq]
            start = index.place_of(self.positions.item(cells[0]))
            merged = np.concatenate([index.cells[start:], cells])
            index.splice(start, index.count, merged[np.lexsort((self.stamps[merged], self.positions[merged]))])

    # The sequence operations of docs/cells.md

    @uninterruptible
    def seq_rm(self, seq: int, p0: int = 0, p1: int = -1) -> None:
        """Remove the positions [p0, p1) from `seq`; -1 is every sequence. A cell is freed when its last owner goes."""
        seq = checked_seq(seq, -1)
        every_sequence = {0, *self.index}  # never empty, so that the range is always checked
        for one in every_sequence if seq == -1 else [seq]:
            start, stop = self.places(one, p0, p1)
            if stop == self.index[one].count:
                self._checkpoint(one, start)
            self.remove(one, start, stop)

    @uninterruptible
    def seq_cp(self, src: int, dst: int, p0: int = 0, p1: int = -1) -> None:
        """Make `dst` another owner of the cells of `src` in the range. No keys or values are copied."""
        src = checked_seq(src)
        dst = checked_seq(dst)
        start, stop = self.places(src, p0, p1)
        cells = self.of(src)[start:stop]
        was_empty = not self.index[dst].count
        new = cells[self.owners[cells, dst >> 6] & BITS[dst & 63] == 0]
        self.owners[new, dst >> 6] |= BITS[dst & 63]
        self._insert(dst, new)
        self.index[dst].additions += len(new)
        self.revision += 1
        if was_empty and start == 0:
            self.index[dst].exact = min(self.index[src].exact, stop)
            self._checkpoint(src, stop)

    def _checkpoint(self, seq: int, place: int) -> None:
        """Tell the pools that a sequence goes on from the middle of this one, which is likely to happen again."""
        if 0 < place < self.index[seq].count:
            for pool in self.pools:
                pool.checkpoint(self.index[seq], place)

    @uninterruptible
    def seq_keep(self, seq: int) -> None:
        """Remove every other sequence."""
        for other in self.index.keys() - {checked_seq(seq)}:
            self.seq_rm(other)

    @uninterruptible
    def add(self, seq: int, pos: int, token: int) -> None:
        """Put a token in a free cell, with zeros for K and V. Gaps are allowed, as are several cells at a position."""
        seq = checked_seq(seq)
        pos = whole_number("pos", pos, 0, MAX_POSITION)
        token = whole_number("token", token, 0, self.last_token)
        self.need(1)
        slots = [pool.find_slots(self.next_cells(1)) for pool in self.pools]
        index = self.index[seq]
        place = index.place_of(pos + 1)
        cells = self.take(seq, np.array([pos]), np.array([token]))
        index.splice(place, place, cells)
        index.additions += 1
        for pool, slot in zip(self.pools, slots, strict=True):
            pool.assign(cells, slot)
            pool.store.zero(slot)

    @uninterruptible
    def seq_add(self, seq: int, p0: int, p1: int, delta: int) -> None:
        """Move the range by `delta` positions. Shared cells are copied first, and cells that fall below 0 leave."""
        seq = checked_seq(seq)
        delta = whole_number("delta", delta, -MAX_POSITION - 1, MAX_POSITION)
        start, stop = self.places(seq, p0, p1)
        if not delta or start == stop:
            return
        cells = self.of(seq)[start:stop]
        whole_number(
            "The highest position after the shift", max(0, self.positions.item(cells[-1]) + delta), 0, MAX_POSITION
        )
        falls = self.positions[cells].astype(np.int64) + delta < 0
        moved = cells[~falls]
        shared = self.shared(moved, seq)
        originals = moved[shared]
        self.need(len(originals), cells[falls], seq)
        for pool in self.pools:
            pool.make_room(pool.count_held(originals))

        self._leave(seq, cells[falls])
        if len(originals):
            moved[shared] = copies = self.take(seq, self.positions[originals], self.tokens[originals])
            self.stamps[copies] = self.stamps[originals]
            for pool in self.pools:
                pool.copy(originals, copies)
            self._leave(seq, originals)
        self.positions[moved] += delta
        self.index[seq].splice(start, stop, NO_CELLS)
        self._insert(seq, moved)
        self.index[seq].shifts += 1
        for pool in self.pools:
            pool.rotate_keys(moved, delta)

    @uninterruptible
    def defrag(self) -> None:
        """Renumber the used cells from 0, with each sequence's cells together and in position order."""
        listed = np.concatenate([NO_CELLS, *(self.of(seq) for seq in sorted(self.index))])
        old = listed[np.sort(np.unique(listed, return_index=True)[1])]  # a shared cell stays with its first owner
        new = np.arange(len(old), dtype=np.int32)
        renumbered = np.empty(self.size, np.int32)
        renumbered[old] = new
        self.revision += 1
        for pool in self.pools:
            pool.renumber(old[old != new], new[old != new])
        for array in (self.positions, self.tokens, self.owners, self.stamps):
            array[new] = array[old]
        self.top = len(old)
        self.positions[self.top :] = EMPTY
        self.owners[self.top :] = 0
        self.stack[: self.free] = np.arange(self.top, self.size)[::-1]
        for index in self.index.values():
            index.cells[:] = renumbered[index.cells]

    # The previous-token lookup of lessons 07 and 08. Only n-gram models use it: see `lookups.py`.

    def prev_tokens(self, seq: int, pos: int, n: int) -> list[int]:
        """Return the `n` tokens before `pos`, oldest first. A gap repeats the token before it; -1 stands for none."""
        seq = checked_seq(seq)
        n = whole_number("n", n, 0, MAX_LOOK_BACK)
        pos = whole_number("pos", pos, 0, MAX_POSITION)
        with self.lock:
            return self._lookup.previous_tokens(self, seq, pos, n)

    @property
    def lookup(self) -> str:
        """The name of the way in which `prev_tokens` finds its answer."""
        return self._lookup.name

    @lookup.setter
    def lookup(self, name: str) -> None:
        self._lookup.choose(name)

    @property
    def verifier(self) -> Verifier:
        return self._lookup.verifier
