"""The checkers of stage 8."""

from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from workbench.course.exercises.judge import Wrong
from workbench.course.track.checkers.cache import no_more_work
from workbench.course.track.checkers.cells import check_form, empty_pool
from workbench.course.track.checkers.compare import (
    Case,
    Checker,
    Facts,
    Function,
    Trial,
)
from workbench.course.track.checkers.inputs import draws, some_tokens, tiny_weights
from workbench.course.track.given import Pool, Request, Weights
from workbench.course.track.parts import mine


def _pairs(chosen: Any, name: str = "The result") -> list[tuple[int, int]]:
    """A plan as (seq, rows), which is shorter to print."""
    if not isinstance(chosen, list):
        raise Wrong(f"{name} should be a plan, a list of (request, rows), but it is {chosen!r:.100}.")
    for pair in chosen:
        match pair:
            case [Request(), Integral()]:
                continue
            case [Integral(), Integral()]:
                advice = "Give the request itself, and not its seq or its place in the list."
            case _:
                advice = "The request comes first, and then its number of rows."
        raise Wrong(f"{name} should be a list of (request, rows), but it holds {pair!r:.100}. {advice}")
    return [(request.seq, rows) for request, rows in chosen]


def _progress(requests: list[Request]) -> Facts:
    return {
        f"the {name} of request {r.seq}": getattr(r, name)
        for r in requests
        for name in ("fed", "output", "prompt", "count")
    }


def _request(seq: int, length: int, count: int = 3) -> Request:
    return Request(seq, some_tokens(length, seed=seq), count)


def _decoding(seq: int) -> Request:
    return replace(_request(seq, 2), fed=2, output=[5])


def _requests_under_way(random: np.random.Generator) -> list[Request]:
    """Some are new, some are partway through their prompts, and some decode. Their numbers are in no order."""
    requests = [_request(seq, int(random.integers(1, 7)), 5) for seq in random.permutation(9)[:5].tolist()]
    for request in requests:
        request.fed = int(random.integers(len(request.prompt) + 3))
        request.output = some_tokens(
            max(request.fed + 1 - len(request.prompt), 0) * (request.fed >= len(request.prompt))
        )
    return requests


def _queues() -> Iterator[Case]:
    for running, budget in [
        ([_request(0, 2)], 4),
        ([_request(0, 5)], 4),
        ([_request(0, 5), _decoding(1)], 4),
        ([_request(0, 4), _request(1, 2)], 4),
        ([_request(0, 1), _decoding(1), _decoding(2)], 1),
        ([replace(_request(0, 6), fed=4), _request(1, 6), _decoding(2), _request(3, 1)], 6),
    ]:
        yield {"running": running, "budget": budget}
    for random in draws(12):
        yield {"running": _requests_under_way(random), "budget": int(random.integers(1, 12))}


def _planning(function: Function, running: list[Request], budget: int) -> Any:
    given = list(running)
    chosen = function(given, budget)
    if set(given) != set(running):
        raise Wrong("Requests were taken out of the list `running`, and the caller still needs them. Work on a copy.")
    if any(request not in running for request, _ in (chosen if _pairs(chosen) else [])):
        raise Wrong("The plan holds a copy of a request. It must hold the request itself, which the step will change.")
    return chosen


def _handing_out(order: Function) -> Function:
    def slip(running: list[Request], budget: int) -> list[tuple[Request, int]]:
        ordered = sorted(running, key=order)
        ends = np.minimum(np.cumsum([request.pending for request in ordered]), budget)
        return [pair for pair in zip(ordered, np.diff(ends, prepend=0).tolist(), strict=True) if pair[1]]

    return slip


def _planned_steps() -> Iterator[Case]:
    """Yield the cases for `run_plan`. Each has some steps of (request, rows), and the answer runs the last one."""
    for lengths, steps in [
        ([2], [[(0, 2)]]),
        ([3], [[(0, 2)]]),
        ([2], [[(0, 2)], [(0, 1)]]),
        ([5], [[(0, 2)], [(0, 1)]]),
        ([2, 2], [[(1, 2)], [(1, 1)], [(1, 1), (0, 2)]]),
        ([2, 4, 3, 5], [[(0, 2), (1, 2)], [(0, 1), (1, 2), (3, 2), (2, 3)]]),
    ]:
        pool = empty_pool(16)
        requests = [_request(place * 3 % 5, length, 4) for place, length in enumerate(lengths)]
        *earlier, last = ([(requests[place], rows) for place, rows in step] for step in steps)
        with mine.replaced({}):
            for chosen in earlier:
                mine.run_plan(tiny_weights(), pool, chosen)
        yield {"weights": tiny_weights(), "pool": pool, "chosen": last}


def _running_a_plan(function: Function, weights: Weights, pool: Pool, chosen: list[tuple[Request, int]]) -> None:
    given = list(chosen)
    function(weights, pool, given)
    if given != chosen:
        raise Wrong("The list `chosen` was changed, and the caller still needs it. Work on a copy.")


def _after_a_plan(_result: Any, case: Case) -> Facts:
    pool = case["pool"]
    check_form(pool)
    requests = [request for request, _ in case["chosen"]]
    held = {r.seq: [(pool.positions[cell], pool.tokens[cell]) for cell in pool.index[r.seq]] for r in requests}
    return {"each sequence's (position, token) in the pool": held} | _progress(requests)


def _one_product(got: Trial, expected: Trial) -> str:
    calls = got.rows_by(tiny_weights().output)
    if found := no_more_work(got, expected):
        return found
    if calls and not expected.logit_rows:
        return "it calls mine.logits with no rows. Skip that call in a step in which no request gets a token."
    if len(calls) > 1:
        return (
            f"it calls mine.logits {len(calls)} times, and each reads the output matrix. Give all the rows to one call."
        )
    return ""


