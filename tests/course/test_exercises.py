"""Each folded solution passes its checker, a plausible slip fails it, and the blank cell is just unsolved."""

import bisect
import itertools

import numpy as np
import pytest
from scipy.special import log_softmax

import workbench as wb
from tests.solutions import exercises
from workbench import lab
from workbench.course.exercises import ADDED, EXERCISES, PARTS
from workbench.course.exercises.judge import verdict
from workbench.course.lessons import all_lessons

# Exercise -> (text in the solution, the slip that replaces it, what the checker must say).
SLIPS = {
    "low_bit_roof": ("18 / 32", "16 / 32", "has a scale too"),
    "q4_1_dot": (" + minimums * x.sum(axis=1)", " + minimums", "meets the sum"),
    "half_speed_depth": ("32 * 8", "32 * 32", "Only the 8"),
    "merge_segments": (" - highests.max()", "", "exp overflows"),
    "chunk_for_gap": (" - 8", "", "whole budget"),
    "shortest_first": ("(not r.decoding, r.pending)", "r.pending", "the rows should be {'b': 1}"),
    "shared_cells": ("1000 + ", "", "cells too"),
    "reusable_length": ("len(prompt) - 1", "len(prompt)", "for its logits"),
    "tokens_per_step": ("1 + 0.8 +", "0.8 +", "even if every guess is wrong"),
    "decode_roof": ("(2 * 8e9)", "8e9", "2 bytes"),
    "tied_share": ("(350 + 150)", "(350 + 150 + 150)", "the same 150 million"),
    "quantise_block": ("np.abs(values).max()", "values.max()", "values=[0.5, -2.0, 1.26]"),
    "cache_size": ("2 * 32 * 8", "32 * 8", "keys and values"),
    "scan_gain": ("(16 + scan)", "scan", "scan alone"),
    "depth_share": ("(30.74 + growing)", "30.74", "whole time"),
    "launch_limit": ("max(", "min(", "waits for the launches"),
    "padding_share": ("/ computed", "/ 200", "padding included"),
    "offset_mask": ("cached + np.arange(rows)", "np.arange(rows)", "row 0 is at position 2, so it must see position 1"),
    "amdahl": ("1 / (0.2 / 10 + 0.8)", "0.2 * 10 + 0.8", "averages the speedups"),
    "answer_time": ("(11 - 1)", "11", "Prefill already gives the first token"),
    "split_gain": ("4 * 750 + 250", "4 * 750", "last token still needs"),
    "knee": ("2 / 400e9", "1 / 400e9", "2 FLOPs"),
    "top_p": ("likelier >= p", "likelier + chances[order] > p + 1e-9", "Keep the token that crosses p"),
    "score_answer": ("answer[:-1]", "answer", "2 rows got logits, where 1"),
    "queue_time": ("host = max(host, device)", "pass", "After a read"),
    "packed_prefill": ("(token, position, seq,", "(token, len(rows), seq,", "positions 0 to 1"),
    "cheapest_steps": ("min(options)", "min(options, key=lambda own: (len(own[1]), own[1]))", "is possible"),
    "latency_report": ("times[0] - arrival", "times[0]", "own arrival"),
    "beam_search": ("score + log_softmax(logits)", "log_softmax(logits)", "a sum over its tokens"),
    "vector_scan": ("owned & (positions <= wanted)", "positions <= wanted", "expected [12] but got [10]"),
    "shrink_workload": ("(size + 1) // 2", "1", "drop large pieces first"),
    "read_shapes": ('attn_output.weight"][1]', 'attn_output.weight"][0]', "'group' should be 2, not 1"),
    "online_softmax": ("shrink * total", "total", "both running sums"),
    "simulate_server": ("a + b * rows", "a + b * budget", "a + b × its rows"),
    "saturation_rate": ("0.010 + ", "", "fixed time too"),
    "goodput": ("times[0] - arrival", "times[0]", "own arrival"),
    "find_capacity": ("return low", "return high", "misses the targets"),
    "experts_touched": ("(1 - (1 - 8 / 128) ** 16)", "(1 - 8 / 128) ** 16", "not touched"),
    "mix_experts": ("shares.sum(axis=1, keepdims=True)", "np.exp(scores).sum(axis=1, keepdims=True)", "add up to 1"),
    "state_in_tokens": ("16 * 2 * 4", "16 * 4", "both a key and a value"),
    "best_checkpoints": ("sorted(cuts)", "sorted(set(cuts))", "counts several times"),
    "tpot_from_chunks": ("(21 - 1)", "(6 - 1)", "gap between chunks"),
    "handover_time": ("2 * 80", "80", "both keys and values"),
    "ring_all_reduce": ("add=False", "add=True", "does not end with the sum"),
    "read_stream": ("[:-1]", "", "JSONDecodeError"),
    "prefix_tree": ("min(found, len(prompt) - 1)", "found", "expected ([0, 1], 2)"),
    "speculative_loop": ("start + kept, -1", "start + len(rows), -1", "cells removed"),
}
CELLS = exercises(all_lessons())


