"""The checkers of stage 8."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.lab.exercises.judge import Wrong
from workbench.lab.track.checkers.cache import no_more_work
from workbench.lab.track.checkers.cells import empty_pool
from workbench.lab.track.checkers.compare import (
    Case,
    Checker,
    Facts,
    Function,
    Trial,
)
from workbench.lab.track.checkers.inputs import some_tokens, tiny_weights
from workbench.lab.track.given import Pool, Request, Weights
from workbench.lab.track.parts import mine


def _pairs(chosen: Any) -> Any:
    return None if chosen is None else [(request.seq, rows) for request, rows in chosen]


def _progress(requests: list[Request]) -> Facts:
    return {
        f"the {name} of request {r.seq}": getattr(r, name) for r in requests for name in ("fed", "output", "prompt")
    }


def _request(seq: int, length: int, count: int = 3) -> Request:
    return Request(seq, some_tokens(length, seed=seq), count)


def _decoding(seq: int) -> Request:
    return replace(_request(seq, 2), fed=2, output=[5])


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


def _handing_out(order: Function) -> Function:
    def slip(running: list[Request], budget: int) -> list[tuple[Request, int]]:
        ordered = sorted(running, key=order)
        ends = np.minimum(np.cumsum([request.pending for request in ordered]), budget)
        return [pair for pair in zip(ordered, np.diff(ends, prepend=0).tolist(), strict=True) if pair[1]]

    return slip


def _planned_steps() -> Iterator[Case]:
    """Each is a list of steps, of which the last is the answer's: (request, rows)."""
    for lengths, steps in [
        ([2], [[(0, 2)]]),
        ([3], [[(0, 2)]]),
        ([2], [[(0, 2)], [(0, 1)]]),
        ([2, 4, 3, 5], [[(0, 2), (1, 2)], [(0, 1), (1, 2), (3, 2), (2, 3)]]),
    ]:
        pool = empty_pool(16)
        requests = [_request(seq, length) for seq, length in enumerate(lengths)]
        *earlier, last = ([(requests[seq], rows) for seq, rows in step] for step in steps)
        with mine.replaced({}):
            for chosen in earlier:
                mine.run_plan(tiny_weights(), pool, chosen)
        yield {"weights": tiny_weights(), "pool": pool, "chosen": last}


def _after_a_plan(_result: Any, case: Case) -> Facts:
    pool = case["pool"]
    requests = [request for request, _ in case["chosen"]]
    held = {r.seq: [(pool.positions[cell], pool.tokens[cell]) for cell in pool.index[r.seq]] for r in requests}
    return {"each sequence's (position, token) in the pool": held} | _progress(requests)


def _one_product(got: Trial, expected: Trial) -> str:
    output = tiny_weights().output
    if len(got.rows_by(output)) > len(expected.rows_by(output)):
        return (
            no_more_work(got, expected) or "the output matrix was read too often. Call mine.logits once, or not at all."
        )
    return no_more_work(got, expected)


def _workloads() -> Iterator[Case]:
    for size, budget, shapes in [
        (8, 4, [(2, 2)]),
        (8, 4, [(2, 2), (2, 2)]),
        (6, 4, [(2, 2), (2, 2)]),
        (11, 4, [(2, 1), (2, 4), (2, 2)]),
        (16, 3, [(5, 3), (2, 5), (7, 2), (1, 1), (3, 4)]),
    ]:
        requests = [_request(seq, *shape) for seq, shape in enumerate(shapes)]
        yield {"weights": tiny_weights(), "pool": empty_pool(size), "requests": requests, "budget": budget}


def _serve(function: Function, weights: Weights, pool: Pool, requests: list[Request], budget: int) -> Any:
    given = list(requests)
    plans = function(weights, pool, given, budget)
    if given != requests:
        raise Wrong("The list `requests` was changed, and the caller needs it to read the answers. Work on a copy.")
    return plans


def _served(plans: Any, case: Case) -> Facts:
    steps = {"the steps, as (seq, rows),": None if plans is None else list(map(_pairs, plans))}
    return _progress(case["requests"]) | steps | {"the number of free cells at the end": len(case["pool"].free)}


def _in_batches(most: int | None) -> Function:
    def slip(weights: Weights, pool: Pool, requests: list[Request], budget: int) -> Any:
        plans = []
        while requests:
            fitting = np.cumsum([len(r.prompt) + r.count for r in requests[:most]]) <= pool.size
            plans += mine.serve(weights, pool, requests[: fitting.sum()], budget)
            requests = requests[fitting.sum() :]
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
        facts=lambda chosen, case: (
            {"the plan, as (seq, rows),": _pairs(chosen)}
            | _progress(sorted(case["running"], key=lambda request: request.seq))
        ),
    ),
    Checker("run_plan", _planned_steps, facts=_after_a_plan, work=_one_product),
    Checker(
        "serve",
        _workloads,
        slips={
            "That serves one request at a time.": _in_batches(1),
            "That is static batching. Admit a request as soon as there is room, not when all have ended.": _in_batches(
                None
            ),
        },
        facts=_served,
        work=no_more_work,
        drive=_serve,
    ),
]
