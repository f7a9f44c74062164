"""The loop at the heart of BPE: start with a word's characters, and keep joining the best pair of neighbours."""

import functools
import heapq
from collections.abc import Callable, Iterable


def merged(word: str, rank_of: Callable[[str, str], float | None]) -> list[str]:
    """Return the pieces that are left when no more neighbours can join.

    `rank_of(left, right)` is None for a pair that cannot join. The pair with the lowest rank joins first, and the
    leftmost one wins a tie. The candidates wait in a heap, so a word of n characters costs n log n.
    """
    pieces = list(word)  # a joined piece takes the place of its left part, so `pieces[i]` starts at character i
    before = list(range(-1, len(word)))
    queue: list[tuple[float, int, str]] = []

    def offer(left: int) -> None:
        right = left + len(pieces[left])
        if left >= 0 and right < len(word) and (rank := rank_of(pieces[left], pieces[right])) is not None:
            heapq.heappush(queue, (rank, left, pieces[left] + pieces[right]))

    for start in range(len(word)):
        offer(start)
    while queue:
        _, left, joined = heapq.heappop(queue)
        right = left + len(pieces[left])
        if pieces[left] and right < len(word) and pieces[left] + pieces[right] == joined:  # neither has changed since
            pieces[left] = joined
            pieces[right] = ""
            before[left + len(joined)] = left
            offer(before[left])
            offer(left)
    return [piece for piece in pieces if piece]


def encode_words(words: Iterable[str], encode_word: Callable[[str], list[int]]) -> list[int]:
    """Return the token ids of all words. Most words of a long text come again, so each is encoded only once."""
    once_each = functools.cache(encode_word)
    return [token for word in words for token in once_each(word)]