def judged(source):
    verdicts = []
    exec(
        source,
        {
            "wb": wb,
            "bisect": bisect,
            "np": np,
            "log_softmax": log_softmax,
            "check": lambda name, answer: verdicts.append(verdict(EXERCISES[name], answer)),
        },
    )
    return verdicts[0]


@pytest.mark.parametrize("name", [name for name in EXERCISES if name not in PARTS])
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


@pytest.mark.parametrize(
    ("name", "answer"), [("chunk_for_gap", 71), ("chunk_for_gap", 73), ("shared_cells", 2950), ("shared_cells", 3001)]
)
def test_a_count_is_judged_exactly(name, answer):
    assert verdict(EXERCISES[name], answer)[0] == "failed"


def test_every_checker_is_called_by_a_lesson():
    assert EXERCISES.keys() == CELLS.keys()


@pytest.mark.parametrize("name", ["score_answer", "packed_prefill"])
def test_the_engines_own_prefill_is_no_answer(name):
    status, message = verdict(EXERCISES[name], lambda engine, *_: engine.prefill([1, 2]))
    assert status == "failed" and "engine.step" in message


def test_a_cache_that_is_a_proper_prefix_is_reused_whole():
    solution = CELLS["reusable_length"][1].replace("len(prompt) - 1)", "len(prompt)) - 1")
    assert judged(solution)[0] == "failed"


def tokens_run_again(cuts, places):
    return sum(cut - max(place for place in (0, *places) if place <= cut) for cut in cuts)


def one_checkpoint_at_a_time(cuts, count):
    places = []
    for _ in range(count):
        places.append(min(cuts, key=lambda place: tokens_run_again(cuts, [*places, place])))
    return places


def all_choices_of_checkpoints(cuts, count):
    choices = itertools.combinations(cuts, min(count, len(cuts)))
    return min(choices, key=lambda places: tokens_run_again(cuts, places))


@pytest.mark.parametrize(
    ("answer", "explanation"),
    [
        (one_checkpoint_at_a_time, "need not be one of the best two"),
        (all_choices_of_checkpoints, "With 32 cuts and count=10, your function was stopped"),
        (lambda cuts, count: cuts, "at most 0 lengths"),
    ],
)
def test_checkpoints_must_be_the_best_and_few_and_found_in_good_time(answer, explanation):
    status, message = verdict(EXERCISES["best_checkpoints"], answer)
    assert status == "failed" and explanation in message


@pytest.mark.parametrize(
    ("checker", "answer", "expected"),
    [
        (4, 4.0, "passed"),
        (4, 4.01, "failed"),
        (4, None, "unsolved"),
        (lambda answer: answer > 1, 0, "failed"),
        (lambda answer: np.array([answer, 0]), 1, "failed"),
        (lambda answer: answer(), lambda: 1 / 0, "failed"),
    ],
)
def test_a_teachers_own_checker(checker, answer, expected):
    lab.exercise("own", checker)
    assert verdict(ADDED.pop("own"), answer)[0] == expected


def test_a_teacher_cannot_replace_an_exercise_of_the_course():
    with pytest.raises(wb.WorkbenchError, match="Choose another name"):
        lab.exercise("knee", 1)
