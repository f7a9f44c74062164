"""The exercises of the lessons on the GPU phases."""

from typing import Any

import numpy as np

from workbench.lab.exercises.judge import Exercise, Wrong, attempt, prediction


class _Queue:
    """Stands in for a device: asking returns at once, and the work is done when somebody waits for it."""

    def __init__(self) -> None:
        self.events = ["launch"]  # someone else's work is still queued

    def launch(self) -> None:
        self.events.append("launch")

    def wait(self) -> None:
        self.events.append("wait")

    def clock(self) -> float:
        done = len(self.events) - self.events[::-1].index("wait") if "wait" in self.events else 0
        return float(self.events[:done].count("launch"))


def honest_timer(answer: Any) -> None:
    queue = _Queue()
    described = "a device on which each launch takes 1 s, and one is queued already"
    seconds = attempt(answer, described, queue.launch, queue.wait, queue.clock)
    if seconds != 1:
        why = "The clock stopped before the work was done." if seconds < 1 else "The queued work was timed too."
        raise Wrong(f"With {described}, expected 1 s but got {seconds:g}. {why}")


def offset_mask(answer: Any) -> None:
    for cached, rows in [(0, 3), (2, 3), (5, 1), (1, 6)]:
        described = f"cached={cached}, rows={rows}"
        got = np.asarray(attempt(answer, described, cached, rows))
        expected = np.tri(rows, cached + rows, cached, bool)
        if got.shape != expected.shape:
            raise Wrong(f"With {described}, the shape should be {expected.shape}, not {got.shape}.")
        for row, column in np.argwhere(got != expected)[:1]:
            verb = "must" if expected[row, column] else "must not"
            raise Wrong(
                f"With {described}, row {row} is at position {cached + row}, so it {verb} see position {column}."
            )


def end_to_end(answer: Any) -> None:
    for prompt, generated, prefill, decode in [(100, 100, 10.0, 10.0), (300, 20, 600.0, 10.0), (1, 0, 5.0, 2.0)]:
        described = f"prompt={prompt}, generated={generated}, prefill_rate={prefill}, decode_rate={decode}"
        got = attempt(answer, described, prompt, generated, prefill, decode)
        if not np.isclose(got, expected := (prompt + generated) / (prompt / prefill + generated / decode)):
            raise Wrong(f"With {described}, expected {expected:g} but got {got:g}. Times add up; rates do not.")


EXERCISES: dict[str, Exercise] = {
    "launch_limit": prediction(
        250,
        "Work out the time for the launches and the time for the reading. The longer one sets the pace.",
        {
            500: "The device would be that fast, but it waits for the launches.",
            1 / 0.006: "The two overlap; they do not add.",
        },
    ),
    "honest_timer": honest_timer,
    "padding_share": prediction(
        24 / 224,
        "Pad each step to a power of two, then divide the padding by all rows that are computed.",
        {
            24 / 200: "Divide by the rows that are computed, padding included.",
            56 / 256: "The last step has its own bucket.",
        },
    ),
    "offset_mask": offset_mask,
    "amdahl": prediction(
        1 / (0.2 / 10 + 0.8),
        "Take a request of 1 s, and add up its two parts afterwards.",
        {
            2.8: "That averages the speedups. Add the times instead.",
            1.25: "That is the limit for a prefill that takes no time.",
        },
        tolerance=0.01,
    ),
    "end_to_end": end_to_end,
}
