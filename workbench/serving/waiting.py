"""The requests that have not started, in the order in which the scheduler tries to admit them.

A step pays only for the requests that it could admit, however long the queue is.
"""

import heapq
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from workbench.errors import WorkbenchError
from workbench.serving.request import Request

Admission = Callable[[list[Request]], Iterable[Request]]
Entry = tuple[tuple[float, int], Request]  # the lowest key goes first


_key = attrgetter("priority", "_number")


class WaitingQueue:
    """A heap by priority and then by arrival, unless a reader's `admission` function sets the order.

    With prefix sharing, a request can also be *parked*: it steps aside until a running request, its *leader*, has
    computed the prefix that the two share.
    """

    def __init__(self, admission: Admission | None = None) -> None:
        self._admission = admission
        self._requests: set[Request] = set()
        self._ready: list[Entry] = []  # a heap
        self._parked: dict[Request, list[tuple[int, Entry]]] = {}  # for each leader, a heap by the prefix's length
        self._must_ask = False  # whether something has happened since `admission` was last called
        self._left_out = False  # whether that call left some requests out

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request: Request) -> bool:
        return request in self._requests

    def add(self, request: Request) -> None:
        """Queue a request. One that was preempted gets its old place."""
        self._requests.add(request)
        if not self._admission:  # otherwise `first` asks for the new order, whose ranks could equal this key
            heapq.heappush(self._ready, (_key(request), request))
        self._must_ask = True

    def remove(self, request: Request) -> None:
        """Take out a request that starts or is cancelled. Its entry in a heap is dropped when it comes to the top."""
        self._requests.remove(request)
        self._drop_stale()  # at once, if it was the first: it may come back after a preemption
        self._must_ask |= self._left_out

    def reconsider(self) -> None:
        """Note that a running request has ended, after which `admission` may want another order."""
        self._must_ask = True

    def first(self) -> Request | None:
        """Return the request to admit next, if any is ready."""
        if self._admission and self._must_ask and self._requests:
            self._reorder(self._admission(sorted(self._requests, key=_key)))
        self._drop_stale()
        return self._ready[0][1] if self._ready else None

    def _drop_stale(self) -> None:
        while self._ready and self._ready[0][1] not in self:
            heapq.heappop(self._ready)

    def _reorder(self, order: Any) -> None:
        requests: list[Any] = list(order) if isinstance(order, Iterable) else [None]
        if set(map(type, requests)) - {Request} or len(self._requests.intersection(requests)) < len(requests):
            raise WorkbenchError(
                f"admission must return waiting requests, each at most once, not {order!r:.60}. "
                "An example is sorted(waiting, key=lambda request: request.max_tokens)."
            )
        self._ready = [((0, rank), request) for rank, request in enumerate(requests)]  # a sorted list is a heap
        self._parked = {}
        self._left_out = len(requests) < len(self)
        self._must_ask = False

    def park_first(self, leader: Request, length: int) -> None:
        """Set the first request aside until `leader` has `length` tokens in the cache, or has stopped running."""
        heapq.heappush(self._parked.setdefault(leader, []), (length, heapq.heappop(self._ready)))

    def wake(self) -> None:
        """Put the parked requests whose wait is over back in their places."""
        for leader, parked in list(self._parked.items()):
            while parked and (parked[0][0] <= leader.computed or leader.state != "running"):
                heapq.heappush(self._ready, heapq.heappop(parked)[1])
            if not parked:
                del self._parked[leader]
