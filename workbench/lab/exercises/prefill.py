"""The exercises of the lessons on the CPU phases."""

from typing import Any

import numpy as np

from workbench.backends.protocol import Floats
from workbench.engine.engine import Engine
from workbench.engine.step import Step
from workbench.lab.exercises.judge import Exercise, Wrong, attempt, prediction, tiny_model


class CountingEngine(Engine):
    """Notes how many rows each step had, and how many of them got logits."""

    def __init__(self, cached: int = 0) -> None:
        super().__init__(tiny_model(), context=128, threads=1)
        self.rows: list[int] = []
        self.logit_rows = 0
        if cached:
            self.prefill(range(100, 100 + cached))
            self.rows = []
            self.logit_rows = 0

    def step(self, step: Step) -> Floats:
        logits = super().step(step)
        self.rows.append(np.size(step.tokens))
        self.logit_rows += len(logits)
        return logits


def greedy_loop(answer: Any) -> None:
    for prompt, count in [([5, 6, 7], 4), ([300], 1), ([9, 400, 41, 77, 3], 8)]:
        engine = CountingEngine()
        reference = CountingEngine()
        expected = []
        logits = reference.prefill(prompt)
        for _ in range(count):
            expected.append(int(logits.argmax()))
            logits = reference.decode(expected[-1])
        described = f"prompt={prompt}, count={count}"
        if (got := [int(token) for token in attempt(answer, described, engine, list(prompt), count)]) != expected:
            raise Wrong(f"With {described}, expected {expected} but got {got}.")
        if sum(engine.rows) > len(prompt) + count:
            raise Wrong(
                f"With {described} the tokens are right, but {sum(engine.rows)} rows went through the model, where "
                f"{len(prompt) + count} would do. The cache holds the earlier tokens: feed only the new one."
            )


def _try_prefill(answer: Any, cached: int, length: int, batch_size: int | None) -> None:
    prompt = list(range(1, length + 1))
    engine = CountingEngine(cached)
    described = f"a prompt of {length} tokens and {cached} tokens already cached"
    if batch_size is None:
        logits = attempt(answer, described, engine, list(prompt))
    else:
        described = f"batch_size={batch_size}, {described}"
        logits = attempt(answer, described, engine, list(prompt), batch_size)
    size = batch_size or 1
    if engine.rows != (steps := [min(size, length - first) for first in range(0, length, size)]):
        raise Wrong(f"With {described}, the steps should have {steps} rows, but yours had {engine.rows}.")
    if engine.logit_rows != 1:
        raise Wrong(f"With {described}, {engine.logit_rows} rows got logits. Only the prompt's last token needs them.")
    if engine.length() != cached + length:
        raise Wrong(f"With {described}, the last position should be {cached + length - 1}, not {engine.length() - 1}.")
    if not np.array_equal(np.squeeze(logits), CountingEngine(cached).prefill(prompt)):
        raise Wrong(f"With {described}, what you returned is not the last token's logits.")


def split_prefill(answer: Any) -> None:
    for cached, length in [(0, 4), (0, 1), (3, 5)]:
        _try_prefill(answer, cached, length, None)


def chunked_prefill(answer: Any) -> None:
    for cached, length, batch_size in [(0, 8, 4), (0, 9, 4), (0, 3, 4), (5, 7, 3), (0, 1, 1)]:
        _try_prefill(answer, cached, length, batch_size)


EXERCISES: dict[str, Exercise] = {
    "answer_time": prediction(
        2 + 10 * 0.05,
        "Add the time for the prompt to the time for the decode steps.",
        {
            2 + 11 * 0.05: "Prefill already gives the first token, so count the decode steps again.",
            0.5: "The prompt takes time too.",
        },
        tolerance=0.005,
    ),
    "greedy_loop": greedy_loop,
    "split_gain": prediction(
        4 * 1000 / (4 * 750 + 250),
        "Divide the weights that naive reads, over all four steps, by those that split reads.",
        {1000 / 750: "That is the limit for a very long prompt. The last token still needs its logits."},
        tolerance=0.01,
    ),
    "split_prefill": split_prefill,
    "knee": prediction(
        8,
        "Find the time to read one weight and the time for one row's 2 FLOPs on it, then divide.",
        {16: "Each weight costs 2 FLOPs a row, a multiply and an add.", 4: "Each weight is 2 bytes."},
    ),
    "chunked_prefill": chunked_prefill,
}
