"""Hashed n-gram embeddings, after the scheme of transformers' `Qwen4ExpTextNGramEmbedding`.

For each order (2 tokens, 3 tokens, ...) the tokens are hashed. Each of the order's heads takes the hash modulo its own
prime as a row of one table. The rows, side by side, are added to the token's embedding.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class NGrams:
    size: int  # the highest order
    heads_per_order: int
    rows_per_head: int  # the primes start here
    vocab_size: int

    @property
    def heads(self) -> int:
        return (self.size - 1) * self.heads_per_order

    @functools.cached_property
    def primes(self) -> NDArray[np.int64]:
        found = (n for n in itertools.count(self.rows_per_head) if all(n % d for d in range(2, math.isqrt(n) + 1)))
        return np.array(list(itertools.islice(found, self.heads)), np.int64)

    @functools.cached_property
    def multipliers(self) -> NDArray[np.int64]:
        """Odd, from SplitMix64 with seed 0, and small enough that no product with a token overflows."""
        state = np.arange(1, self.size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
        return (state % np.uint64((2**63 - 1) // self.vocab_size)).astype(np.int64) | 1

    def rows(self, tokens: NDArray[np.int64], previous: NDArray[np.int64], end_token: int) -> NDArray[np.int64]:
        """(tokens, heads) rows of the table. A missing predecessor counts as `end_token`, and so do all before one."""
        back = previous[:, ::-1]
        back = np.where(np.logical_or.accumulate((back < 0) | (back == end_token), axis=1), end_token, back)
        hashes = np.bitwise_xor.accumulate(np.column_stack([tokens, back]) * self.multipliers, axis=1)[:, 1:]
        return hashes.repeat(self.heads_per_order, axis=1) % self.primes + self.primes.cumsum() - self.primes
