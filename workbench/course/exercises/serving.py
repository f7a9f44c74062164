"""The exercises of the lessons on serving."""

import json
import math
from typing import Any, NamedTuple

import numpy as np

from workbench.course.exercises.counting import CountingEngine, greedy_tokens
from workbench.course.exercises.judge import Exercise, Wrong, attempt, count, prediction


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
        ([1, 2], [1, 2, 3, 4], 2),
        ([1, 2], [1, 2, 3], 2),
        ([1, 2, 3, 4], [1, 2], 1),
    ]:
        described = f"cached={cached}, prompt={prompt}"
        if (got := attempt(answer, described, cached, prompt)) != expected:
            why = " The last token must be computed, for its logits." if got == len(prompt) else ""
            raise Wrong(f"With {described}, expected {expected} but got {got}.{why}")


def simulate_server(answer: Any) -> None:
    for requests, budget, expected, why in [
        ([(0, 4, 1)], 8, [[14]], "A step takes a + b × its rows."),
        ([(0, 4, 3)], 8, [[14, 25, 36]], "After the first token, each step has one row."),
        ([(0, 6, 1)], 4, [[26]], "A token comes only when the whole prompt has run."),
        ([(5, 1, 1), (50, 1, 1)], 4, [[16], [61]], "An idle server waits for the next arrival."),
        ([(0, 2, 3), (1, 5, 2)], 4, [[12, 26, 39], [39, 50]], "A request joins at the next step, after decode rows."),
        ([(0, 8, 1), (0, 1, 1)], 4, [[28], [39]], "A prompt of one token is no decode row."),
    ]:
        described = f"requests={requests}, a=10, b=1, budget={budget}"
        got = [np.asarray(times).tolist() for times in attempt(answer, described, list(requests), 10, 1, budget)]
        if got != expected:
            raise Wrong(f"With {described}, expected {expected} but got {got}. {why}")


def goodput(answer: Any) -> None:
    cases: list[tuple[list[tuple[float, list[float]]], float, str]] = [
        ([(0, [1, 2, 3, 4])], 1 / 4, "A time that equals its limit meets it."),
        ([(0, [1, 2]), (5, [6.5, 7, 8])], 2 / 8, "TTFT counts from a request's own arrival."),
        ([(0, [1, 2]), (0, [3, 4])], 1 / 4, "A late first token spoils a request."),
        ([(0, [1, 2.2, 3.4]), (1, [2, 2.5])], 1 / 3.4, "Three tokens have two gaps."),
        ([(0, [1, 2.5, 2.8])], 1 / 2.8, "TPOT is the mean gap, not the worst."),
        ([(10, [11]), (11, [12])], 2 / 2, "One token has no TPOT. The time starts at the first arrival."),
    ]
    for requests, expected, why in cases:
        described = f"requests={requests}, ttft=2, tpot=1"
        if not math.isclose(got := attempt(answer, described, list(requests), 2, 1), expected):
            raise Wrong(f"With {described}, expected {expected:,.3f} but got {got:,.3f}. {why}")


def find_capacity(answer: Any) -> None:
    for capacity in (5.0, 1.01, 0.013, 730.0):
        tried: list[float] = []

        def meets(rate: float, capacity: float = capacity, tried: list[float] = tried) -> bool:
            tried.append(rate)
            if len(tried) > 16:
                raise Wrong(f"With a capacity of {capacity:g}, you ran over 16 load tests. Double first, then bisect.")
            return rate <= capacity

        got = attempt(answer, f"a capacity of {capacity:g}", meets)
        if got > capacity:
            raise Wrong(f"With a capacity of {capacity:g}, you gave {got:g}, a rate that misses the targets.")
        if got < 0.95 * capacity:
            raise Wrong(f"With a capacity of {capacity:g}, you gave {got:g}, which is over 5% too low.")


class _Token(int):
    """Counts how often any token is compared or looked up."""

    uses = 0

    def __eq__(self, other: object) -> bool:
        _Token.uses += 1
        return int.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        _Token.uses += 1
        return int.__hash__(self)


def prefix_tree(answer: Any) -> None:
    for prompts, expected in [
        ([[1, 2], [1, 3]], ([0, 1], 3)),
        ([[1, 2], [1, 2]], ([0, 1], 2)),
        ([[1, 2, 3], [4, 2, 3], [1, 2, 3, 5]], ([0, 0, 3], 7)),
        ([[1, 2, 3], [1, 2], [1, 4, 3]], ([0, 1, 1], 5)),
    ]:
        reused, cells = attempt(answer, f"prompts={prompts}", [list(prompt) for prompt in prompts])
        if (list(reused), cells) != expected:
            raise Wrong(f"With prompts={prompts}, expected {expected} but got {(reused, cells)}.")
    many = [[_Token(token) for token in [*range(100), 1000 + request]] for request in range(100)]
    _Token.uses = 0
    attempt(answer, "100 prompts", many)
    if _Token.uses > 12 * sum(map(len, many)):
        raise Wrong(f"With 100 prompts of 101 tokens, you looked at tokens {_Token.uses:,} times. Walk down a tree.")


