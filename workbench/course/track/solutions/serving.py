"""Stage 8: continuous batching."""

import numpy as np

from workbench.course.track.given import Pool, Request, Weights
from workbench.course.track.parts import mine

Plan = list[tuple[Request, int]]


def plan(running: list[Request], budget: int) -> Plan:
    chosen = []
    for request in sorted(running, key=lambda request: not request.output):
        rows = min(request.pending, budget)
        if rows:
            chosen.append((request, rows))
        budget -= rows
    return chosen


def run_plan(weights: Weights, pool: Pool, chosen: Plan) -> None:
    tokens = []
    positions = []
    seqs = []
    ready = {}  # the last row of each request that gets a token
    for request, rows in chosen:
        tokens += (request.prompt + request.output)[request.fed : request.fed + rows]
        positions += list(range(request.fed, request.fed + rows))
        seqs += [request.seq] * rows
        request.fed += rows
        if not request.pending:
            ready[request] = len(tokens) - 1
    x = mine.pool_step(weights, pool, tokens, np.array(positions), np.array(seqs))
    if ready:
        scores = mine.logits(weights, x[list(ready.values())])  # (ready, vocab_size)
        for request, row in zip(ready, scores, strict=True):
            request.output.append(int(row.argmax()))


def serve(weights: Weights, pool: Pool, requests: list[Request], budget: int) -> list[Plan]:
    waiting = list(requests)
    running: list[Request] = []
    plans = []
    while waiting or running:
        while waiting and sum(len(r.prompt) + r.count for r in [*running, waiting[0]]) <= pool.size:
            running.append(waiting.pop(0))
        if not running:
            raise ValueError("The next request can never fit in the pool.")
        plans.append(mine.plan(running, budget))
        mine.run_plan(weights, pool, plans[-1])
        for request in [r for r in running if len(r.output) == r.count]:
            mine.remove(pool, request.seq, 0, request.fed)
            running.remove(request)
    return plans
