"""Three ways to find the tokens before a position, which lessons 07 and 08 compare. Only n-gram models need them.

All three are compiled, so that the comparison is fair. Entry j of `out` gets the token at the greatest position that is
at most first + j, or -1 if there is none. Among cells at one position, the one that was added last wins. The two scans
read only the cells' own arrays, and never the index.
"""

import functools
import os
import weakref
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from workbench.cache.index import SequenceIndex
from workbench.cache.verify import Verifier
from workbench.errors import one_of
from workbench.jit import cached, inlined

LOOKUPS = ("index", "scan", "tight-scan", "verify")
SETTING = "LLAMA_KV_PREV_TOKENS"
LOOKUP_FOR_SETTING = {"fast": "index", "verify": "verify", "off": "scan"}
BLOCK = 1024


@cached("any")
def index(cells: Any, count: int, positions: Any, tokens: Any, first: int, out: Any) -> None:
    """A binary search in the sequence's own sorted cells."""
    for slot in range(len(out)):
        low = 0
        high = count
        while low < high:
            middle = (low + high) // 2
            if positions[cells[middle]] <= first + slot:
                low = middle + 1
            else:
                high = middle
        out[slot] = tokens[cells[low - 1]] if low else -1


@inlined
def owns(owners: Any, cell: int, seq: int) -> bool:
    return (owners[cell, seq >> 6] >> (seq & 63)) & 1 != 0


@inlined
def offer(cell: int, positions: Any, stamps: Any, first: int, best: Any) -> None:
    """Let `cell` compete for the earliest slot that it could answer."""
    slot = max(0, positions[cell] - first)
    if slot < len(best):
        rival = best[slot]
        if rival < 0 or (positions[cell], stamps[cell]) > (positions[rival], stamps[rival]):
            best[slot] = cell


@inlined
def to_tokens(best: Any, tokens: Any) -> None:
    """In a gap, the token before it fills the slots."""
    token = -1
    for slot in range(len(best)):
        token = tokens[best[slot]] if best[slot] >= 0 else token
        best[slot] = token


@cached("any")
def scan(owners: Any, stamps: Any, top: int, seq: int, positions: Any, tokens: Any, first: int, out: Any) -> None:
    """As llama.cpp did it: for every used cell, test all 256 sequence bits."""
    asked = np.arange(64 * owners.shape[1]) == seq  # there, one call served all the sequences of a batch
    out[:] = -1
    for cell in range(top):
        if positions[cell] >= 0:
            for other in range(len(asked)):
                if owns(owners, cell, other) and asked[other]:
                    offer(cell, positions, stamps, first, out)
    to_tokens(out, tokens)


@cached("any")
def tight_scan(owners: Any, stamps: Any, top: int, seq: int, positions: Any, tokens: Any, first: int, out: Any) -> None:
    """Still every cell, but only its 4-byte position, a vector at a time. Only a block with a hit is looked into."""
    out[:] = -1
    low = np.int32(max(first, 0))
    span = np.uint32(first + len(out) - max(first, 0))
    for start in range(0, top, BLOCK):
        block = positions[start : min(start + BLOCK, top)]
        hits = np.int32(0)
        for i in range(len(block)):
            hits = np.int32(hits | np.int32(np.uint32(block[i] - low) < span))
        for i in range(len(block) if hits else 0):
            if block[i] >= low and owns(owners, start + i, seq):
                offer(start + i, positions, stamps, first, out)
    if first > 0 and len(out) and out[0] < 0:  # a gap: the answer lies somewhere further back
        for cell in range(top):
            if 0 <= positions[cell] < first and owns(owners, cell, seq):
                offer(cell, positions, stamps, first, out)
    to_tokens(out, tokens)


class CellArrays(Protocol):
    """What a lookup reads of `Cells`."""

    positions: NDArray[np.int32]
    tokens: NDArray[np.int32]
    owners: NDArray[np.int64]
    stamps: NDArray[np.int64]
    top: int

    @property
    def index(self) -> Mapping[int, SequenceIndex]: ...


class TokenLookup:
    """Answers `Cells.prev_tokens` in the chosen way. The way "verify" runs both scan and index, and compares them."""

    def __init__(self, name: str | None) -> None:
        self.verifier = Verifier()
        self._has_verified = False
        if name is None:
            name = LOOKUP_FOR_SETTING[one_of(SETTING, os.environ.get(SETTING, "fast"), LOOKUP_FOR_SETTING)]
        self.choose(name)

    def choose(self, name: str) -> None:
        self.name = one_of("lookup", name, LOOKUPS)
        if name == "verify" and not self._has_verified:
            self._has_verified = True
            weakref.finalize(self, self.verifier.report)  # when the cells are freed, or at exit

    def previous_tokens(self, cells: CellArrays, seq: int, position: int, n: int) -> list[int]:
        if self.name != "verify":
            return _find(self.name, cells, seq, position - n, n)
        by_scan, by_index = (functools.partial(_find, name, cells, seq, position - n, n) for name in ("scan", "index"))
        return self.verifier.compare(f"sequence {seq}, position {position}", by_scan, by_index)


def _find(name: str, cells: CellArrays, seq: int, first: int, n: int) -> list[int]:
    out = np.empty(n, np.int64)
    if name == "index":
        sequence = cells.index[seq]
        index(sequence.buffer, sequence.count, cells.positions, cells.tokens, first, out)
    else:
        kernel = scan if name == "scan" else tight_scan
        kernel(cells.owners, cells.stamps, cells.top, seq, cells.positions, cells.tokens, first, out)
    return out.tolist()