def speculative_loop(answer: Any) -> None:
    prompt = [9, 400, 41]
    truth = greedy_tokens(prompt, 16)
    for length, guesses, right, steps in [(3, 0, 0, 3), (7, 2, 2, 3), (4, 2, 0, 4), (8, 3, 1, 5), (6, 3, 3, 3)]:

        def draft(text: list[int], guesses: int = guesses, right: int = right) -> list[int]:
            following = truth[len(text) - len(prompt) :][:guesses]
            return [token ^ (place == right) for place, token in enumerate(following)]

        engine = CountingEngine()
        described = f"count={length} and a draft of {guesses} guesses whose first {right} are right"
        got = [int(token) for token in attempt(answer, described, engine, list(prompt), length, draft)]
        if got != truth[:length]:
            raise Wrong(f"With {described}, expected {truth[:length]} but got {got}. Are wrong guesses' cells removed?")
        if len(engine.rows) > steps:
            raise Wrong(f"With {described}, you took {len(engine.rows)} steps, where {steps} would do.")


def read_stream(answer: Any) -> None:
    def line(text: str | None = None, tokens: int | None = None) -> bytes:
        chunk: dict[str, Any] = {"choices": [] if text is None else [{"text": text}]}
        chunk |= {"usage": {"completion_tokens": tokens}} if tokens else {}
        return f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode()

    done = b"data: [DONE]\n\n"
    accented = line("Café") + line(" olé") + line(tokens=4) + done
    for pieces, expected, why in [
        ([line("Hi"), line(" there"), line(tokens=2), done], ("Hi there", 2), ""),
        ([line("One two"), line(tokens=2), done], ("One two", 2), "A chunk may hold several tokens."),
        ([b": ping\n\n" + line("a", 1) + line("b", 2) + done], ("ab", 2), "The last usage counts."),
        ([bytes([byte]) for byte in accented], ("Café olé", 4), "Here each piece is one byte."),
        ([line("data: [DONE]"), line("!", 6), done], ("data: [DONE]!", 6), "The model's text may say anything."),
        ([line("Cut", 1), line(" off")[:20]], ("Cut", None), "This stream was cut off."),
    ]:
        described = f"the stream {b''.join(pieces)!r} in {len(pieces)} pieces"
        if tuple(got := attempt(answer, described, list(pieces))) != expected:
            raise Wrong(f"With {described}, expected {expected} but got {got!r:.80}. {why}".rstrip())


EXERCISES: dict[str, Exercise] = {
    "tpot_from_chunks": prediction(
        30,
        "Divide the time after the first token by the number of tokens after it.",
        {120: "That is the gap between chunks, and a chunk may hold several tokens.", 800 / 21: "Leave TTFT out."},
    ),
    "read_stream": read_stream,
    "chunk_for_gap": count(
        72,
        "Find the rows that fit in the time, then leave room for the decoding requests.",
        {
            80: "That is the whole budget. The decoding requests take their rows first.",
            92: "The step's fixed time counts too.",
        },
    ),
    "shortest_first": shortest_first,
    "simulate_server": simulate_server,
    "shared_cells": count(
        1000 + 20 * 100,
        "Count the prefix once, and the rest for each request.",
        {22_000: "That is without sharing.", 2000: "The prefix needs cells too, once."},
    ),
    "reusable_length": reusable_length,
    "prefix_tree": prefix_tree,
    "tokens_per_step": prediction(
        1 + 0.8 + 0.8**2 + 0.8**3,
        "A guess counts only if all before it were right too.",
        {
            0.8 + 0.8**2 + 0.8**3: "A step gives one token even if every guess is wrong.",
            1 + 3 * 0.8: "A guess counts only if all before it were right too.",
        },
    ),
    "speculative_loop": speculative_loop,
    "saturation_rate": prediction(
        1 / (5 * (0.010 + 64 * 0.0005)),
        "Count the full steps that one request's rows make up, and their time.",
        {
            1 / (320 * 0.0005): "Each step pays its fixed time too.",
            1 / (320 * 0.0105): "That is for steps of one row. Under load they are full.",
        },
    ),
    "goodput": goodput,
    "find_capacity": find_capacity,
}
