# Written by check(), and again each time that this part passes. Checksum: 6d498215
from workbench.lab import check, mine


def serve(weights, pool, requests, budget):
    waiting = list(requests)
    running = []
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
