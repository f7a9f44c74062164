import itertools
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.conftest import ODD
from tests.tiny_models import tiny_model
from workbench import lab
from workbench.cache.cells import Cells
from workbench.cache.windows import SLACK
from workbench.cost.calibration import Fit
from workbench.cost.counting_cache import CountingCache
from workbench.cost.simulator import max_sequences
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


def shortest_first(waiting):
    return sorted(waiting, key=lambda request: request.answer_tokens)


def smallest_first(waiting):
    return sorted(waiting, key=lambda request: request.pending)


def two_newest(waiting):
    return waiting[::-1][:2]


def real_and_simulated(model, monkeypatch, workload, **options):
    """The real engine gets a clock that each of its steps moves on by the cost model's time."""
    rates = Rates(1e-3, 1e-4, 1e9, 1e9, 0.5, 1e8, 1e9)
    engine = wb.Engine(model, context=70, state_slots=6)
    steps = Fit("", model.config, lab.Cost.of(model), "f16", rates, cells=70, max_sequences=engine.cache.max_sequences)
    real_prepare = engine.prepare
    durations = []

    def prepare(step):
        seqs = np.array(step.seqs)
        wanted = np.array(step.want_logits)
        shares = [(sum(seqs == seq), engine.length(seq), sum(wanted[seqs == seq])) for seq in set(step.seqs)]
        durations.append(steps.seconds_of(shares))
        return real_prepare(step)

    monkeypatch.setattr(engine, "prepare", prepare)
    monkeypatch.setattr(engine, "clock", lambda: float(sum(durations)))
    return lab.serve(engine, workload, budget=12, **options), lab.simulate(steps, workload, budget=12, **options)


def assert_same_times(first, second):
    for one, other in zip(first.requests, second.requests, strict=True):
        assert np.allclose(one.token_times, other.token_times, rtol=1e-9)
        assert one.preemptions == other.preemptions


def order(report, token):
    """The requests by the time of their first token (0) or their last (-1)."""
    return np.argsort([request.token_times[token] for request in report.requests], kind="stable").tolist()


BURSTS = lab.Workload.random(40, 60, 8, 10, burstiness=0.5, prefix_tokens=17, prefixes=2).asking(20)


@pytest.mark.parametrize(("policy", "share_prefixes", "preempt"), list(itertools.product(lab.POLICIES, *[(0, 1)] * 2)))
def test_it_is_the_real_engine_with_another_clock(model, monkeypatch, policy, share_prefixes, preempt):
    options = {"policy": policy, "share_prefixes": bool(share_prefixes), "preempt": bool(preempt)}
    real, simulated = real_and_simulated(model, monkeypatch, BURSTS, **options)
    assert_same_times(real, simulated)
    assert (real.preemptions > 0) == (preempt and policy != "one-at-a-time")


@pytest.mark.parametrize("preempt", [False, True])
@pytest.mark.parametrize("name", ["qwen35", "qwen4exp"])
def test_a_hybrids_requests_wait_for_states_as_in_the_real_engine(name, preempt, monkeypatch):
    workload = lab.Workload.random(12, 300, 6, 5)
    real, simulated = real_and_simulated(tiny_model(name), monkeypatch, workload, preempt=preempt)
    assert_same_times(real, simulated)
    spans = [(request.token_times[0], request.token_times[-1]) for request in real.requests]
    assert max(sum(first <= start <= last for first, last in spans) for start, _ in spans) == 2


