"""The exercises of the lessons on models and on the hardware's limits."""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.backends.reference import route
from workbench.course.exercises.judge import Exercise, Wrong, attempt, count, prediction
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
    """Yield the keys and values in blocks. Each block is a copy, so a weak reference shows if the answer keeps it."""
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


def mix_experts(answer: Any) -> None:
    random = np.random.default_rng(0)
    for rows, experts, k in [(1, 4, 1), (2, 8, 2), (9, 4, 3)]:
        x = random.normal(size=(rows, 3))
        scores = random.normal(size=(rows, experts))
        matrices = random.normal(size=(experts, 3, 3))
        calls: list[tuple[int, int]] = []

        def run_expert(number: int, own: Any, matrices: Any = matrices, calls: Any = calls) -> Any:
            calls.append((int(number), len(own)))
            return own @ matrices[number]

        shares = route(scores, k)
        described = f"{rows} rows, {experts} experts and k={k}"
        got = attempt(answer, described, x.copy(), scores.copy(), k, run_expert)
        if np.shape(got) != x.shape or not np.allclose(got, np.einsum("re,ri,eio->ro", shares, x, matrices)):
            raise Wrong(f"With {described}, the result is wrong. Do each row's k shares add up to 1?")
        needed = [(number, int(count)) for number, count in enumerate((shares > 0).sum(axis=0)) if count]
        if sorted(calls) != needed:
            raise Wrong(f"With {described}, the calls (expert, rows) should be {needed}, but they are {calls}.")


EXERCISES: dict[str, Exercise] = {
    "experts_touched": prediction(
        128 * (1 - (15 / 16) ** 16),
        "An expert is touched unless all 16 rows miss it.",
        {128: "Some rows choose the same expert.", 128 * (15 / 16) ** 16: "Those are the ones that are not touched."},
    ),
    "mix_experts": mix_experts,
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
    "online_softmax": online_softmax,
}
