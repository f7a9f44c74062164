"""Hashed n-gram embeddings, as in qwen4exp (Qwen3.8-Flash-Next).

For each order (2 tokens, 3 tokens, ...) the latest tokens are hashed. Each of the order's heads has its own range of
rows in one table, and takes the hash modulo that range's size. The heads' rows, side by side, are the token's n-gram
embedding.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class NGrams:
    heads_per_order: int
    multipliers: tuple[int, ...]  # of the current token, the one before it, and so on
    sizes: tuple[int, ...]  # each head's number of rows
    offsets: tuple[int, ...]  # each head's first row

    @classmethod
    def from_primes(cls, size: int, heads_per_order: int, rows_per_head: int, vocab_size: int) -> "NGrams":
        """Make up constants: the primes from `rows_per_head` on, and odd multipliers from SplitMix64 with seed 0."""
        primes = (n for n in itertools.count(rows_per_head) if all(n % d for d in range(2, math.isqrt(n) + 1)))
        sizes = tuple(itertools.islice(primes, (size - 1) * heads_per_order))
        state = np.arange(1, size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
        multipliers = (state % np.uint64((2**63 - 1) // vocab_size)).astype(np.int64) | 1  # no product overflows
        return cls(heads_per_order, tuple(multipliers.tolist()), sizes, (0, *itertools.accumulate(sizes[:-1])))

    @property
    def size(self) -> int:
        """The highest order."""
        return len(self.multipliers)

    @property
    def heads(self) -> int:
        return len(self.sizes)

    def as_fields(self) -> dict[str, Any]:
        """Return the fields of a qwen4exp's `Config` that describe these n-grams."""
        return {
            "ngram_size": self.size,
            "ngram_heads": self.heads_per_order,
            "ngram_rows": sum(self.sizes),
            "ngram_multipliers": self.multipliers,
            "ngram_sizes": self.sizes,
            "ngram_offsets": self.offsets,
        }

    def rows(self, tokens: NDArray[np.int64], previous: NDArray[np.int64], end_token: int) -> NDArray[np.int64]:
        """Return (tokens, heads) rows of the table. A missing token counts as `end_token`, and so do all before one."""
        back = previous[:, ::-1]
        back = np.where(np.logical_or.accumulate((back < 0) | (back == end_token), axis=1), end_token, back)
        hashes = np.bitwise_xor.accumulate(np.column_stack([tokens, back]) * np.array(self.multipliers), axis=1)[:, 1:]
        return np.asarray(hashes.repeat(self.heads_per_order, axis=1) % np.array(self.sizes) + np.array(self.offsets))
