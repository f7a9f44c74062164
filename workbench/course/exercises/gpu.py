"""The exercises of the lessons on the GPU phases."""

from typing import Any

import numpy as np

from workbench.course.exercises.judge import Exercise, Wrong, attempt, count, prediction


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


def queue_time(answer: Any) -> None:
    cases: list[tuple[int, list[Any], tuple[int, int], str]] = [
        (10, [3], (13, 10), "A kernel starts when its launch has ended."),
        (10, [3, 3], (23, 17), "The host launches while the device works."),
        (2, [5, 5], (12, 2), "A kernel waits for the one before it."),
        (2, [5, "read", 5], (14, 4), "After a read, the host goes on only when the device is done."),
        (2, [9, 1, 1, "read", "read", 1, 9, "read"], (26, 5), "A read takes no time of its own."),
    ]
    for launch, calls, expected, why in cases:
        described = f"launch={launch}, calls={calls}"
        if (got := tuple(attempt(answer, described, launch, list(calls)))) != expected:
            raise Wrong(f"With {described}, expected {expected} but got {got}. {why}")


def cheapest_steps(answer: Any) -> None:
    flat = {1: 10, 2: 10, 4: 11, 8: 12}
    steep = {1: 5, 2: 6, 4: 8, 8: 15, 16: 28}
    for length, times, least in [
        (2, flat, 10),
        (7, flat, 12),
        (9, steep, 20),
        (15, steep, 28),
        (6, {1: 9, 3: 10, 4: 12}, 20),
        (300, steep, 527),
    ]:
        described = f"length={length}, times={times}"
        steps = list(attempt(answer, described, length, dict(times)))
        if not set(steps) <= set(times) or sum(steps) < length:
            raise Wrong(f"With {described}, the buckets {steps} must be keys of `times`, and hold all the tokens.")
        if (total := sum(times[bucket] for bucket in steps)) > least:
            raise Wrong(f"With {described}, your buckets {steps} take {total}, but {least} is possible.")


def latency_report(answer: Any) -> None:
    whys = {
        "ttft": "It runs from a request's own arrival.",
        "tpot": "n tokens have n - 1 gaps, and a request with one token has none.",
        "worst_gap": "The wait for the first token is no gap.",
        "throughput": "Requests overlap: divide all tokens by the time from the first arrival to the last token.",
    }
    for log, expected in [
        ([(0, [2, 3, 5])], (2, 1.5, 2, 0.6)),
        ([(1, [5, 6]), (2, [3, 4, 7, 9])], (2.5, 1.5, 3, 0.75)),
        ([(3, [4]), (0, [9, 10]), (1, [3, 6])], (2, 2, 3, 0.5)),
    ]:
        got = attempt(answer, f"log={log}", [(arrival, list(times)) for arrival, times in log])
        for (name, why), right in zip(whys.items(), expected, strict=True):
            if name not in got or not np.isclose(got[name], right):
                raise Wrong(f"With log={log}, {name!r} should be {right:g}, not {got.get(name)}. {why}")


EXERCISES: dict[str, Exercise] = {
    "launch_limit": count(
        250,
        "Work out the time for the launches and the time for the reading. The longer one sets the pace.",
        {
            500: "The device would be that fast, but it waits for the launches.",
            **dict.fromkeys((1 / 0.006, 166, 167), "The two overlap; they do not add."),
        },
    ),
    "queue_time": queue_time,
    "padding_share": prediction(
        24 / 224,
        "Pad each step to a power of two, then divide the padding by all rows that are computed.",
        {
            24 / 200: "Divide by the rows that are computed, padding included.",
            56 / 256: "The last step has its own bucket.",
        },
    ),
    "offset_mask": offset_mask,
    "cheapest_steps": cheapest_steps,
    "amdahl": prediction(
        1 / (0.2 / 10 + 0.8),
        "Take a request of 1 s, and add up its two parts afterwards.",
        {
            2.8: "That averages the speedups. Add the times instead.",
            1.25: "That is the limit for a prefill that takes no time.",
        },
        tolerance=0.01,
    ),
    "latency_report": latency_report,
}
