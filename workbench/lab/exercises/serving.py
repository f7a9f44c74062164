"""The exercises of the lessons on serving."""

from typing import Any, NamedTuple

from workbench.lab.exercises.judge import Exercise, Wrong, attempt, prediction


class _Request(NamedTuple):
    name: str
    pending: int
    decoding: bool


def shortest_first(answer: Any) -> None:
    a = _Request("a", 50, False)
    b = _Request("b", 1, True)
    c = _Request("c", 6, False)
    d = _Request("d", 1, False)
    for running, budget, expected in [
        ([a, c], 10, {"c": 6, "a": 4}),
        ([a, b, c], 5, {"b": 1, "c": 4}),
        ([d, b], 1, {"b": 1}),
        ([b, c], 64, {"b": 1, "c": 6}),
    ]:
        described = f"budget={budget} and (name, pending, decoding) = {[tuple(request) for request in running]}"
        got = {request.name: rows for request, rows in attempt(answer, described, list(running), budget) if rows}
        if got != expected:
            raise Wrong(f"With {described}, the rows should be {expected}, but they are {got}.")


def reusable_length(answer: Any) -> None:
    for cached, prompt, expected in [
        ([1, 2, 3], [1, 2, 9, 9], 2),
        ([1, 7, 3], [1, 2, 3, 4], 1),
        ([], [5], 0),
        ([1, 2, 3], [1, 2, 3], 2),
    ]:
        described = f"cached={cached}, prompt={prompt}"
        if (got := attempt(answer, described, cached, prompt)) != expected:
            why = " The last token must be computed, for its logits." if got == len(prompt) else ""
            raise Wrong(f"With {described}, expected {expected} but got {got}.{why}")


def accepted_tokens(answer: Any) -> None:
    for guesses, best, expected in [
        ([5, 6], [5, 6, 7], [5, 6, 7]),
        ([5, 6], [9, 6, 7], [9]),
        ([5, 6, 7], [5, 8, 7, 1], [5, 8]),
        ([], [4], [4]),
    ]:
        described = f"guesses={guesses}, best={best}"
        if (got := list(attempt(answer, described, guesses, best))) != expected:
            raise Wrong(f"With {described}, expected {expected} but got {got}.")


EXERCISES: dict[str, Exercise] = {
    "chunk_for_gap": prediction(
        72,
        "Find the rows that fit in the time, then leave room for the decoding requests.",
        {
            80: "That is the whole budget. The decoding requests take their rows first.",
            92: "The step's fixed time counts too.",
        },
    ),
    "shortest_first": shortest_first,
    "shared_cells": prediction(
        1000 + 20 * 100,
        "Count the prefix once, and the rest for each request.",
        {22_000: "That is without sharing.", 2000: "The prefix needs cells too, once."},
    ),
    "reusable_length": reusable_length,
    "tokens_per_step": prediction(
        1 + 0.8 + 0.8**2 + 0.8**3,
        "A guess counts only if all before it were right too.",
        {
            0.8 + 0.8**2 + 0.8**3: "A step gives one token even if every guess is wrong.",
            1 + 3 * 0.8: "A guess counts only if all before it were right too.",
        },
    ),
    "accepted_tokens": accepted_tokens,
}
