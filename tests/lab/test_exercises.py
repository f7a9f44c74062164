"""Each folded solution passes its checker, a plausible slip fails it, and the blank cell is just unsolved."""

import bisect
import re

import numpy as np
import pytest

import workbench as wb
from workbench.lab.exercises import EXERCISES
from workbench.lab.exercises.judge import verdict
from workbench.run.notebooks import all_lessons, read_notebook

# Exercise -> (text in the solution, the slip that replaces it, what the checker must say).
SLIPS = {
    "chunk_for_gap": (" - 8", "", "whole budget"),
    "shortest_first": ("(not r.decoding, r.pending)", "r.pending", "the rows should be {'b': 1}"),
    "shared_cells": ("1000 + ", "", "cells too"),
    "reusable_length": ("len(prompt) - 1", "len(prompt)", "for its logits"),
    "tokens_per_step": ("1 + 0.8 +", "0.8 +", "even if every guess is wrong"),
    "accepted_tokens": ("right + 1", "right", "expected [5, 6, 7] but got [5, 6]"),
    "decode_roof": ("(2 * 8e9)", "8e9", "2 bytes"),
    "roofline": ("min(", "max(", "expected 50 but got 400"),
    "tied_share": ("(350 + 150)", "(350 + 150 + 150)", "the same 150 million"),
    "quantise_block": ("np.abs(values).max()", "values.max()", "values=[0.5, -2.0, 1.26]"),
    "cache_size": ("2 * 32 * 8", "32 * 8", "keys and values"),
    "drop_and_shift": ("-1, -drop)", "-1, -keep)", "pairs should be"),
    "scan_gain": ("(16 + scan)", "scan", "scan alone"),
    "index_lookup": ("bisect.bisect_right(positions, wanted)", "sum(p <= wanted for p in positions)", "that is a scan"),
    "depth_share": ("(30.74 + growing)", "30.74", "whole time"),
    "drift": ("np.abs(second / first - 1)", "second / first - 1", "either direction"),
    "launch_limit": ("max(", "min(", "waits for the launches"),
    "honest_timer": ("    wait()\n    start", "    start", "queued work was timed too"),
    "padding_share": ("/ computed", "/ 200", "padding included"),
    "offset_mask": ("cached + np.arange(rows)", "np.arange(rows)", "row 0 is at position 2, so it must see position 1"),
    "amdahl": ("1 / (0.2 / 10 + 0.8)", "0.2 * 10 + 0.8", "averages the speedups"),
    "end_to_end": ("(prompt + generated) / seconds", "(prefill_rate + decode_rate) / 2", "Times add up"),
    "answer_time": ("(11 - 1)", "11", "Prefill already gives the first token"),
    "greedy_loop": (
        "engine.decode(tokens[-1])",
        "(engine.reset() or engine.prefill(prompt + tokens))",
        "only the new one",
    ),
    "split_gain": ("4 * 750 + 250", "4 * 750", "last token still needs"),
    "split_prefill": ("[engine.length()]", "[i]", "3 tokens already cached"),
    "knee": ("2 / 400e9", "1 / 400e9", "2 FLOPs"),
    "chunked_prefill": ("first + i == len(prompt) - 1", "i == len(chunk) - 1", "2 rows got logits"),
}


def exercises():
    for path in all_lessons():
        cells = read_notebook(path).cells
        blanks, solutions = (
            [c.source for c in cells if tag in c.metadata.get("tags", [])] for tag in ("exercise", "solution")
        )
        for blank, solution in zip(blanks, solutions, strict=True):
            call = blank.splitlines()[-1]
            yield call.split('"')[1], (blank, re.search(r"```python\n(.*)```", solution, re.S)[1] + call)


CELLS = dict(exercises())


def judged(source):
    verdicts = []
    exec(
        source,
        {
            "wb": wb,
            "bisect": bisect,
            "np": np,
            "check": lambda name, answer: verdicts.append(verdict(EXERCISES[name], answer)),
        },
    )
    return verdicts[0]


@pytest.mark.parametrize("name", EXERCISES)
def test_blank_solution_and_slip(name):
    (blank, solution), (right, slip, explanation) = CELLS[name], SLIPS[name]
    assert judged(blank)[0] == "unsolved"
    assert judged(solution) == ("passed", "Correct.")
    status, message = judged(solution.replace(right, slip))
    assert status == "failed" and explanation in message


@pytest.mark.parametrize("name", EXERCISES)
@pytest.mark.parametrize("answer", ["text", lambda *_: None, lambda *_: "text", lambda *_: 1 / 0])
def test_nonsense_fails_without_raising(name, answer):
    assert verdict(EXERCISES[name], answer)[0] == "failed"
