"""The exercises of the lesson on recurrent state."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from workbench.course.exercises.judge import Exercise, Wrong, attempt, count

MOST_LINES = 3_000_000  # of Python, for one call. Dynamic programming needs about a tenth of that.


def _recomputed(cuts: list[int], checkpoints: Iterable[int]) -> int:
    """Return the tokens that all the rewinds run again. The state before the first token is always there."""
    return sum(cut - max(place for place in (0, *checkpoints) if place <= cut) for cut in cuts)


def _least_recomputed(cuts: list[int], most: int) -> int:
    """A checkpoint saves its distance from the one before it, for every cut from there on. Find the most saving."""
    savings = {0: 0}  # the best one, by the place of the last checkpoint
    later_cuts = {place: sum(cut >= place for cut in cuts) for place in {0, *cuts}}
    for _ in range(most):
        savings = {
            place: max(saved + (place - last) * later for last, saved in savings.items() if last <= place)
            for place, later in later_cuts.items()
        }
    return sum(cuts) - max(savings.values())


def _attempt_within_limit(answer: Any, described: str, *arguments: Any) -> Any:
    """Call the answer, and stop it after MOST_LINES lines. Trying all choices would otherwise take many minutes."""
    lines = 0

    def trace(_frame: Any, event: str, _argument: Any) -> Any:
        nonlocal lines
        lines += event == "line"
        if lines > MOST_LINES:
            raise Wrong(
                f"With {described}, your function was stopped after {MOST_LINES:,} lines of Python. "
                "There are too many choices to try them all. Remember the answers to smaller problems."
            )
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        return attempt(answer, described, *arguments)
    finally:
        sys.settrace(before)


def best_checkpoints(answer: Any) -> None:
    for cuts, most, why in [
        ([100], 1, "A checkpoint at a cut makes that rewind free."),
        ([30, 10], 0, ""),
        ([30, 10], 3, "There are enough checkpoints for every cut."),
        ([100, 40, 40, 40], 1, "A length that occurs several times counts several times."),
        ([100, 60, 40], 2, "The best single checkpoint need not be one of the best two."),
        (np.random.default_rng(0).integers(1, 5000, size=32).tolist(), 10, "Weigh the checkpoints together."),
    ]:
        described = f"cuts={cuts} and count={most}" if len(cuts) < 8 else f"{len(cuts)} cuts and count={most}"
        got = list(_attempt_within_limit(answer, described, list(cuts), most))
        if len(got) > most or not all(isinstance(place, int | np.integer) and place >= 0 for place in got):
            raise Wrong(f"With {described}, return at most {most} lengths, as whole numbers; not {got!r:.80}.")
        if (own := _recomputed(cuts, got)) > (least := _least_recomputed(cuts, most)):
            raise Wrong(f"With {described}, your checkpoints recompute {own:,} tokens, where {least:,} would do. {why}")


EXERCISES: dict[str, Exercise] = {
    "state_in_tokens": count(
        48 * 48 * 128 * 128 * 4 // (16 * 2 * 4 * 256 * 2),
        "Divide the bytes of the state in all recurrent layers by one token's bytes in all attention layers.",
        {
            4608: "A token has both a key and a value, each of 2 bytes a number.",
            1152: "The state's numbers have 4 bytes.",
            576: "Only the 16 attention layers store keys and values.",
        },
    ),
    "best_checkpoints": best_checkpoints,
}
