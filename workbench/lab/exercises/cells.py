"""The exercises of the lessons on the KV cache and its index."""

from typing import Any

import numpy as np

from workbench.cache.cells import Cells
from workbench.lab.exercises.judge import Exercise, Wrong, attempt, prediction


def drop_and_shift(answer: Any) -> None:
    for length, keep, drop in [(8, 2, 3), (5, 0, 1), (6, 4, 2), (9, 1, 1)]:
        cells = Cells(length, "index")
        tokens = list(range(10, 10 + length))
        cells.append(0, np.arange(length), np.array(tokens))
        described = f"{length} tokens, keep={keep}, drop={drop}"
        attempt(lambda *arguments: answer(*arguments) or True, described, cells, keep, drop)
        got = list(zip(cells.positions[cells.of(0)].tolist(), cells.tokens[cells.of(0)].tolist(), strict=True))
        if got != (expected := list(enumerate(tokens[:keep] + tokens[keep + drop :]))):
            raise Wrong(f"With {described}, the (position, token) pairs should be {expected}, but they are {got}.")


class _Counted(list[int]):
    """A list that counts how many of its items are read."""

    reads = 0

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        self.reads += len(found) if isinstance(index, slice) else 1
        return found

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))


def index_lookup(answer: Any) -> None:
    for positions, pos, n in [
        ([0, 1, 2, 3], 4, 2),
        ([0, 1, 4, 5], 5, 3),
        ([0, 1], 1, 3),
        ([2, 2, 3], 4, 3),
        ([], 3, 1),
    ]:
        cells = Cells(8, "scan")
        tokens = list(range(10, 10 + len(positions)))
        for position, token in zip(positions, tokens, strict=True):
            cells.add(0, position, token)
        described = f"positions={positions}, tokens={tokens}, pos={pos}, n={n}"
        if (got := list(attempt(answer, described, positions, tokens, pos, n))) != cells.prev_tokens(0, pos, n):
            raise Wrong(f"With {described}, expected {cells.prev_tokens(0, pos, n)} but got {got}.")
    counted = _Counted(range(10_000))
    attempt(answer, "10,000 cells", counted, list(range(10_000)), 5_000, 2)
    if counted.reads > 100:
        raise Wrong(
            f"With 10,000 cells, your function read {counted.reads:,} positions: that is a scan. Use their order."
        )


def drift(answer: Any) -> None:
    for first, second in [([10.0, 20.0, 40.0], [11.0, 18.0, 40.0]), ([5.0, 8.0, 9.0], [5.5, 4.0, 9.0]), ([4.0], [4.0])]:
        expected = float(np.median(np.abs(np.divide(second, first) - 1)))
        described = f"first={first}, second={second}"
        if not np.isclose(got := attempt(answer, described, np.array(first), np.array(second)), expected):
            raise Wrong(f"With {described}, expected {expected:g} but got {got:g}. A gap counts in either direction.")


EXERCISES: dict[str, Exercise] = {
    "cache_size": prediction(
        2 * 32 * 8 * 128 * 2 * 8192 / 1e9,
        "Multiply out one token's values, then bytes, then tokens.",
        {
            32 * 8 * 128 * 2 * 8192 / 1e9: "Count keys and values, at 2 bytes each.",
            2 * 32 * 32 * 128 * 2 * 8192 / 1e9: "Only the key/value heads are stored.",
        },
    ),
    "drop_and_shift": drop_and_shift,
    "scan_gain": prediction(
        (16 + 24) / 16,
        "Work out the scan's milliseconds, and add them to the rest of a token's time.",
        {24 / 16: "That is the scan alone. The token needs its own time as well."},
    ),
    "index_lookup": index_lookup,
    "depth_share": prediction(
        0.0898 * 180 / (30.74 + 0.0898 * 180),
        "Divide the term that grows by the whole time of a token.",
        {0.0898 * 180 / 30.74: "Divide by the whole time, not by the constant term."},
    ),
    "drift": drift,
}
