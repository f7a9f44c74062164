"""Scheduling policies: which running requests get how many rows in the next step.

A policy takes the running requests, in the order in which they started, and the token budget, which is the most rows
that a step may have (vLLM's max_num_batched_tokens). It returns (request, rows) pairs.
"""

from collections.abc import Callable, Iterable

from workbench.serving.request import Request

Plan = list[tuple[Request, int]]
Policy = Callable[[list[Request], int], Plan]


def in_order(requests: Iterable[Request], budget: int) -> Plan:
    """Give each request a row for each of its pending tokens, until the token budget is spent."""
    plan = []
    for request in requests:
        if rows := min(request.pending, budget):
            plan.append((request, rows))
            budget -= rows
    return plan


def one_at_a_time(running: list[Request], budget: int) -> Plan:
    """The oldest request has the engine to itself."""
    return in_order(running[:1], budget)


def prefill_first(running: list[Request], budget: int) -> Plan:
    """Requests decode together, but only while no prompt waits."""
    return in_order([request for request in running if not request.decoding] or running, budget)


def chunked(running: list[Request], budget: int) -> Plan:
    """Every decoding request gets its row. Prompts get what is left, a chunk at a time."""
    return in_order(sorted(running, key=lambda request: not request.decoding), budget)


POLICIES: dict[str, Policy] = {"one-at-a-time": one_at_a_time, "prefill-first": prefill_first, "chunked": chunked}