def _workloads() -> Iterator[Case]:
    for size, budget, shapes in [
        (8, 4, [(2, 2)]),
        (8, 4, [(2, 2), (2, 2)]),
        (6, 4, [(2, 2), (2, 2)]),
        (11, 4, [(2, 1), (2, 4), (2, 2)]),
        (9, 4, [(2, 3), (3, 2), (1, 1)]),  # the third would fit while the second has to wait
        (16, 3, [(5, 3), (2, 5), (7, 2), (1, 1), (3, 4)]),
    ]:
        requests = [_request(seq, *shape) for seq, shape in enumerate(shapes)]
        yield {"weights": tiny_weights(), "pool": empty_pool(size), "requests": requests, "budget": budget}
    for random in draws(3):
        requests = [_request(seq, *random.integers(1, [6, 4]).tolist()) for seq in random.permutation(9)[:6].tolist()]
        size, budget = random.integers([10, 2], [18, 9]).tolist()
        yield {"weights": tiny_weights(), "pool": empty_pool(size), "requests": requests, "budget": budget}


def _serve(function: Function, weights: Weights, pool: Pool, requests: list[Request], budget: int) -> Any:
    given = list(requests)
    plans = function(weights, pool, given, budget)
    if given != requests:
        raise Wrong("The list `requests` was changed, and the caller needs it to read the answers. Work on a copy.")
    return plans


def _refuse_overbooking(plans: list[Any], size: int) -> None:
    in_step = [{request for request, _ in chosen} for chosen in plans]
    for step in range(len(plans)):
        running = set().union(*in_step[: step + 1]) & set().union(*in_step[step:])
        if (cells := sum(map(_cells_of, running))) > size:
            raise Wrong(
                f"The requests {sorted(request.seq for request in running)} ran together. They reserve {cells} cells, "
                f"and the pool has {size}. Each reserves len(prompt) + count, even while it uses fewer."
            )


def _served(plans: Any, case: Case) -> Facts:
    if not isinstance(plans, list):
        raise Wrong(f"It should return the list of all the plans, but it returned {plans!r:.100}.")
    check_form(case["pool"])
    steps = {"the list of plans, as (seq, rows),": [_pairs(chosen, "Each entry of the result") for chosen in plans]}
    for request in (request for request in case["requests"] if len(request.output) > request.count):
        raise Wrong(
            f"Request {request.seq} ran on after it had its {request.count} tokens. Each finished request must leave "
            "in the same step. A loop over a list skips an entry if it removes from that list."
        )
    _refuse_overbooking(plans, case["pool"].size)
    return _progress(case["requests"]) | steps | {"the number of free cells at the end": len(case["pool"].free)}


def _admitting(admit: Function) -> Function:
    """A slip of `serve`. `admit(waiting, the cells that running requests leave)` gives those that start in a step."""

    def slip(weights: Weights, pool: Pool, requests: list[Request], budget: int) -> Any:
        waiting = list(requests)
        running: list[Request] = []
        plans = []
        while waiting or running:
            running += admit(waiting, pool.size - sum(map(_cells_of, running)))
            waiting = [request for request in waiting if request not in running]
            plans.append(mine.plan(running, budget))
            mine.run_plan(weights, pool, plans[-1])
            for request in [r for r in running if len(r.output) == r.count]:
                mine.remove(pool, request.seq, 0, request.fed)
                running.remove(request)
        return plans

    return slip


def _cells_of(request: Request) -> int:
    return len(request.prompt) + request.count


def _all_that_fit(waiting: list[Request], cells: int) -> Iterator[Request]:
    for request in waiting:
        if _cells_of(request) <= cells:
            cells -= _cells_of(request)
            yield request


def _first_that_fit(waiting: list[Request], cells: int) -> list[Request]:
    return waiting[: (np.cumsum(list(map(_cells_of, waiting))) <= cells).sum()]


def _in_batches(most: int | None) -> Function:
    def slip(weights: Weights, pool: Pool, requests: list[Request], budget: int) -> Any:
        plans = []
        while requests:
            batch = _first_that_fit(requests[:most], pool.size)
            plans += mine.serve(weights, pool, batch, budget)
            requests = requests[len(batch) :]
        return plans

    return slip


CHECKERS = [
    Checker(
        "plan",
        _queues,
        slips={
            "Decoding requests go first, or a long prompt stalls them.": _handing_out(lambda _: 0),
            "Keep the order of `running` among the prompts.": _handing_out(lambda r: (not r.output, r.pending)),
            "A prompt with one token left is not decoding yet: look at `output`.": _handing_out(
                lambda r: r.pending > 1
            ),
        },
        facts=lambda chosen, case: {"the plan, as (seq, rows),": _pairs(chosen)} | _progress(case["running"]),
        drive=_planning,
    ),
    Checker("run_plan", _planned_steps, facts=_after_a_plan, work=_one_product, drive=_running_a_plan),
    Checker(
        "serve",
        _workloads,
        slips={
            "That serves one request at a time.": _in_batches(1),
            "A request went past one that did not fit. Stop admitting there, or a long request could wait for ever.": (
                _admitting(_all_that_fit)
            ),
            "That admits one request in a step. Admit as many as fit.": _admitting(
                lambda waiting, cells: _first_that_fit(waiting[:1], cells)
            ),
            "A request that fills the pool exactly fits too.": _admitting(
                lambda waiting, cells: _first_that_fit(waiting, cells - 1)
            ),
            "That is static batching. Admit a request as soon as there is room, not when all have ended.": _in_batches(
                None
            ),
        },
        facts=_served,
        work=no_more_work,
        drive=_serve,
    ),
]
