"""Three ways to find the tokens before a position. All are compiled, so that comparing them is fair.

Slot j of `out` gets the token at the greatest position <= first + j, or -1. Among cells at one position, the one
added last wins. The scans read only the pool; the index is not theirs to use.
"""

from typing import Any

import numpy as np

from workbench.jit import cached, inlined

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
