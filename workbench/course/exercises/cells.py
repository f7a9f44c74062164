"""The exercises of the lessons on the KV cache and its index."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.course.exercises.counting import CountingEngine, log_probabilities
from workbench.course.exercises.judge import Exercise, Wrong, attempt, prediction


def _best_beam(prompt: list[int], width: int, length: int) -> list[int]:
    """Do beam search by brute force: every candidate is prefilled into an empty cache."""
    beams: list[tuple[float, list[int]]] = [(0.0, [])]
    for _ in range(length):
        longer = [
            (score + gain, [*tokens, token])
            for score, tokens in beams
            for token, gain in enumerate(log_probabilities(prompt + tokens))
        ]
        beams = sorted(longer, reverse=True)[:width]
    return beams[0][1]


def beam_search(answer: Any) -> None:
    for prompt, width, length in [([5], 1, 2), ([5, 6], 2, 3), ([9, 400, 41, 77], 3, 5), ([300, 2, 8], 4, 6)]:
        engine = CountingEngine()
        described = f"prompt={prompt}, width={width}, count={length}"
        got = [int(token) for token in attempt(answer, described, engine, list(prompt), width, length)]
        if got != (expected := _best_beam(prompt, width, length)):
            raise Wrong(
                f"With {described}, expected {expected} but got {got}. A beam's score is a sum over its tokens."
            )
        if sum(engine.rows) > (enough := len(prompt) + width * length):
            raise Wrong(f"With {described}, {sum(engine.rows)} rows ran, where {enough} would do. Fork with seq_cp.")
        if used := engine.context - engine.cache.free:
            raise Wrong(
                f"With {described}, {used} cells are still in use at the end. Remove each beam that is done with."
            )


def _python_lines(work: Callable[[], object]) -> int:
    lines = 0

    def trace(*_: Any) -> Any:
        nonlocal lines
        lines += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return lines


def vector_scan(answer: Any) -> None:
    for positions, owned, pos, n, expected in [
        ([0, 1], [True, True], 2, 2, [10, 11]),
        ([1, 0, 1], [False, True, True], 2, 1, [12]),
        ([5, 0, 4, 1], [True] * 4, 5, 3, [13, 13, 12]),
        ([1, -1, 0], [True, False, True], 1, 3, [-1, -1, 12]),
        ([3, 0], [True, False], 3, 1, [-1]),
    ]:
        tokens = list(range(10, 10 + len(positions)))
        described = f"positions={positions}, tokens={tokens}, owned={owned}, pos={pos}, n={n}"
        got = [int(token) for token in attempt(answer, described, *map(np.array, (positions, tokens, owned)), pos, n)]
        if got != expected:
            raise Wrong(f"With {described}, expected {expected} but got {got}.")
    many = np.random.default_rng(0).permutation(20_000)
    if (lines := _python_lines(lambda: attempt(answer, "20,000 cells", many, many, many >= 0, 9_000, 2))) > 2_000:
        raise Wrong(f"With 20,000 cells, {lines:,} lines of Python ran. Let NumPy loop over the cells.")


def shrink_workload(answer: Any) -> None:
    for length, culprits in [(2, [1]), (5, [0, 3]), (6, [1, 2, 5]), (1000, [137, 600, 601])]:
        calls: list[int] = []

        def fails(requests: Any, culprits: list[int] = culprits, calls: list[int] = calls) -> bool:
            calls.append(1)
            return [request for request in requests if request in culprits] == culprits

        described = f"{length} requests, of which {culprits} together cause the failure"
        if (got := list(attempt(answer, described, list(range(length)), fails))) != culprits:
            why = "Some can still go." if fails(got) else "That no longer fails."
            raise Wrong(f"With {described}, you returned {got!r:.80}. {why}")
        if len(calls) > 200:
            raise Wrong(f"With {described}, you ran the soak {len(calls):,} times. Try to drop large pieces first.")


EXERCISES: dict[str, Exercise] = {
    "cache_size": prediction(
        2 * 32 * 8 * 128 * 2 * 8192 / 1e9,
        "Multiply out one token's values, then bytes, then tokens.",
        {
            32 * 8 * 128 * 2 * 8192 / 1e9: "Count keys and values, at 2 bytes each.",
            2 * 32 * 32 * 128 * 2 * 8192 / 1e9: "Only the key/value heads are stored.",
        },
    ),
    "beam_search": beam_search,
    "scan_gain": prediction(
        (16 + 24) / 16,
        "Work out the scan's milliseconds, and add them to the rest of a token's time.",
        {24 / 16: "That is the scan alone. The token needs its own time as well."},
    ),
    "vector_scan": vector_scan,
    "depth_share": prediction(
        0.0898 * 180 / (30.74 + 0.0898 * 180),
        "Divide the term that grows by the whole time of a token.",
        {0.0898 * 180 / 30.74: "Divide by the whole time, not by the constant term."},
    ),
    "shrink_workload": shrink_workload,
}
