"""The sequence operations and the previous-token lookup. Ranges are [p0, p1), and a negative end is open."""

import functools
import os
import weakref

import numpy as np

from workbench.cache import lookups
from workbench.cache.index import CellIds
from workbench.cache.pool import BITS, EMPTY, MAX_POSITION, MAX_SEQS, NO_CELLS, Pool
from workbench.cache.uninterruptible import uninterruptible
from workbench.cache.verify import Verifier
from workbench.errors import one_of, whole_number

LOOKUPS = ("index", "scan", "tight-scan", "verify")
SETTING = "LLAMA_KV_PREV_TOKENS"
LOOKUP_FOR_SETTING = {"fast": "index", "verify": "verify", "off": "scan"}
MAX_LOOK_BACK = 1 << 24


def checked_seq(seq: int, low: int = 0) -> int:
    return whole_number("seq", seq, low, MAX_SEQS - 1)


class Cells(Pool):
    """A cell has a position, a token and a set of sequences. An operation that is refused changes nothing."""

    def __init__(self, size: int, lookup: str | None = None) -> None:
        super().__init__(size)
        self.verifier = Verifier()
        self._verifies = False
        self.lookup = (
            LOOKUP_FOR_SETTING[one_of(SETTING, os.environ.get(SETTING, "fast"), LOOKUP_FOR_SETTING)]
            if lookup is None
            else lookup
        )

    @property
    def lookup(self) -> str:
        """How `prev_tokens` finds its answer. The index is kept up whichever it is."""
        return self._lookup

    @lookup.setter
    def lookup(self, name: str) -> None:
        self._lookup = one_of("lookup", name, LOOKUPS)
        if name == "verify" and not self._verifies:
            self._verifies = True
            weakref.finalize(self, self.verifier.report)  # when the cells go, or at exit

    def prev_tokens(self, seq: int, pos: int, n: int) -> list[int]:
        """The `n` tokens before `pos`, oldest first. A gap repeats the token before it; -1 stands for none."""
        seq = checked_seq(seq)
        n = whole_number("n", n, 0, MAX_LOOK_BACK)
        first = whole_number("pos", pos, 0, MAX_POSITION) - n
        with self.lock:
            if self._lookup != "verify":
                return self._find(self._lookup, seq, first, n)
            scan = functools.partial(self._find, "scan", seq, first, n)
            index = functools.partial(self._find, "index", seq, first, n)
            return self.verifier.compare(f"sequence {seq}, position {pos}", scan, index)

    def _find(self, lookup: str, seq: int, first: int, n: int) -> list[int]:
        out = np.empty(n, np.int64)
        if lookup == "index":
            index = self.index[seq]
            lookups.index(index.buffer, index.count, self.positions, self.tokens, first, out)
        else:
            scan = lookups.scan if lookup == "scan" else lookups.tight_scan
            scan(self.owners, self.stamps, self.top, seq, self.positions, self.tokens, first, out)
        return out.tolist()

    @uninterruptible
    def add(self, seq: int, pos: int, token: int) -> None:
        """Put a token in a free cell. Gaps are allowed, and so are several cells at one position."""
        seq = checked_seq(seq)
        pos = whole_number("pos", pos, 0, MAX_POSITION)
        token = whole_number("token", token, 0, self.last_token)
        self.need(1)
        place = self.index[seq].place_of(pos + 1)
        cells = self.take(seq, np.array([pos]), np.array([token]))
        self.index[seq].splice(place, place, cells)
        self.blank_kv(cells)

    @uninterruptible
    def seq_rm(self, seq: int, p0: int = 0, p1: int = -1) -> None:
        """Take `seq` off its cells in the range; -1 is every sequence. A cell is freed when its last owner goes."""
        for one in list(self.index) or [0] if checked_seq(seq, -1) == -1 else [int(seq)]:
            start, stop = self.places(one, p0, p1)
            if start < stop:
                self.leave(one, self.of(one)[start:stop])
                self.index[one].splice(start, stop, NO_CELLS)

    @uninterruptible
    def seq_cp(self, src: int, dst: int, p0: int = 0, p1: int = -1) -> None:
        """Let `dst` share the cells of `src` in the range. No K or V is copied."""
        src = checked_seq(src)
        dst = checked_seq(dst)
        start, stop = self.places(src, p0, p1)
        cells = self.of(src)[start:stop]
        was_empty = not self.index[dst].count
        new = cells[self.owners[cells, dst >> 6] & BITS[dst & 63] == 0]
        self.owners[new, dst >> 6] |= BITS[dst & 63]
        self._insert(dst, new)
        if was_empty and start == 0:
            self.index[dst].exact = min(self.index[src].exact, stop)

    @uninterruptible
    def seq_keep(self, seq: int) -> None:
        """Remove every other sequence."""
        for other in self.index.keys() - {checked_seq(seq)}:
            self.seq_rm(other)

    @uninterruptible
    def seq_add(self, seq: int, p0: int, p1: int, delta: int) -> None:
        """Move the range by `delta` positions. Shared cells are copied first; those that fall below 0 leave."""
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
        self.need(int(shared.sum()), cells[falls], seq)

        self.leave(seq, cells[falls])
        if len(originals := moved[shared]):
            moved[shared] = copies = self.take(seq, self.positions[originals], self.tokens[originals])
            self.stamps[copies] = self.stamps[originals]
            self.copy_kv(originals, copies)
            self.leave(seq, originals)
        self.positions[moved] += delta
        self.turn_keys(moved, delta)
        self.index[seq].splice(start, stop, NO_CELLS)
        self._insert(seq, moved)

    @uninterruptible
    def defrag(self) -> None:
        """Pack the used cells at the front of the pool, each sequence's together and in position order."""
        listed = np.concatenate([NO_CELLS, *(self.of(seq) for seq in sorted(self.index))])
        old = listed[np.sort(np.unique(listed, return_index=True)[1])]  # a shared cell stays with its first owner
        new = np.arange(len(old), dtype=np.int32)
        renumbered = np.empty(self.size, np.int32)
        renumbered[old] = new
        self.copy_kv(old[old != new], new[old != new])
        for array in (self.positions, self.tokens, self.owners, self.stamps):
            array[new] = array[old]
        self.top = len(old)
        self.positions[self.top :] = EMPTY
        self.owners[self.top :] = 0
        self.stack[: self.free] = np.arange(self.top, self.size)[::-1]
        for index in self.index.values():
            index.cells[:] = renumbered[index.cells]

    def places(self, seq: int, p0: int, p1: int) -> tuple[int, int]:
        """Where the range lies in the sequence's index."""
        p0, p1 = (whole_number(name, end, -MAX_POSITION - 1, MAX_POSITION) for name, end in (("p0", p0), ("p1", p1)))
        index = self.index[seq]
        start = index.place_of(p0)
        return start, index.count if p1 < 0 else max(start, index.place_of(p1))

    def _insert(self, seq: int, cells: CellIds) -> None:
        """Merge cells, themselves in order, into an index."""
        if len(cells):
            index = self.index[seq]
            start = index.place_of(self.positions.item(cells[0]))
            merged = np.concatenate([index.cells[start:], cells])
            index.splice(start, index.count, merged[np.lexsort((self.stamps[merged], self.positions[merged]))])

    # Bare cells hold no K or V. An engine's cache overrides the rest, to keep its tensors in step.

    last_token = 2**31 - 1

    def blank_kv(self, cells: CellIds) -> None:
        pass

    def copy_kv(self, sources: CellIds, targets: CellIds) -> None:
        pass

    def turn_keys(self, cells: CellIds, delta: int) -> None:
        pass
