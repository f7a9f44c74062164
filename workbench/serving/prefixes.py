"""Prefix caching: find the longest start of a new prompt that the KV cache already holds.

vLLM hashes blocks of tokens for this. Here, a prompt that has been prefilled is forked into a sequence of its own,
which stays in the cache after its request has ended. A new request forks the part that it has in common with such a
*kept* prompt, or with a running request. Forks share cells, so nothing is copied.
"""

import bisect
import heapq
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.cache.index import common_length
from workbench.serving.executor import Cache
from workbench.serving.request import Request

Ids = NDArray[np.int32]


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


class Match(NamedTuple):
    """The prefix that a waiting request can share."""

    source: int = 0  # the sequence that has the longest prefix in the cache now
    cached: int = 0  # the length of that prefix
    leader: Request | None = None  # a running request that is still prefilling a longer common prefix
    coming: int = 0  # the length of that one


class PrefixCache:
    """The prompts that can be shared: those of running requests, and those that are kept."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.kept: dict[int, None] = {}  # the sequences of the kept prompts, the least recently used first
        self._kept_prompts = SortedPrompts()
        self._running: dict[int, Request] = {}  # by sequence
        self._running_prompts = SortedPrompts()

    def add_running(self, request: Request) -> None:
        self._running[request.seq] = request
        self._running_prompts.add(request.seq, request._prompt_array)

    def remove_running(self, request: Request) -> None:
        del self._running[request.seq]
        self._running_prompts.remove(request.seq)

    def match(self, request: Request) -> Match:
        """Find the longest prefix to share."""
        ids = request._shareable
        source, cached = self.longest_kept(ids)
        leader = None
        coming = 0
        for seq, length in self._running_prompts.nearest(ids):
            if length <= cached:
                break
            other = self._running[seq]
            if other.computed > cached:
                source = seq
                cached = min(length, other.computed)
            if other.computed < length and (leader is None or (length == coming and other._number < leader._number)):
                leader = other
                coming = length
        return Match(source, cached, leader, coming)

    def longest_kept(self, ids: Ids) -> tuple[int, int]:
        """Return the kept sequence that has the longest prefix of `ids`, and the length of that prefix."""
        return next(self._kept_prompts.nearest(ids), (0, 0))

    def keep(self, request: Request, seq: int) -> None:
        """Keep a request's prefilled prompt as the free sequence `seq`, unless a kept prompt starts with all of it."""
        ids = request._prompt_array
        nearest, length = self.longest_kept(ids)
        if length == len(ids):
            return
        self.cache.fork(request.seq, seq, len(ids))
        if length and length == len(self._kept_prompts.ids[nearest]):  # the new prompt holds all of that one
            self.drop(nearest)
        self.kept[seq] = None
        self._kept_prompts.add(seq, ids)

    def touch(self, seq: int) -> None:
        """Note that a sequence has just been shared, so that it is evicted last."""
        if seq in self.kept:
            self.kept[seq] = self.kept.pop(seq)

    def drop(self, seq: int) -> None:
        self.cache.release(seq)
        del self.kept[seq]
        self._kept_prompts.remove(seq)

    def evict_for(self, count: int) -> bool:
        """Drop kept prompts, least recently used first, until `count` tokens fit. If they never would, drop none."""
        if not self.cache.can_fit(count) and not self.cache.can_fit(count - self.cache.held_only_by(self.kept)):
            return False
        for seq in list(self.kept):
            if self.cache.can_fit(count):
                break
            if self.cache.held_only_by([seq]):
                self.drop(seq)
        return self.cache.can_fit(count)
