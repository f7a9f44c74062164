"""Speculative decoding by prompt lookup: guess the next tokens, and check them all in one step, as in prefill."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

DRAFTS = ("lookup",)
LONGEST_MATCH = 4
SHORTEST_MATCH = 2
MOST_GUESSES = 7  # with the token that is known, a step of 8 rows


def guess(tokens: ArrayLike, limit: int) -> list[int]:
    """What followed the latest earlier occurrence of the text's last few tokens. A longer match is preferred."""
    text = np.array(tokens)
    for n in range(min(LONGEST_MATCH, len(text) - 1), SHORTEST_MATCH - 1, -1):
        matches = np.flatnonzero((np.lib.stride_tricks.sliding_window_view(text[:-1], n) == text[-n:]).all(axis=1))
        if len(matches):
            return text[matches[-1] + n :][: max(0, min(limit, MOST_GUESSES))].tolist()
    return []


def accept(rows: Iterable[Any], guesses: list[int], choose: Callable[[Any], int], ends: frozenset[int]) -> list[int]:
    """Choose a token from each row, for as long as that row's input was right.

    Every token is chosen just as it would be without guessing, so sampling keeps its distribution.
    """
    tokens = []
    for row, guessed in zip(rows, [*guesses, None], strict=True):
        tokens.append(token := choose(row))
        if token != guessed or token in ends:
            break
    return tokens
