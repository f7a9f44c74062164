"""The one thread that runs the engine. The event loop, which talks to the clients, never touches the scheduler.

The loop puts functions into this thread's inbox, and the thread calls them between two steps. After each step, the
thread hands the loop whatever the requests have gained, as `Update`s. vLLM splits its server in the same way, with the
engine in a process of its own.

Here, the two threads share Python's global lock (GIL). If the loop sent its chunks while this thread prepares the next
step, each would keep waiting for the other. So a step's updates are handed over when the next step's kernels start.
"""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from workbench.engine.engine import Engine
from workbench.engine.grammar import GrammarError
from workbench.engine.sequence import Logprobs
from workbench.errors import first_line
from workbench.files import announce
from workbench.server.metrics import Metrics
from workbench.server.refusal import Refusal
from workbench.serving.request import Output, Request
from workbench.serving.scheduler import Scheduler

T = TypeVar("T")


class Update(NamedTuple):
    """What one choice of a job has gained in a step."""

    choice: int
    text: str
    tokens: list[int]  # with the end token, if the answer has ended at one
    logprobs: list[Logprobs]  # of those tokens, if they were asked for
    prompt_logprobs: list[Logprobs]  # only in a choice's first update
    cached_tokens: int
    finish_reason: str | None


@dataclass(eq=False)
class Job:
    """One HTTP request. Its outbox gets its updates, or a `Refusal` that ends it."""

    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    outbox: asyncio.Queue[Update | Refusal] = field(default_factory=asyncio.Queue)
    requests: list[Request] = field(default_factory=list)  # one for each choice. Only the engine's thread uses them.
    is_complete: bool = False  # whether the event loop has seen every choice finish


Mail = list[tuple[Job, Update | Refusal]]


def _update(choice: int, output: Output) -> Update:
    request = output.request
    start = len(request.tokens) - len(output.tokens)
    tokens = output.tokens
    logprobs = list(map(Logprobs, (request.logprobs or [])[start:], (request.top_logprobs or [])[start:]))
    if request.end_token is not None:
        tokens = [*tokens, request.end_token]
        logprobs += [request.end_logprobs] if request.end_logprobs else []
    prompt_logprobs = [] if start else request.prompt_logprobs or []
    return Update(choice, output.text, tokens, logprobs, prompt_logprobs, request.cached_tokens, output.finish_reason)


def _deliver(mail: Mail) -> None:
    for job, message in mail:
        job.outbox.put_nowait(message)


class EngineThread:
    """`options` are those of `Scheduler`. The engine is emptied when the thread is made, and again when it stops."""

    def __init__(self, engine: Engine, metrics: Metrics, options: dict[str, Any]) -> None:
        self._engine = engine
        self._metrics = metrics
        self._options = options
        self._inbox: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._owners: dict[Request, tuple[Job, int]] = {}  # each request that has not ended, with its job and choice
        self._mail: Mail = []  # what the event loop has not been handed yet
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="workbench-engine", daemon=True)
        self._start_afresh()
        self._thread.start()
        try:
            self.call(self._warm_up).result()
        except BaseException:
            self.stop()
            raise

    # For other threads

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Have the engine's thread call a function before its next step."""
        future: Future[T] = Future()
        self._inbox.put((function, future))
        return future

    async def submit(self, job: Job, submissions: list[dict[str, Any]]) -> None:
        """Queue a request for each choice. If this raises an error, `cancel` must still be called."""
        await asyncio.wrap_future(self.call(lambda: self._submit(job, submissions)))

    def cancel(self, job: Job) -> None:
        """Free the cells of whatever the job has not finished."""
        self.call(lambda: self._cancel(job))

    async def exposition(self) -> bytes:
        return await asyncio.wrap_future(self.call(lambda: self._metrics.exposition(self._scheduler)))

    def stop(self) -> None:
        """End all jobs with an error, and then the thread."""
        self._stopping = True
        self.call(lambda: None)  # wakes the thread
        self._thread.join()

    # In the engine's thread

    def _run(self) -> None:
        while not self._stopping:
            if not self._scheduler.busy:
                self._call_next()  # waits for work
            # Only the functions that are there now, so that a flood of requests cannot hold up the steps.
            for _ in range(self._inbox.qsize()):
                self._call_next()
            try:
                self._step()
            except Exception as error:  # a fault of the engine itself, such as a device that is out of memory
                announce(f"warning: A step failed, so all requests end with an error: {first_line(error)}")
                self._fail_all(Refusal(f"The engine failed: {first_line(error)}", 500))
        self._fail_all(Refusal("The server is shutting down.", 503))

    def _warm_up(self) -> None:
        """Load the kernels, so that no request waits for that.

        This must run in the engine's thread, because OpenMP starts workers for each thread that launches kernels. With
        more workers than cores, OpenMP lets them sleep after every launch, and the next launch has to wake them.
        """
        self._engine.decode(0)
        self._start_afresh()

    def _call_next(self) -> None:
        self._send()  # now, because the next launch may be far off
        function, future = self._inbox.get()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    def _submit(self, job: Job, submissions: list[dict[str, Any]]) -> None:
        try:
            for choice, arguments in enumerate(submissions):
                job.requests.append(request := self._scheduler.submit(**arguments))
                self._owners[request] = (job, choice)
        except Exception:
            self._cancel(job)
            raise

    def _cancel(self, job: Job) -> None:
        for request in job.requests:
            if self._owners.pop(request, None):
                self._scheduler.cancel(request)
                self._metrics.ended(request)

    def _step(self) -> None:
        plan = self._scheduler.step()
        for request, _ in plan:
            job, choice = self._owners[request]
            if request.error:
                status = 400 if isinstance(request.error, GrammarError) else 500
                self._mail.append((job, Refusal(f"The answer failed: {first_line(request.error)}", status)))
            elif output := request.take_output():
                self._mail.append((job, _update(choice, output)))
                self._metrics.gained(output)
            if request.finished:
                del self._owners[request]
                self._metrics.ended(request)
        if plan:
            self._metrics.stepped(sum(rows for _, rows in plan))
            self._engine.at_next_launch(self._send)

    def _send(self) -> None:
        """One step's updates go in one call, so that the event loop wakes only once."""
        mail = self._mail
        self._mail = []
        if mail:
            mail[0][0].loop.call_soon_threadsafe(_deliver, mail)

    def _fail_all(self, refusal: Refusal) -> None:
        self._mail += [(job, refusal) for job in {job for job, _ in self._owners.values()}]
        self._send()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._owners = {}
        self._engine.reset()
        self._scheduler = Scheduler(self._engine, **self._options)
