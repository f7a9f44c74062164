"""`engine.cache`: cells whose K and V follow each operation."""

from workbench.backends.protocol import Backend
from workbench.cache.cells import Cells
from workbench.cache.index import CellIds
from workbench.cache.uninterruptible import uninterruptible
from workbench.errors import whole_number


class Cache(Cells):
    def __init__(self, size: int, lookup: str | None, backend: Backend, vocab_size: int, bos: int | None) -> None:
        super().__init__(size, lookup)
        self.kv = backend.kv
        self.last_token = vocab_size - 1
        self._bos = bos

    @uninterruptible
    def roll_over(self, seq: int, keep: int) -> None:
        """Make room: keep the first `keep` positions, drop the older half of the rest, and close the gap."""
        cells = self.of(seq)
        keep = whole_number("keep", keep, 0)
        if keep == 0 and len(cells) and self.tokens[cells[0]] == self._bos:
            keep = int(self.positions[cells[0]]) + 1  # many models write nonsense without their BOS token
        drop = (self.next_position(seq) - keep + 1) // 2
        if drop > 0:
            start, stop = self.places(seq, keep, keep + drop)
            self.need(int(self.shared(cells[stop:], seq).sum()), cells[start:stop], seq)  # before anything is dropped
            self.seq_rm(seq, keep, keep + drop)
            self.seq_add(seq, keep + drop, -1, -drop)

    def blank_kv(self, cells: CellIds) -> None:
        self.kv.zero(cells)

    def copy_kv(self, sources: CellIds, targets: CellIds) -> None:
        self.kv.copy(sources, targets)

    def turn_keys(self, cells: CellIds, delta: int) -> None:
        """K is stored rotated by its position, and rotations add up. V knows nothing of positions."""
        self.kv.rotate_keys(cells, delta)
