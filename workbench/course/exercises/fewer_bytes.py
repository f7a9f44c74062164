"""The exercises of the lessons on quantisation and on long contexts."""

import math
from typing import Any

import numpy as np

from workbench.course.exercises.judge import Exercise, Wrong, attempt, prediction
from workbench.model.tensors import Type, to_floats

FIRST_STEPS = (
    "Check four things. The scale comes before the minimum. Nothing is subtracted from the integers. The low four bits "
    "of the 16 bytes are weights 0 to 15, and the high four 16 to 31. The activations have a scale too."
)


def q4_1_dot(answer: Any) -> None:
    random = np.random.default_rng(0)
    for blocks, minimum, largest, why in [
        (1, 0, 1, FIRST_STEPS),
        (1, -1.5, 1, "The minimum is added to every weight, so it meets the sum of the activations."),
        (1, -1.5, 127, "Widen the integers before you multiply and add them."),
        (5, -1.5, 127, "Each block has its own scale and minimum, and its own scale of activations."),
    ]:
        factors = (random.uniform(0.5, 1, (blocks, 2)) * [0.25, minimum]).astype(np.float16)
        raw = np.hstack([factors.view(np.uint8), random.integers(0, 256, (blocks, 16), np.uint8)])
        x_quants = random.integers(-largest, largest + 1, (blocks, 32)).astype(np.int8)
        x_scales = random.uniform(0.5, 1, blocks)
        terms = to_floats(raw, Type.Q4_1) * x_quants * x_scales[:, None]
        described = f"{blocks} block(s), {'a' if minimum else 'no'} minimum and activations up to {largest}"
        with np.errstate(all="ignore"):
            got = attempt(answer, described, raw.tobytes(), x_quants, x_scales)
        if np.ndim(got):
            raise Wrong(f"With {described}, expected one number but got the shape {np.shape(got)}.")
        if not math.isclose(got, terms.sum(), abs_tol=1e-3 * np.abs(terms).sum()):
            raise Wrong(f"With {described}, expected {terms.sum():.3f} but got {got:.3f}. {why}")


def merge_segments(answer: Any) -> None:
    random = np.random.default_rng(0)
    cases: list[tuple[list[float], str]] = [
        ([0], "Divide the sum of values by the sum of weights."),
        ([0, 2, 1], "Each segment's sums are relative to its own highest score."),
        ([-3000, 3000, 3001], "Subtract the highest score of all, or exp overflows."),
        ([-3000, -3001], "Subtract the highest score of all, even a negative one, or exp gives only zeros."),
        ([-np.inf, -np.inf, -3000, -3001], "An unseen segment adds nothing, and −inf minus −inf is NaN."),
    ]
    for centres, why in cases:
        scores = random.normal(size=(len(centres), 5)) + np.array(centres)[:, None]
        values = random.normal(size=(*scores.shape, 4))
        expected = np.exp(scores - np.logaddexp.reduce(scores.ravel())).ravel() @ values.reshape(-1, 4)
        segments = []
        for own_scores, own_values in zip(scores, values, strict=True):
            highest = own_scores.max()
            weights = np.exp(own_scores - highest) if np.isfinite(highest) else np.zeros(len(own_scores))
            segments.append((highest, weights.sum(), weights @ own_values))
        described = f"segments whose highest scores are {scores.max(axis=1).round(1).tolist()}"
        with np.errstate(all="ignore"):
            got = attempt(answer, described, segments)
        if isinstance(got, tuple):
            raise Wrong(f"With {described}, expected one vector, attention's result, but got a tuple.")
        if np.shape(got) != expected.shape or not np.allclose(got, expected):
            raise Wrong(f"With {described}, expected {expected.round(3)} but got {np.round(got, 3)}. {why}")


EXERCISES: dict[str, Exercise] = {
    "low_bit_roof": prediction(
        20,
        "Every token reads all the weights once, and 32 of them take 16 bytes and a float16 scale.",
        {22.5: "Each block of 32 has a scale too, so a weight takes 4.5 bits.", 2.5: "A byte has 8 bits."},
    ),
    "q4_1_dot": q4_1_dot,
    "half_speed_depth": prediction(
        4.5e9 / 131072,
        "How many bytes does one token add to the cache, in all layers?",
        {
            4.5e9 / 524288: "Only the 8 key/value heads are stored.",
            4.5e9 / 65536: "There are keys and values, and each number takes 2 bytes.",
        },
    ),
    "merge_segments": merge_segments,
}
