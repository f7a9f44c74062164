"""Workloads, and the figures of a load test."""

import math

import numpy as np
import pytest

import workbench as wb
from workbench import lab
from workbench.traffic.driver import Report, Served, percent
from workbench.traffic.workloads import Call


def report(*requests, rate=1.0):
    return Report([Served(arrival, np.array(times, float)) for arrival, times in requests], rate)


def test_the_definitions_are_vllms():
    found = report((1, [3, 4, 8]), (2, [2.5]), (3, [4, 4.5]))
    assert found.times("ttft").tolist() == [2, 0.5, 1]
    assert found.times("tpot").tolist() == [2.5, 0.5]
    assert found.times("itl").tolist() == [1, 4, 0.5]
    assert found.times("latency").tolist() == [7, 0.5, 1.5]
    assert found.throughput == 6 / 7
    assert found.goodput(lab.Targets(ttft=2, tpot=1)) == pytest.approx(2 / 7)
    assert found.goodput(lab.Targets(ttft=1, latency=1)) == pytest.approx(1 / 7)
    assert found.meets(lab.Targets(tpot=1, share=0.6)) and not found.meets(lab.Targets(tpot=1))


def test_an_arrival_does_not_wait_for_the_step_that_is_under_way(engine, monkeypatch):
    monkeypatch.setattr(engine, "clock", lambda: float(engine.steps))  # every step takes a second
    workload = lab.Workload([Call(0, 4, 3), Call(0.25, 4, 2), Call(100, 4, 1)])
    served = lab.serve(engine, workload).requests
    assert [request.token_times.tolist() for request in served] == [[1, 2, 3], [2, 3], [101]]
    assert [request.ttft for request in served] == [1, 1.75, 1]
    assert engine.cache.free == engine.context


@pytest.mark.parametrize("burstiness", [0.25, 1, 4])
def test_gaps_are_gamma_distributed(burstiness):
    workload = lab.Workload.random(20_000, 5, 100, 10, burstiness=burstiness)
    gaps = np.diff([call.second for call in workload.calls])
    assert gaps.mean() == pytest.approx(0.2) and gaps.std() == pytest.approx(0.2 / math.sqrt(burstiness), rel=0.05)
    assert np.mean([call.prompt_tokens for call in workload.calls]) == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize("length", [1, 0.5])
def test_prompts_share_exactly_their_equal_blocks(length):
    calls = [Call(0, 40, 1, (7, 8, 9)), Call(1, 36, 1, (7, 8, 5)), Call(2, 20, 1, (7, 3)), Call(3, 20, 1)]
    workload = lab.Workload(calls, 16).scaled(length=length, time=3)
    first, *others = workload.prompts(500)
    assert [len(prompt) / length for prompt in (first, *others)] == [40, 36, 20, 20]
    common = [next(i for i, (a, b) in enumerate(zip(first, other, strict=False)) if a != b) for other in others]
    assert common == [32 * length, 16 * length, 0] and workload.rate == pytest.approx(1 / 3)


def test_a_share_is_met_exactly_and_limits_are_stated_as_given():
    found = report((0, [9]), *[(second, [second + 1]) for second in range(999)])
    assert found.meets(lab.Targets(ttft=1, share=99.9 / 100)) and not found.meets(lab.Targets(ttft=1, share=0.9991))
    assert (
        lab.Targets(1.125, 0.03333, 1234.567).text == "TTFT ≤ 1,125 ms and TPOT ≤ 33.33 ms and latency ≤ 1,234,567 ms"
    )
    assert [percent(share) for share in (0.999, 0.99999, 0.29, 1)] == ["99.9%", "99.99%", "29%", "100%"]


def test_a_longer_workload_keeps_the_changes_to_the_shorter():
    def changed(requests):
        return lab.Workload.random(requests, 1, 50, 20, prefix_tokens=8, prefixes=3, seed=4).scaled(2).asking(44)

    assert changed(5).extended(200) == changed(200)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda engine: lab.serve(engine, lab.Workload.random(3, 1, 900)), "Scale the workload's lengths down"),
        (lambda engine: lab.serve(engine, [1]), "takes a workload"),
        (lambda engine: lab.simulate(engine, lab.Workload.random(3)), "what wb.calibrate or wb.estimate returns"),
        (lambda _: lab.Workload.random(3, 0), "The rate must be"),
        (lambda _: lab.Targets(ttft=-1), "limit on ttft"),
        (lambda _: lab.Workload.random(3).scaled(time=0).at_rate(2), "arrive at once"),
        (lambda _: lab.Workload([]), "at least one request"),
        (lambda _: lab.Workload([(0, 1, 1)]), "no list of requests"),
        (lambda _: lab.Workload.random(3).prompts("many"), "vocab_size"),
        (lambda _: lab.Targets(ttft=10**400), "limit on ttft"),
        (lambda _: report((0, [1])).goodput(1.0), "must be a lab.Targets"),
        (lambda _: report((0, [1])).meets(None), "must be a lab.Targets"),
        (lambda _: report((0, [1])).times(["ttft"]), "must be one of"),
        (lambda _: lab.load_rows([1], lab.Targets(1)), "Each report"),
        (lambda _: lab.highest_rate(None, lab.Targets(1)), "Each report"),
        (lambda _: lab.read_trace(None), "must be a path"),
        (lambda engine: lab.sweep_rates(engine, lab.Workload.random(3), lab.Targets(1)), "takes a function"),
        (lambda _: lab.sweep_rates(len, lab.Workload.random(3), lab.Targets(1)), "What the function returns"),
        (lambda engine: lab.serve(engine, lab.Workload.random(3), preempt="no"), "True or False"),
        (lambda engine: wb.Scheduler(engine, share_prefixes="False"), "True or False"),
        (lambda engine: wb.Scheduler(engine).submit([1], 2, arrival=99.0), "once it has arrived"),
        (lambda engine: wb.Scheduler(engine).cancel(0), "what submit returned"),
        (lambda engine: lab.play(engine, [], "chunked", 8), "at least one lab.Arrival"),
        (lambda engine: lab.play(engine, [lab.Arrival("0", [1], 2)], "chunked", 8), "second"),
        (lambda _: lab.play(None, [lab.Arrival(0, [1], 2)], "chunked", 8), "The engine must be"),
        (lambda _: wb.estimate("tiny", "m4").steps.seconds_of([1, 2]), "A step is a list"),
        (lambda _: wb.estimate("tiny", None), "must be one of"),
    ],
)
def test_bad_input_is_named(engine, call, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        call(engine)
