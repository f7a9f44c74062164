"""The simulator's KV cache. It counts the cells that an engine would use, at a cost that is independent of lengths."""

import threading
from collections.abc import Collection

from workbench.cache.cells import MAX_SEQS


class Stretch:
    """Cells that one sequence computed one after another. Others that fork it hold the first cells of the stretch."""

    def __init__(self) -> None:
        self.held: dict[int, int] = {}  # sequence -> how many of the cells it holds

    def cells(self, without: Collection[int] = ()) -> int:
        return max([count for seq, count in self.held.items() if seq not in without], default=0)


class CountingCache:
    """It can do only what a scheduler asks: fork a prefix into an empty sequence, and remove a whole sequence."""

    def __init__(self, size: int, max_sequences: int = MAX_SEQS) -> None:
        self.max_sequences = max_sequences
        self.lock = threading.RLock()
        self.free = size
        self.releases = 0  # how often a sequence has been released
        self._stretches: list[list[Stretch]] = [[] for _ in range(MAX_SEQS)]  # of each sequence, in position order
        self._growing: dict[int, Stretch] = {}

    def append(self, seq: int, count: int) -> None:
        if seq not in self._growing:
            self._growing[seq] = stretch = Stretch()
            stretch.held[seq] = 0
            self._stretches[seq].append(stretch)
        self._growing[seq].held[seq] += count
        self.free -= count

    def held_only_by(self, seqs: Collection[int]) -> int:
        stretches = {stretch for seq in seqs for stretch in self._stretches[seq]}
        return sum(max(stretch.held.values()) - stretch.cells(without=seqs) for stretch in stretches)

    def expect_prompt(self, seq: int, tokens: list[int]) -> None:
        """A simulation keeps no recurrent states, so it has no checkpoints to plan."""

    def can_fit(self, tokens: int) -> bool:
        return tokens <= self.free

    def fork(self, source: int, target: int, length: int) -> int:
        left = length
        for stretch in self._stretches[source]:
            if left <= 0:
                break
            stretch.held[target] = min(left, stretch.held[source])
            self._stretches[target].append(stretch)
            left -= stretch.held[target]
        return length

    def release(self, seq: int) -> None:
        self.releases += 1
        self.free += self.held_only_by([seq])
        for stretch in self._stretches[seq]:
            del stretch.held[seq]
        self._stretches[seq] = []
        self._growing.pop(seq, None)
