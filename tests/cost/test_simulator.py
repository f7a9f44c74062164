import itertools

import numpy as np
import pytest

import workbench as wb
from tests.conftest import ODD
from workbench import lab
from workbench.cache.cells import Cells
from workbench.cost.counting_cache import CountingCache
from workbench.cost.step_model import Rates, StepModel
from workbench.traffic.workloads import Call

NEVER = 1e30


@pytest.fixture(scope="module")
def simple():
    """A step takes 10 s, and 1 s a row."""
    cost = lab.Cost(layer_weights=1, layer_bytes=0, output_weights=0, output_bytes=0)
    return StepModel("simple", ODD, cost, "f16", Rates(10, 0, NEVER, 2, 1, NEVER, NEVER), cells=1000)


def times(report):
    return [request.token_times.round(6).tolist() for request in report.requests]


def test_a_case_worked_by_hand(simple):
    workload = lab.Workload([Call(0, 2, 3), Call(1, 5, 2), Call(200, 1, 1)])
    report = lab.simulate(simple, workload, budget=4)
    assert times(report) == [[12, 26, 39], [39, 50], [211]] and report.origin == "estimated"


def test_machines_take_requests_in_turn(simple):
    workload = lab.Workload([Call(0, 4, 1)] * 3)
    assert times(lab.simulate(simple, workload, machines=2)) == [[18], [14], [18]]


def test_a_separate_decoder_waits_for_the_link_and_for_no_prompt(simple):
    workload = lab.Workload([Call(0, 4, 3), Call(15, 50, 1)])
    link = simple.cell_bytes / 1e9  # a token a second
    assert times(lab.simulate(simple, workload, machines=2, decode_machines=1, link=link)) == [[14, 29, 40], [75]]
    assert times(lab.simulate(simple, workload)) == [[14, 25, 86], [86]]


@pytest.mark.parametrize(("policy", "share_prefixes", "preempt"), list(itertools.product(lab.POLICIES, *[(0, 1)] * 2)))
def test_it_is_the_real_engine_with_another_clock(model, monkeypatch, policy, share_prefixes, preempt):
    """The real engine gets a clock that each of its steps moves on by the model's time."""
    rates = Rates(1e-3, 1e-4, 1e9, 1e9, 0.5, 1e8, 1e9)
    steps = StepModel("", model.config, lab.Cost.of(model), "f16", rates, cells=70)
    engine = wb.Engine(model, context=70)
    real_step = engine.step
    durations = []

    def step(own):
        seqs, wanted = np.array(own.seqs), np.array(own.want_logits)
        shares = [(sum(seqs == seq), engine.length(seq), sum(wanted[seqs == seq])) for seq in set(own.seqs)]
        durations.append(steps.seconds_of(shares))
        return real_step(own)

    monkeypatch.setattr(engine, "step", step)
    monkeypatch.setattr(engine, "clock", lambda: float(sum(durations)))
    workload = lab.Workload.random(40, 60, 8, 10, burstiness=0.5, prefix_tokens=17, prefixes=2).asking(20)
    options = {"policy": policy, "budget": 12, "share_prefixes": bool(share_prefixes), "preempt": bool(preempt)}
    real = lab.serve(engine, workload, **options)
    simulated = lab.simulate(steps, workload, **options)
    for first, second in zip(real.requests, simulated.requests, strict=True):
        assert np.allclose(first.token_times, second.token_times, rtol=1e-9)
    assert real.preemptions == simulated.preemptions
    assert (real.preemptions > 0) == (preempt and policy != "one-at-a-time")


def test_a_model_that_does_not_fit_cannot_be_simulated():
    with pytest.raises(wb.WorkbenchError, match="no room for a cache"):
        lab.simulate(wb.estimate("llama-3-70b", "t4"), lab.Workload.random(5))


def test_decode_machines_preempt_too_and_each_link_has_its_own_rows(simple):
    workload = lab.Workload([Call(0, 4, 20)] * 4)
    options = {"cells": 30, "preempt": True, "machines": 2, "decode_machines": 1}
    reports = [lab.simulate(simple, workload, link=link, **options) for link in (1, 2)]
    assert reports[0].preemptions > 0 and {len(row.samples) for row in lab.load_rows(reports, lab.Targets())} == {1}


@pytest.mark.parametrize("options", [{}, {"preempt": True, "cells": 4000}, {"machines": 3, "decode_machines": 2}])
def test_many_decode_steps_at_once_take_the_times_of_single_ones(options):
    """A policy of one's own is asked at every step. The answers cross the window of Gemma's local layers."""
    steps = wb.estimate("gemma-3-4b", "l4")
    workload = lab.Workload.random(12, 0.5, 900, 300)
    fast = lab.simulate(steps, workload, "chunked", **options)
    slow = lab.simulate(steps, workload, lambda *given: lab.POLICIES["chunked"](*given), **options)
    assert np.allclose(np.concatenate(times(fast)), np.concatenate(times(slow)), rtol=0, atol=2e-6)
    assert fast.preemptions == slow.preemptions and bool(fast.preemptions) == ("preempt" in options)


def test_by_default_a_request_reserves_more_than_its_answer_takes(simple):
    """Each of these asks for 20 tokens, so the two short ones cannot be reserved together."""
    workload = lab.Workload([Call(0, 4, 2), Call(0, 4, 2), Call(100, 4, 20)])
    reserved, preempting = (lab.simulate(simple, workload, cells=30, preempt=preempt) for preempt in (False, True))
    assert times(reserved)[:2] == [[14, 25], [39, 50]] and times(preempting)[:2] == [[18, 30], [18, 30]]


def test_answers_of_one_token_need_no_decode_machine(simple):
    assert times(lab.simulate(simple, lab.Workload([Call(0, 4, 1)]), machines=2, decode_machines=1)) == [[14]]


def test_counted_cells_are_those_of_the_real_cache():
    random = np.random.default_rng(0)
    real, counted = Cells(4000, "index"), CountingCache(4000)
    lengths = {}
    for _ in range(600):
        seq = int(random.integers(8))
        if seq not in lengths and lengths:
            source = int(random.choice(list(lengths)))
            lengths[seq] = int(random.integers(lengths[source] + 1))
            for cache in (real, counted):
                cache.seq_cp(source, seq, 0, lengths[seq])
        elif seq in lengths and random.random() < 0.3:
            del lengths[seq]
            for cache in (real, counted):
                cache.seq_rm(seq, 0, -1)
        else:
            positions = lengths.get(seq, 0) + np.arange(random.integers(1, 9))
            lengths[seq] = int(positions[-1]) + 1
            real.append(seq, positions, positions)
            counted.append(seq, len(positions))
        some = list(lengths)[::2]
        assert (counted.free, counted.held_only_by(some)) == (real.free, real.held_only_by(some))