def test_a_device_divides_its_memory_between_a_hybrids_cells_and_states():
    found = wb.estimate("qwen3.5-0.8b", wb.Device(4, 300, 30), "q4_k_m")
    steps = found.steps
    spare = found.device.usable_bytes - found.weight_bytes - found.working_bytes
    states = 3 * steps.config.state_bytes
    for length in (100, 20_000):
        cells = lab.simulate(found, lab.Workload([Call(0, length - 2, 2)])).conditions["cells"]
        sequences = max_sequences(steps, cells)
        assert sequences == spare // (states + length * steps.cell_bytes)
        assert 0 <= spare - cells * steps.cell_bytes - sequences * states < 2 * steps.cell_bytes
    crowd = lab.Workload([Call(0, 4, 3)] * 2)
    first, second = lab.simulate(found, crowd, cells=steps.cells - states // steps.cell_bytes - 1).requests
    assert first.token_times[-1] < second.token_times[0]  # these cells leave room for one request's states
    with pytest.raises(wb.WorkbenchError, match="cells must be"):
        lab.simulate(found, crowd, cells=steps.cells)


def test_a_hybrids_state_crosses_the_link(simple):
    config = tiny_model("lfm2").config
    steps = replace(simple, config=config)
    link = (4 * steps.cell_bytes + config.state_bytes) / 7 / 1e9  # 7 s for the request
    report = lab.simulate(steps, lab.Workload([Call(0, 4, 2)]), machines=2, decode_machines=1, link=link)
    assert times(report) == [[14, 32]]


@pytest.mark.parametrize("preempt", [False, True])
@pytest.mark.parametrize(("admission", "priorities"), [(shortest_first, [0]), (None, [2, 0, 1]), (two_newest, [1, 0])])
def test_requests_start_and_end_in_the_real_schedulers_order(model, monkeypatch, admission, priorities, preempt):
    workload = BURSTS.at_rate(300)
    in_arrival_order, _ = real_and_simulated(model, monkeypatch, workload, preempt=preempt)
    ranked = workload.with_priorities(priorities)
    real, simulated = real_and_simulated(model, monkeypatch, ranked, admission=admission, preempt=preempt)
    for token in (0, -1):
        assert order(simulated, token) == order(real, token) != order(in_arrival_order, token)
    assert_same_times(real, simulated)
    assert (real.preemptions > 0) == preempt


@pytest.mark.parametrize("policy", lab.POLICIES)
@pytest.mark.parametrize("admission", [None, shortest_first, smallest_first, two_newest])
@pytest.mark.parametrize("options", [{}, {"share_prefixes": True}, {"machines": 2, "decode_machines": 1}])
def test_many_decode_steps_at_once_miss_no_admission(simple, policy, admission, options):
    """A preemption frees cells, in which another request than its victim may start at the very next step."""
    workload = lab.Workload.random(40, 0.05, 20, 40, prefix_tokens=17, prefixes=2).with_priorities([2, 0, 1])
    options = options | {"cells": 150, "preempt": True, "admission": admission}
    fast = lab.simulate(simple, workload, policy, **options)
    assert_same_times(fast, lab.simulate(simple, workload, lambda *given: lab.POLICIES[policy](*given), **options))
    assert fast.preemptions or policy == "one-at-a-time"


@pytest.mark.parametrize("machines", [{}, {"machines": 2}, {"machines": 2, "decode_machines": 1}])
def test_shortest_job_first_lowers_the_mean_latency(simple, machines):
    """The cells hold one request at a time, and the long answers come first."""
    workload = lab.Workload([Call(0, 4, length) for length in [40] * 4 + [2] * 12])
    usual = lab.simulate(simple, workload, cells=50, **machines)
    shortest = lab.simulate(simple, workload, cells=50, admission=shortest_first, **machines)
    assert shortest.times("latency").mean() < 0.6 * usual.times("latency").mean()
    assert shortest.seconds == pytest.approx(usual.seconds, rel=0.05)


@pytest.mark.parametrize("machines", [{}, {"machines": 2}, {"machines": 2, "decode_machines": 1}])
def test_every_machine_serves_the_urgent_requests_first(simple, machines):
    """The prompts are short, so with a decode machine the queue forms there."""
    workload = lab.Workload([Call(0, 1, 30)] * 8).with_priorities([1] * 4 + [0] * 4)
    assert set(order(lab.simulate(simple, workload, cells=35, **machines), -1)[:4]) == {4, 5, 6, 7}


def test_a_decode_machine_gets_the_priorities(simple):
    workload = lab.Workload([Call(0, 1, 30), Call(20, 1, 30), Call(40, 1, 30)]).with_priorities([1, 1, 0])
    report = lab.simulate(simple, workload, cells=35, machines=2, decode_machines=1)
    assert order(report, 0) == [0, 1, 2] and order(report, -1) == [0, 2, 1]


def test_sliding_windows_leave_room_for_more_cells_if_requests_are_long():
    found = wb.estimate("gemma-3-4b", "l4")
    config = found.steps.config

    def cells(prompt_tokens, steps=found, **options):
        return lab.simulate(steps, lab.Workload([Call(0, prompt_tokens, 2)]), **options).conditions["cells"]

    assert cells(500) == found.steps.cells
    global_share = len(config.global_layers) / config.layers
    kept = global_share + (1 - global_share) * (config.window + SLACK) / 32_000
    assert cells(31_998) == pytest.approx(found.steps.cells / kept, abs=1)
    assert cells(500, cells=cells(31_998)) == cells(31_998)
    with pytest.raises(wb.WorkbenchError, match="cells must be"):
        cells(500, cells=round(found.steps.cells / global_share))
    llama = wb.estimate("llama-3-8b", "h100")
    assert cells(8000, llama) == llama.steps.cells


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
    real = Cells(4000, "index")
    counted = CountingCache(4000)
    lengths = {}
    for _ in range(600):
        seq = int(random.integers(8))
        if seq not in lengths and lengths:
            source = int(random.choice(list(lengths)))
            lengths[seq] = int(random.integers(lengths[source] + 1))
            real.seq_cp(source, seq, 0, lengths[seq])
            counted.fork(source, seq, lengths[seq])
        elif seq in lengths and random.random() < 0.3:
            del lengths[seq]
            real.seq_rm(seq, 0, -1)
            counted.release(seq)
        else:
            positions = lengths.get(seq, 0) + np.arange(random.integers(1, 9))
            lengths[seq] = int(positions[-1]) + 1
            real.append(seq, positions, positions)
            counted.append(seq, len(positions))
        some = list(lengths)[::2]
        assert (counted.free, counted.held_only_by(some)) == (real.free, real.held_only_by(some))
