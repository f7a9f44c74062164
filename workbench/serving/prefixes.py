"""Prompts that stay in the cache after their request. Each is a sequence of its own that shares the request's cells."""

import bisect
import heapq
from collections.abc import Iterator
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from workbench.serving.executor import Cache

Ids = NDArray[np.int32]


def common_length(a: Ids, b: Ids) -> int:
    """How many tokens the two start with alike."""
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


class SortedPrompts:
    """The prompts of some sequences, sorted like a dictionary: those that start most like a prompt stand next to it."""

    def __init__(self) -> None:
        self.ids: dict[int, Ids] = {}
        self._order: list[tuple[bytes, int]] = []

    def add(self, seq: int, ids: Ids) -> None:
        self.ids[seq] = ids
        bisect.insort(self._order, (ids.tobytes(), seq))

    def remove(self, seq: int) -> None:
        del self._order[bisect.bisect_left(self._order, (self.ids.pop(seq).tobytes(), seq))]

    def nearest(self, ids: Ids) -> Iterator[tuple[int, int]]:
        """Yield (sequence, length of its common prefix with `ids`), longest first. Each is compared when it is due."""
        place = bisect.bisect_left(self._order, (ids.tobytes(), 0))
        sides = (reversed(self._order[:place]), self._order[place:])
        compared = [((seq, common_length(ids, self.ids[seq])) for _, seq in side) for side in sides]
        return heapq.merge(*compared, key=itemgetter(1), reverse=True)


class Prefixes:
    def __init__(self, cells: Cache) -> None:
        self.cells = cells
        self.prompts: dict[int, None] = {}  # their sequences, the least recently used first
        self._sorted = SortedPrompts()

    def longest(self, ids: Ids) -> tuple[int, int]:
        """(sequence, length) of the longest kept prefix of `ids`."""
        return next(self._sorted.nearest(ids), (0, 0))

    def keep(self, source: int, ids: Ids, seq: int) -> None:
        """Keep the prompt in `source` as `seq`, unless a kept one starts with it already."""
        nearest, length = self.longest(ids)
        if length == len(ids):
            return
        self.cells.seq_cp(source, seq, 0, len(ids))
        if length and length == len(self._sorted.ids[nearest]):  # the new prompt holds all of that one
            self.drop(nearest)
        self.prompts[seq] = None
        self._sorted.add(seq, ids)

    def touch(self, seq: int) -> None:
        if seq in self.prompts:
            self.prompts[seq] = self.prompts.pop(seq)

    def drop(self, seq: int) -> None:
        self.cells.seq_rm(seq, 0, -1)
        del self.prompts[seq]
        self._sorted.remove(seq)

    def evict_for(self, count: int) -> bool:
        """Drop unused prompts, oldest first, until `count` cells are free. If that cannot be, drop none."""
        if self.cells.free < count and self.cells.free + self.cells.held_only_by(self.prompts) < count:
            return False
        for seq in list(self.prompts):
            if self.cells.free >= count:
                break
            if self.cells.held_only_by([seq]):
                self.drop(seq)
        return self.cells.free >= count
