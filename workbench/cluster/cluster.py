"""Disaggregated serving: prefill workers compute prompts, and hand their keys and values to decode workers.

This process only routes. It picks each request's two workers, and collects the tokens. The keys and values go from one
worker straight to the other. If a worker dies, its requests start again on the others. Each request has a seed, so it
gets the same tokens again.
"""

import itertools
import secrets
import time
import warnings
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import cloudpickle
import numpy as np
from numpy.typing import ArrayLike

from workbench.cluster.actors import start_workers
from workbench.cluster.worker import Ending, Job, News
from workbench.engine.sampling_params import SamplingParams
from workbench.errors import WorkbenchError, first_line, real_number, truth_value, whole_number
from workbench.hardware import default_threads
from workbench.model.model import Model
from workbench.serving.policies import Policy
from workbench.serving.request import Timed
from workbench.serving.scheduler import DEFAULT_BUDGET
from workbench.sources.loader import Source, load
from workbench.traffic.driver import Report, Served, check_workload, settings
from workbench.traffic.workloads import Workload

NAP_SECONDS = 0.005
MOST_WORKERS = 256


class Transfer(NamedTuple):
    """One handover. Its seconds run from the first token, through the export, until the decode worker has the bytes."""

    nbytes: int
    seconds: float


class ClusterRequest(Timed):
    """Its `tokens` grow while the cluster runs. `text` and the log-probabilities are set when it ends."""

    token_times: list[float]

    def __init__(self, options: dict[str, Any], arrival: float) -> None:
        self.arrival = arrival
        self.tokens: list[int] = []
        self.token_times = []
        self.text = ""
        self.logprobs: list[float] | None = None
        self.top_logprobs: list[dict[int, float]] | None = None
        self.finish_reason: str | None = None
        self.error: WorkbenchError | None = None
        self.attempts = 0
        try:
            self._options = cloudpickle.dumps(options)
        except Exception as error:
            raise WorkbenchError(f"This request cannot be sent to a worker: {first_line(error)}.") from error

    def __repr__(self) -> str:
        return f"ClusterRequest(finish_reason={self.finish_reason!r}, tokens={self.tokens})"


class _Attempt:
    """A request on its way through one or two workers. The decode worker's tokens may arrive before the first one."""

    def __init__(self, request: ClusterRequest, prefill: int, decode: int) -> None:
        self.request = request
        self.prefill: int | None = prefill  # None once that worker has done its part
        self.decode = decode
        self.arrived: dict[int, tuple[int, float]] = {}  # tokens and their seconds, by their places in the answer
        self.checked = 0  # so many of its tokens have come in order
        self.last: News | None = None  # the news with its ending

    def take(self, news: News) -> Ending | None:
        """Give the request its new tokens. Returns its ending, once all its tokens have come."""
        request = self.request
        self.arrived |= {place: (token, news.second) for place, token in news.tokens.items()}
        self.last = news if news.ending else self.last
        while self.checked in self.arrived:
            token, second = self.arrived.pop(self.checked)
            if self.checked == len(request.tokens):
                request.tokens.append(token)
                request.token_times.append(max(second, *request.token_times[-1:], request.arrival))
            elif request.tokens[self.checked] != token:
                return Ending("error", error="Its worker has died, and another kind of CPU gives other tokens.")
            self.checked += 1
        return self.last.ending if self.last and self.checked >= self.last.length else None


