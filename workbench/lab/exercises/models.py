"""The exercises of the lessons on models and on the hardware's limits."""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.lab.exercises.judge import Exercise, Wrong, attempt, count, prediction
from workbench.sources.synth import SHAPES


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


def read_shapes(answer: Any) -> None:
    for name in ("smollm2-135m", "mistral-7b", "qwen3-0.6b", "phi-3-mini"):
        config = SHAPES[name]
        got = attempt(answer, f"the tensors of {name}", config.tensor_shapes(), config.head_size)
        expected = {
            "layers": config.layers,
            "group": config.heads // config.kv_heads,
            "kv_bytes": config.kv_bytes_per_token(),
            "tied": config.tied,
        }
        for key, right in expected.items():
            if got.get(key) != right:
                raise Wrong(f"For lab.SHAPES[{name!r}].tensor_shapes(), {key!r} should be {right}, not {got.get(key)}.")


def _blocks(keys: Any, values: Any, size: int) -> Iterator[tuple[Any, Any]]:
    """Fresh copies, so that it shows if the answer keeps them."""
    given: list[Any] = []
    for first in range(0, len(keys), size):
        if sum(block() is not None for block in given) > 4:
            raise Wrong(
                "Your function keeps earlier blocks. It may hold only a few numbers from one block to the next."
            )
        pair = (keys[first : first + size].copy(), values[first : first + size].copy())
        given += map(weakref.ref, pair)
        yield pair


def online_softmax(answer: Any) -> None:
    random = np.random.default_rng(0)
    for cells, size, spread, why in [
        (3, 3, 1, "Divide the scores by the root of the size, and the sum of values by the sum of weights."),
        (8, 2, 1, "When the highest score rises, both running sums must shrink."),
        (40, 4, 2000, "Subtract the highest score so far, or exp overflows."),
    ]:
        q = spread * random.normal(size=4)
        keys, values = random.normal(size=(2, cells, 4))
        scores = keys @ q / 2
        expected = np.exp(scores - np.logaddexp.reduce(scores)) @ values
        described = f"{cells} cells in blocks of {size}"
        with np.errstate(all="ignore"):
            got = attempt(answer, described, q, _blocks(keys, values, size))
        if np.shape(got) != expected.shape or not np.allclose(got, expected):
            raise Wrong(f"With {described}, expected {expected.round(3)} but got {np.round(got, 3)}. {why}")


EXERCISES: dict[str, Exercise] = {
    "tied_share": prediction(
        150 / 500,
        "Which weights does a step multiply by, and which of those only for logits?",
        {150 / 650: "Tied means that the embedding table and the output matrix are the same 150 million weights."},
    ),
    "quantise_block": quantise_block,
    "read_shapes": read_shapes,
    "decode_roof": count(
        25,
        "Every token reads all the weights once.",
        {50: "Each weight is 2 bytes.", 1250: "That is the arithmetic roof. The memory roof is lower."},
    ),
    "roofline": roofline,
    "online_softmax": online_softmax,
}
