"""The search for a rate that holds, on queues whose limits are known from theory."""

import math
from functools import partial

import numpy as np
import pytest

import workbench as wb
from workbench import lab
from workbench.traffic import capacity as searching
from workbench.traffic.driver import Report, Served
from workbench.traffic.steady_state import judge


def queue(workload, origin="estimated", seconds=0.1):
    """One request at a time, each for a constant time: M/D/1, which saturates at 10 requests a second."""
    free = 0.0
    requests = []
    for call in workload.calls:
        free = max(free, call.second) + seconds
        requests.append(Served(call.second, np.array([free])))
    return Report(requests, workload.rate, origin)


def erlangs_limit(wait, share):
    """The rate at which this share of an M/D/1 queue's requests waits at most `wait` service times."""
    from scipy.optimize import brentq

    def within(load):
        terms = (
            (load * (k - wait)) ** k / math.factorial(k) * math.exp(load * (wait - k)) for k in range(int(wait) + 1)
        )
        return (1 - load) * sum(terms) - share

    return 10 * brentq(within, 0.01, 0.999)


@pytest.mark.parametrize(("requests", "seed", "wait"), [(2, 0, 4), (500, 2, 1.5)])
def test_the_rate_is_the_one_of_queueing_theory_from_any_number_of_requests(requests, seed, wait):
    targets = lab.Targets(ttft=0.1 * (wait + 1))
    found = lab.capacity(lab.sweep_rates(queue, lab.Workload.random(requests, seed=seed), targets), targets)
    right = erlangs_limit(wait, 0.9)
    assert found.settled and found.rate == pytest.approx(right, rel=0.1) and found.low <= right <= found.high


def test_a_rate_whose_backlog_grows_fails_though_every_request_meets_the_targets():
    targets = lab.Targets(ttft=3600)
    overloaded = queue(lab.Workload.random(5000, 10.5))
    assert overloaded.meets(targets) and judge(overloaded, targets).text == "backlog grows"
    assert 9 <= lab.highest_rate(lab.sweep_rates(queue, lab.Workload.random(50), targets), targets) <= 10


def test_bursts_are_no_growing_backlog():
    reports = [queue(lab.Workload.random(5000, 7, burstiness=0.05, seed=seed)) for seed in range(4)]
    assert all(judge(report, lab.Targets(ttft=3600)).passes for report in reports)


def test_an_easy_start_does_not_make_up_for_the_steady_state():
    waits = [2.0 if 200 <= place < 900 and place % 8 == 0 else 0.1 for place in range(1000)]
    report = Report([Served(5.0 * place, np.array([5.0 * place + wait])) for place, wait in enumerate(waits)], 0.2)
    assert report.meets(lab.Targets(ttft=1)) and not judge(report, lab.Targets(ttft=1)).passes


def test_a_test_that_never_fills_the_batch_gives_no_rate():
    def roomy(workload):
        times = np.array([0.01, 0.02, 1])
        return Report([Served(call.second, call.second + times) for call in workload.calls], workload.rate)

    targets = lab.Targets(ttft=1)
    assert lab.highest_rate(lab.sweep_rates(roomy, lab.Workload.random(100), targets), targets) is None


@pytest.mark.parametrize(("requests", "has_rate"), [(10, False), (50, False), (300, True)])
def test_a_real_engine_gets_only_the_requests_that_it_was_given(requests, has_rate):
    targets = lab.Targets(ttft=0.5)
    found = lab.capacity(
        lab.sweep_rates(partial(queue, origin="measured"), lab.Workload.random(requests), targets), targets
    )
    assert found.requests == requests and not found.settled and (found.rate is not None) == has_rate
    assert not has_rate or found.rate == found.low < erlangs_limit(4, 0.9) < found.high


def test_the_search_ends_when_its_time_is_spent(monkeypatch):
    lengths = []

    def slow(workload):
        lengths.append(len(workload))
        return queue(workload)

    monkeypatch.setattr(searching, "monotonic", lambda: sum(lengths) / 100)  # a request takes 10 ms to simulate
    targets = lab.Targets(ttft=0.5)
    found = lab.capacity(lab.sweep_rates(slow, lab.Workload.random(50), targets, seconds=60), targets)
    assert sum(lengths) / 100 > 30 and sum(lengths[:-1]) / 100 <= 60 and found.rate and not found.settled


def test_targets_that_no_rate_meets_give_none():
    targets = lab.Targets(ttft=0.01)
    assert lab.highest_rate(lab.sweep_rates(queue, lab.Workload.random(50), targets, requests=300), targets) is None


def test_a_trace_may_start_with_a_crowd():
    calls = [call._replace(second=max(call.second - 90, 0)) for call in lab.Workload.random(1000).calls]
    targets = lab.Targets(ttft=20)
    assert 7 < lab.highest_rate(lab.sweep_rates(queue, lab.Workload(calls), targets), targets) < 10.5


@pytest.mark.slow
def test_a_rate_for_long_prompts_holds_for_other_requests():
    serve = partial(lab.simulate, wb.estimate("llama-3-8b", "h100"))
    targets = lab.Targets(1, 0.1)
    rate = lab.highest_rate(lab.sweep_rates(serve, lab.Workload.random(500, 1, 2000, 20), targets), targets)
    others = lab.Workload.random(5000, 1, 2000, 20, seed=1)
    assert serve(others.at_rate(rate / 1.1)).meets(targets) and not serve(others.at_rate(rate / 0.9)).meets(targets)


def test_a_lucky_short_test_near_saturation_does_not_count():
    """Of 5,000 of these requests, 94% meet the targets at 7 a second, and 70% at 8."""
    targets = lab.Targets(ttft=1, tpot=0.1)
    workload = lab.Workload.random(500, prompt_tokens=2000, answer_tokens=20)
    reports = [lab.simulate(wb.estimate("llama-3-8b", "h100"), workload.at_rate(rate)) for rate in (7, 8, 9)]
    assert reports[1].meets(targets) and lab.highest_rate(reports, targets) == 7