class Cluster:
    """Use it in a `with` block. docs/many-devices.md describes the arguments."""

    def __init__(
        self,
        model: Source | None = None,
        weight_type: str | None = None,
        *,
        prefill_workers: int = 1,
        decode_workers: int = 1,
        address: str | None = None,
        policy: str | Policy = "chunked",
        budget: int = DEFAULT_BUDGET,
        timeout: float = 30,
        **engine: Any,
    ) -> None:
        if isinstance(model, Model):
            raise WorkbenchError("Each worker loads the model itself. Give its name or its path, such as model.path.")
        self._prefill_workers = whole_number("prefill_workers", prefill_workers, 1, MOST_WORKERS)
        count = prefill_workers + whole_number("decode_workers", decode_workers, 0, MOST_WORKERS)
        real_number("timeout", timeout, 0.1)
        if address is None:  # the workers share this machine's cores, and its cache folder
            engine["threads"] = engine.get("threads") or max(1, default_threads() // count)
            load(model, weight_type)
        self._scheduling: dict[str, Any] = {"policy": policy, "budget": budget}
        self._numbers = itertools.count()
        self._attempts: dict[int, _Attempt] = {}
        self.transfers: list[Transfer] = []
        with ExitStack() as stack:
            self._links = start_workers(stack, address, count, timeout, model, weight_type, engine, self._scheduling)
            actors = [link.actor for link in self._links]
            for actor in actors:
                self._conditions = actor.join(actors, timeout).result(timeout)
            self._vocab_size = self._conditions.pop("vocab_size")
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the workers. A request that is still under way ends with an error."""
        for number in list(self._attempts):
            self._end(number, Ending("error", error="The cluster was closed."))
        self._stack.close()
        for link in self._links:
            link.is_alive = False

    @property
    def workers(self) -> list[str]:
        """The Dask addresses of the workers that are alive, those for prefill first."""
        return [link.address for link in self._links if link.is_alive]

    @property
    def busy(self) -> bool:
        return bool(self._attempts)

    def submit(
        self, prompt: str | ArrayLike, max_tokens: int = 128, temperature: float = 0.0, **sampling: Any
    ) -> ClusterRequest:
        """Queue a request, and return it. `sampling` takes every option of `wb.SamplingParams` but a draft model."""
        params = SamplingParams(whole_number("max_tokens", max_tokens, 1), temperature, **sampling)
        if isinstance(params.draft, Model):
            raise WorkbenchError('A cluster cannot send a draft model to its workers. Take draft="lookup".')
        options = {"prompt": prompt, "max_tokens": max_tokens, "temperature": temperature} | sampling
        if params.seed is None:
            options["seed"] = secrets.randbits(63)
        self._start(request := ClusterRequest(options, time.perf_counter()), self._prefill_workers)
        return request

    def poll(self) -> None:
        """Send what is queued, and take in what the workers have done. It returns at once."""
        for link in self._links:
            if link.is_alive:
                for news in link.news():
                    self._take(news)
        for number, attempt in list(self._attempts.items()):
            if not all(self._links[place].is_alive for place in {attempt.prefill, attempt.decode} if place is not None):
                self._forget(number)
                self._start(attempt.request, self._prefill_workers)

    def run(self) -> None:
        """Wait until every request has ended."""
        while self.busy:
            self.poll()
            time.sleep(NAP_SECONDS)

    def serve(self, workload: Workload, *, colocated: bool = False) -> Report:
        """Serve a workload in real time. With `colocated`, every worker both prefills and decodes its own requests."""
        prefill_workers = len(self._links) if truth_value("colocated", colocated) else self._prefill_workers
        cells = self._conditions["cells"]
        check_workload(workload, cells)
        if self.busy or len(self.workers) < len(self._links):
            raise WorkbenchError(
                "A load test needs an idle cluster with all its workers. Call run(), or start another."
            )
        requests = []
        start = time.perf_counter() - workload.calls[0].second
        try:
            for call, prompt in zip(workload.calls, workload.prompts(self._vocab_size), strict=True):
                while (left := start + call.second - time.perf_counter()) > 0:
                    time.sleep(min(left, NAP_SECONDS))
                    self.poll()
                options = {"prompt": prompt, "max_tokens": workload.asked, "answer_tokens": call.answer_tokens}
                requests.append(ClusterRequest(options | {"priority": call.priority}, start + call.second))
                self._start(requests[-1], prefill_workers)
                self.poll()
            self.run()
        finally:  # after Ctrl-C, the cluster is idle again
            for number in list(self._attempts):
                self._end(number, Ending("abort"))
        if len(self.workers) < len(self._links):
            raise WorkbenchError(
                "A worker has died during the load test, so its times mean little. Start another cluster."
            )
        if error := next((request.error for request in requests if request.error), None):
            raise error
        served = [Served(own.arrival - start, np.array(own.token_times) - start) for own in requests]
        conditions = self._conditions | {
            "machines": len(self._links),
            "decode_machines": len(self._links) - prefill_workers,
        }
        conditions |= settings(
            workload, **self._scheduling, cells=cells, share_prefixes=False, preempt=False, admission=None
        )
        return Report(served, workload.rate, "measured", conditions)

    def _start(self, request: ClusterRequest, prefill_workers: int) -> None:
        """Workers of each kind get requests in turn. If all of one kind have died, the other kind does both jobs."""
        number = next(self._numbers)
        alive = [place for place, link in enumerate(self._links) if link.is_alive]
        pools = [[place for place in alive if (place < prefill_workers) == kind] for kind in (True, False)]
        chosen = [pool[number % len(pool)] for pool in pools if pool]
        if not chosen:
            request.finish_reason = "error"
            request.error = WorkbenchError("All workers of the cluster have died or stopped. Start another cluster.")
            return
        request.attempts += 1
        self._attempts[number] = _Attempt(request, chosen[0], chosen[-1])
        self._links[chosen[0]].jobs.append(Job(number, request._options, chosen[1] if chosen[1:] else None))

    def _take(self, news: News) -> None:
        if news.transfer:
            self.transfers.append(Transfer(*news.transfer))
        if not (attempt := self._attempts.get(news.job)):  # it has ended, or has been started again
            return
        if news.transfer:
            attempt.prefill = None
        elif news.undelivered:
            self._links[attempt.decode].give_up(news.undelivered)
        elif ending := attempt.take(news):
            self._end(news.job, ending)

    def _forget(self, number: int, cancel: bool = True) -> None:
        attempt = self._attempts.pop(number)
        for place in {attempt.prefill, attempt.decode} if cancel else ():
            if place is not None:
                self._links[place].cancelled.append(number)

    def _end(self, number: int, ending: Ending) -> None:
        request = self._attempts[number].request
        self._forget(number, cancel=ending.finish_reason in ("error", "abort"))
        request.finish_reason = ending.finish_reason
        request.text = ending.text
        request.logprobs = ending.logprobs
        request.top_logprobs = ending.top_logprobs
        if ending.error:
            request.error = WorkbenchError(ending.error)
            warnings.warn(f"A request failed, and the others go on: {ending.error}", stacklevel=1)
