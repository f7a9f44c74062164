"""The exercises of the lessons on models and on the hardware's limits."""

from typing import Any

import numpy as np

from workbench.lab.exercises.judge import Exercise, Wrong, attempt, prediction


def quantise_block(answer: Any) -> None:
    for values in ([127.0, 1.0, -3.0], [0.5, -2.0, 1.26], [0.0, 0.0]):
        scale = float(np.abs(values).max()) / 127
        expected = (scale, np.rint(np.divide(values, scale or 1)).astype(int).tolist())
        with np.errstate(all="ignore"):
            got_scale, integers = attempt(answer, f"values={values}", np.array(values))
        if not np.isclose(got_scale, scale) or np.asarray(integers).tolist() != expected[1]:
            got = (float(got_scale), np.asarray(integers).tolist())
            raise Wrong(f"With values={values}, expected {expected} but got {got}.")


def roofline(answer: Any) -> None:
    for job, expected in [((100, 100, 50, 400), 50), ((6400, 100, 50, 400), 400), ((300, 100, 50, 400), 150)]:
        described = "flops={}, size={}, bandwidth={}, peak={}".format(*job)
        if not np.isclose(got := attempt(answer, described, *job), expected):
            raise Wrong(f"With {described}, expected {expected} but got {got:g}. No job can pass either roof.")


EXERCISES: dict[str, Exercise] = {
    "tied_share": prediction(
        150 / 500,
        "Which weights does a step multiply by, and which of those only for logits?",
        {150 / 650: "Tied means that the embedding table and the output matrix are the same 150 million weights."},
    ),
    "quantise_block": quantise_block,
    "decode_roof": prediction(
        25,
        "Every token reads all the weights once.",
        {50: "Each weight is 2 bytes.", 1250: "That is the arithmetic roof. The memory roof is lower."},
    ),
    "roofline": roofline,
}
