"""One worker of a cluster: an engine, its scheduler, and a thread that runs their steps. Dask holds it as an actor.

All workers are alike. A job that names a decode worker is handed to that worker after its first token, together with
its exported sequence. Any other job stays here to its end.
"""

import pickle
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from workbench.engine.engine import Engine
from workbench.errors import first_line
from workbench.measure.engine_arms import conditions
from workbench.serving import handovers
from workbench.serving.request import Handover, Request
from workbench.serving.scheduler import Scheduler
from workbench.sources.loader import load


@dataclass(frozen=True)
class Job:
    """One attempt at a request. `options` are the arguments of `Scheduler.submit`, pickled.

    So the caller cannot change them later, and a worker that cannot load them fails only this request.
    """

    number: int
    options: bytes
    decode_on: int | None = None  # the place of another worker in the cluster


class Ending(NamedTuple):
    finish_reason: str
    text: str = ""
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    error: str | None = None


class News(NamedTuple):
    """What has happened to a job. In a worker, `second` is on its own clock; `exchange` turns it into an age."""

    job: int
    second: float
    tokens: dict[int, int]  # by their places in the answer
    length: int = 0  # of the answer so far
    ending: Ending | None = None
    transfer: tuple[int, float] | None = None  # the bytes and the seconds of its handover
    undelivered: str | None = None  # why its decode worker did not take it over


class Worker:
    def __init__(self, source: Any, weight_type: str | None, engine: dict[str, Any], scheduler: dict[str, Any]) -> None:
        self._engine = Engine(load(source, weight_type), **engine)
        self._engine.decode(0)  # these lines load the kernels and hash the weights, so that no request waits for that
        self._engine.export()
        self._engine.reset()
        self._scheduler = Scheduler(self._engine, **scheduler)
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[News] = queue.SimpleQueue()
        self._jobs: dict[Request, Job] = {}
        self._peers: list[Any] = []
        self._failure: Exception | None = None
        self._senders: list[ThreadPoolExecutor] = []
        threading.Thread(target=self._run, daemon=True).start()

    # Dask calls these, in a thread of its own.

    def join(self, peers: list[Any], timeout: float) -> dict[str, Any]:
        """Take the actors of all workers. Returns what runs here, as the conditions of a result."""
        self._peers = [peer.take_over for peer in peers]  # an actor binds itself to the worker that first uses it
        self._senders = [ThreadPoolExecutor(1) for _ in peers]  # a transfer holds up no step, and no other peer
        self._timeout = timeout
        return conditions(self._engine) | {
            "cells": self._engine.context,
            "vocab_size": self._engine.model.config.vocab_size,
        }

    def exchange(self, jobs: list[Job], cancelled: list[int]) -> list[News]:
        """Take new jobs, and return the news. Machines' clocks differ, so each piece says how long ago it happened."""
        if self._failure:
            raise self._failure
        for job in jobs:
            self._inbox.put(partial(self._submit, job))
        if cancelled:
            self._inbox.put(partial(self._cancel, set(cancelled)))
        pieces = [self._news.get() for _ in range(self._news.qsize())]
        now = time.perf_counter()
        return [news._replace(second=now - news.second) for news in pieces]

    def take_over(self, job: Job, handover: Handover) -> None:
        checked = handover._replace(data=handovers.read(self._engine, handover))
        self._inbox.put(partial(self._submit, job, checked))

    def stop(self) -> None:
        self._inbox.put(None)
        for sender in self._senders:
            sender.shutdown(wait=False, cancel_futures=True)

    # In the engine's thread

    def _run(self) -> None:
        try:
            while True:
                for _ in range(self._inbox.qsize() if self._scheduler.busy else 1):
                    if (task := self._inbox.get()) is None:
                        del self._engine, self._scheduler, self._peers  # Dask may keep this object for longer
                        return
                    task()
                for request, _ in self._scheduler.step():
                    self._report(request)
        except Exception as error:  # a fault of the engine itself. The cluster takes this worker for dead.
            self._failure = error

    def _submit(self, job: Job, handover: Handover | None = None) -> None:
        try:
            request = self._scheduler.submit(**pickle.loads(job.options), handover=handover)
        except Exception as error:
            self._news.put(News(job.number, time.perf_counter(), {}, ending=Ending("error", error=first_line(error))))
        else:
            request.take_output()  # the prefill worker has reported the first token
            self._jobs[request] = job

    def _cancel(self, numbers: set[int]) -> None:
        for request in [request for request, job in self._jobs.items() if job.number in numbers]:
            self._scheduler.cancel(request)
            del self._jobs[request]

    def _report(self, request: Request) -> None:
        if not (output := request.take_output()):
            return
        job = self._jobs[request]
        length = len(request.tokens)
        news = News(
            job.number, time.perf_counter(), dict(enumerate(output.tokens, length - len(output.tokens))), length
        )
        if request.finish_reason:
            error = first_line(request.error) if request.error else None
            ending = Ending(request.finish_reason, request.text, request.logprobs, request.top_logprobs, error)
            news = news._replace(ending=ending)
            del self._jobs[request]
        self._news.put(news)
        if job.decode_on is not None and not request.finished:
            del self._jobs[request]
            self._senders[job.decode_on].submit(
                self._send, job, self._scheduler.hand_over(request, as_bytes=False), news.second
            )

    # In a sender's thread

    def _send(self, job: Job, handover: Handover, start: float) -> None:
        assert job.decode_on is not None
        try:
            handover = handovers.written(self._engine, handover)
            self._peers[job.decode_on](Job(job.number, job.options), handover).result(self._timeout)
        except Exception as error:  # Dask reports a dead worker in several ways
            self._news.put(
                News(job.number, time.perf_counter(), {}, undelivered=f"a handover failed with {error!r:.200}")
            )
        else:
            now = time.perf_counter()
            self._news.put(News(job.number, now, {}, transfer=(len(handover.data), now - start)))
