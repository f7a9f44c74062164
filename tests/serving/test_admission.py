"""Priorities, and a reader's own admission order."""

import pytest

import workbench as wb
from tests.support import tokens


def shortest_first(waiting):
    return sorted(waiting, key=lambda request: request.max_tokens)


def starting_order(scheduler, requests):
    order = {}
    while scheduler.busy:
        order |= dict.fromkeys(requests.index(request) for request, _ in scheduler.step())
    return list(order)


def one_fits_at_a_time(model, **options):
    return wb.Scheduler(wb.Engine(model, context=30), **options)


def test_a_lower_priority_goes_first_and_equals_go_by_arrival(model):
    scheduler = one_fits_at_a_time(model)
    requests = [scheduler.submit(tokens(20, n), 3, priority=priority) for n, priority in enumerate([1, 0, -2.5, 0])]
    assert starting_order(scheduler, requests) == [2, 1, 3, 0]


@pytest.mark.parametrize("share_prefixes", [False, True])
def test_admission_orders_the_queue_again_when_a_request_arrives(model, share_prefixes):
    scheduler = one_fits_at_a_time(model, admission=shortest_first, share_prefixes=share_prefixes)
    requests = [scheduler.submit(tokens(20, n), count, priority=n) for n, count in enumerate([9, 4, 7])]
    scheduler.step()
    requests.append(scheduler.submit(tokens(20, 5), 2))
    assert starting_order(scheduler, requests) == [1, 3, 2, 0]


def test_admission_may_hold_requests_back(engine):
    calls = []

    def two_at_most(waiting):
        calls.append(len(waiting))
        return waiting[: 2 - sum(request.state == "running" for request in requests)]

    scheduler = wb.Scheduler(engine, admission=two_at_most)
    requests = [scheduler.submit(tokens(4, n), 20 + n) for n in range(5)]
    sizes = []
    while scheduler.busy:
        sizes.append(len(scheduler.step()))
    assert max(sizes) == 2 and sizes.count(2) >= 40 and len(calls) < 12
    assert all(request.finish_reason == "length" for request in requests)


def test_the_least_urgent_request_is_preempted(model):
    scheduler = wb.Scheduler(wb.Engine(model, context=40), preempt=True)
    early = scheduler.submit(tokens(10), 25, priority=1)
    scheduler.step()
    urgent = scheduler.submit(tokens(10, 1), 25)
    scheduler.run()
    assert (urgent.preemptions, early.preemptions) == (0, 1) and urgent.token_times[-1] < early.token_times[-1]
    assert early.tokens == list(wb.Generation(wb.Engine(model), early.prompt, wb.SamplingParams(25)))


@pytest.mark.parametrize(
    ("admission", "cause"),
    [
        (lambda waiting: waiting.sort(key=id), "must return waiting requests.*None"),
        (lambda waiting: waiting * 2, "at most once"),
        (lambda waiting: [0], "must return waiting requests"),
        (lambda waiting: waiting[0], "must return waiting requests"),
        (lambda waiting: [], "Nothing is running"),
    ],
)
def test_a_faulty_admission_is_named_and_loses_no_request(engine, admission, cause):
    orders = [admission, list]
    scheduler = wb.Scheduler(engine, admission=lambda waiting: orders[0](waiting))
    request = scheduler.submit([1, 2], 3)
    with pytest.raises(wb.WorkbenchError, match=cause):
        scheduler.run()
    del orders[0]
    scheduler.run()
    assert len(request.tokens) == 3
