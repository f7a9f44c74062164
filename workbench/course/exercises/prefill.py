"""The exercises of the lessons on the CPU phases."""

from typing import Any

import numpy as np

from workbench.course.exercises.counting import CountingEngine, log_probabilities, same_logits
from workbench.course.exercises.judge import Exercise, Wrong, attempt, count, prediction


def top_p(answer: Any) -> None:
    cases: list[tuple[list[float], float, float, list[float], str]] = [
        ([0.5, 0.3, 0.2], 1.0, 1.0, [0.5, 0.3, 0.2], "With these settings, nothing may be cut."),
        ([0.75, 0.25], 0.5, 1.0, [0.9, 0.1], "Divide the logits by the temperature."),
        ([0.5, 0.3, 0.2], 1.0, 0.6, [5 / 8, 3 / 8, 0], "Keep the token that crosses p, and divide by the new sum."),
        ([0.2, 0.5, 0.3], 1.0, 0.6, [0, 5 / 8, 3 / 8], "The result is in the vocabulary's order."),
        ([0.3, 0.6, 0.1], 1.0, 0.1, [0, 1, 0], "The best token always stays."),
        ([0.75, 0.25], 0.5, 0.8, [1, 0], "The temperature comes first."),
        ([0.4, 0.6], 0.001, 1.0, [0, 1], "Subtract the highest logit, or exp overflows."),
    ]
    for chances, temperature, p, expected, why in cases:
        logits = np.log(chances) + 5
        described = f"logits={logits.round(3).tolist()}, temperature={temperature}, p={p}"
        with np.errstate(all="ignore"):
            got = np.asarray(attempt(answer, described, logits, temperature, p), float)
        if got.shape != logits.shape or not np.allclose(got, expected, atol=1e-5):
            raise Wrong(f"With {described}, expected {expected} but got {got.round(3).tolist()}. {why}")


def score_answer(answer: Any) -> None:
    for prompt, reply in [([5], [6]), ([5, 6, 7], [8]), ([9, 400, 41], [77, 3, 12])]:
        engine = CountingEngine(without=["prefill"])
        described = f"prompt={prompt}, answer={reply}"
        got = attempt(answer, described, engine, list(prompt), list(reply))
        expected = sum(log_probabilities(prompt + reply[:place])[token] for place, token in enumerate(reply))
        if not np.isclose(got, expected, atol=1e-3):
            raise Wrong(
                f"With {described}, expected {expected:.3f} but got {got:.3f}. A row's logits score the token after it."
            )
        if engine.logit_rows > len(reply):
            raise Wrong(f"With {described}, {engine.logit_rows} rows got logits, where {len(reply)} would do.")
        if sum(engine.rows) >= len(prompt + reply):
            raise Wrong(
                f"With {described}, {sum(engine.rows)} rows ran. Nothing follows the last token, so it need not."
            )


def packed_prefill(answer: Any) -> None:
    for lengths, batch_size in [([2], 4), ([1, 2], 4), ([3, 3], 4), ([5, 1, 1, 6], 3)]:
        prompts = [list(range(20 * seq + 1, 20 * seq + 1 + length)) for seq, length in enumerate(lengths)]
        engine = CountingEngine(without=["prefill"])
        described = f"prompts of {lengths} tokens and batch_size={batch_size}"
        got = attempt(answer, described, engine, [list(prompt) for prompt in prompts], batch_size)
        steps = [min(batch_size, sum(lengths) - first) for first in range(0, sum(lengths), batch_size)]
        if engine.rows != steps:
            raise Wrong(f"With {described}, the steps should have {steps} rows, but yours had {engine.rows}.")
        if engine.logit_rows != len(prompts) or len(got) != len(prompts):
            raise Wrong(
                f"With {described}, {engine.logit_rows} rows got logits and {len(got)} came back: one a prompt."
            )
        for seq, prompt in enumerate(prompts):
            if engine.length(seq) != len(prompt):
                raise Wrong(f"With {described}, sequence {seq} should have the positions 0 to {len(prompt) - 1}.")
            if not same_logits(got[seq], CountingEngine().prefill(prompt)):
                raise Wrong(f"With {described}, entry {seq} is not the logits of that prompt's last token.")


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
    "top_p": top_p,
    "split_gain": prediction(
        4 * 1000 / (4 * 750 + 250),
        "Divide the weights that naive reads, over all four steps, by those that split reads.",
        {1000 / 750: "That is the limit for a very long prompt. The last token still needs its logits."},
        tolerance=0.01,
    ),
    "score_answer": score_answer,
    "knee": count(
        8,
        "Find the time to read one weight and the time for one row's 2 FLOPs on it, then divide.",
        {16: "Each weight costs 2 FLOPs a row, a multiply and an add.", 4: "Each weight is 2 bytes."},
    ),
    "packed_prefill": packed_prefill,
}
