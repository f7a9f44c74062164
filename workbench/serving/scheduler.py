"""Continuous batching: requests join and leave between any two steps, and each step mixes the rows of several."""

import itertools
import math
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from numpy.typing import ArrayLike

from workbench.cache.pool import MAX_SEQS
from workbench.cache.uninterruptible import uninterruptible
from workbench.engine.engine import Engine
from workbench.engine.sampling_params import SamplingParams
from workbench.errors import WorkbenchError, instance_of, one_of, real_number, truth_value, whole_number
from workbench.model.model import Model
from workbench.serving.executor import EngineExecutor, Executor
from workbench.serving.policies import POLICIES, Plan, Policy
from workbench.serving.prefixes import Prefixes, SortedPrompts
from workbench.serving.request import Output, Request
from workbench.serving.waiting import WaitingQueue

DEFAULT_BUDGET = 64
WORTH_WAITING = 16  # tokens of shared prefix, for which a request waits until another has computed them
ALL_SEQS = frozenset(range(MAX_SEQS))
NOT_ALONE = "Something else has filled the scheduler's engine. Give the scheduler one of its own."


class Scheduler:
    """Takes over an empty engine. `budget` is the most rows in a step.

    A request starts only when all the cells that it may need are reserved. With `preempt`, it starts when its prompt
    fits; and when cells run out, the youngest request gives its own up, and computes them again later.
    """

    def __init__(
        self,
        engine: Engine | Executor,
        policy: str | Policy = "chunked",
        budget: int = DEFAULT_BUDGET,
        *,
        share_prefixes: bool = False,
        preempt: bool = False,
    ) -> None:
        if not isinstance(engine, Engine | Executor):
            raise WorkbenchError(f"A scheduler takes an engine, such as wb.Engine(model), not {engine!r:.60}.")
        if engine.cache.free < engine.context:
            raise WorkbenchError("A scheduler needs an engine with an empty cache. Call engine.reset() first.")
        self.engine = engine
        self.lock = engine.cache.lock
        self._executor = engine if isinstance(engine, Executor) else EngineExecutor(engine)
        self._cache = self._executor.cache
        self._policy = policy if callable(policy) else POLICIES[one_of("policy", policy, POLICIES)]
        self._budget = whole_number("budget", budget, 1)
        self._sharing = truth_value("share_prefixes", share_prefixes)
        self._preempting = truth_value("preempt", preempt)
        self._prefixes = Prefixes(self._cache)
        self._numbers = itertools.count()
        self._waiting = WaitingQueue()
        self._running: dict[Request, None] = {}  # in the order in which they started
        self._by_seq: dict[int, Request] = {}  # the same
        self._prompts = SortedPrompts()  # theirs, if prefixes are shared
        self._blocked: Request | None = None  # it did not fit, and nothing has happened since that could help it
        self._untold: dict[Request, None] | None = None  # once there is a stream: those that may have news

    def clock(self) -> float:
        """The seconds since the scheduler was made. Requests' times are on this clock."""
        return self._executor.clock()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(
        self,
        prompt: str | ArrayLike,
        max_tokens: int = 128,
        temperature: float = 0.0,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        draft: str | Model | None = None,
        guesses: int | None = None,
        arrival: float | None = None,
        answer_tokens: int | None = None,
    ) -> Request:
        """Queue a request. One that could not fit even alone is refused.

        For load tests: `arrival` is when it really came. With `answer_tokens`, it ends there and at no end token.
        """
        params = SamplingParams(
            whole_number("max_tokens", max_tokens, 1), temperature, top_k, top_p, seed, draft, guesses
        )
        now = self.clock()
        arrival = now if arrival is None else real_number("arrival", arrival, -math.inf)
        if arrival > now:
            raise WorkbenchError(
                f"arrival is {arrival:g}, but the scheduler's clock has only reached {now:.3f} s. "
                "Submit a request once it has arrived."
            )
        request = Request(self._executor.token_ids(prompt), params, self._executor.tokenizer, arrival)
        if answer_tokens is not None:
            request.limit = whole_number("answer_tokens", answer_tokens, 1, max_tokens)
            request.ignores_end = True
        if request._cells_to_come > self.engine.context:
            raise WorkbenchError(
                f"The request can never fit: it may need {request._cells_to_come:,} cells, and the context has "
                f"{self.engine.context:,}. Shorten the prompt, lower max_tokens, or use a larger context."
            )
        with self.lock:
            if isinstance(draft, Model) and isinstance(self.engine, Engine):
                self.engine.drafter(draft)
            request._number = next(self._numbers)
            self._waiting.add(request)
        return request

    @uninterruptible
    def cancel(self, request: Request) -> None:
        """Stop a request and free its cells. Its tokens so far stay."""
        instance_of("The request", request, Request, "what submit returned")
        if request in self._waiting or request in self._running:
            self._end(request, "cancelled")
            self._tell(request)

    @uninterruptible
    def drop_prefixes(self) -> None:
        """Free the cells that only kept prompts hold."""
        for seq in list(self._prefixes.prompts):
            self._prefixes.drop(seq)
        self._blocked = None

    def run(self) -> None:
        """Step until every request has ended."""
        while self.busy:
            self.step()

    def stream(self) -> Iterator[Output]:
        """The same, giving each request's new tokens and text after every step. Requests may be added meanwhile."""
        if self._untold is None:
            self._untold = {}
        untold = self._untold
        while untold or self.busy:
            if not untold:
                self.step()
                continue
            del untold[request := next(iter(untold))]
            if output := request._news():
                yield output

    @uninterruptible
    def step(self) -> Plan:
        """Admit whoever fits, and run one step of the engine. Returns who got how many rows."""
        if self._waiting:
            self._admit()
        if not self._running:
            return []
        plan, rows = self._plan()
        prefilling = {request: request._cached for request, _ in plan if not request.decoding} if self._sharing else {}
        given = self._executor.advance(plan, spare_rows=min(self._budget, self._cache.free) - rows)
        now = self._executor.clock()
        for request, _ in plan:
            if new_tokens := len(request.tokens) - len(request.token_times):
                request.token_times += [now] * new_tokens
            self._tell(request)
            if request in prefilling:
                if prefilling[request] < WORTH_WAITING:  # for a longer prefix, the blocked request would be parked
                    self._blocked = None  # it may have more to share now
                if request.decoding or request.finished:
                    self._keep_prompt(request)
            if request.finished:
                self._end(request, "done")
        return [(request, rows) for (request, _), rows in zip(plan, given, strict=True)]

    def _tell(self, request: Request) -> None:
        if self._untold is not None:
            self._untold[request] = None

    def _plan(self) -> tuple[Plan, int]:
        """The policy's plan and its rows, once there are cells for them."""
        while True:
            plan = self._policy(list(self._running), self._budget)
            plan = plan if self._policy in POLICIES.values() else self._checked(plan)
            rows = sum(map(itemgetter(1), plan))
            if not self._preempting or rows <= self._cache.free or self._prefixes.evict_for(rows):
                return plan, rows
            if len(self._running) == 1:
                raise WorkbenchError(NOT_ALONE)
            self._preempt(next(reversed(self._running)))

    def _preempt(self, request: Request) -> None:
        """Its tokens stay. They follow its prompt into the cache when it starts again."""
        self._leave(request)
        request.state = "waiting"
        request.uncached = request.prompt + request.tokens
        request.preemptions += 1
        self._waiting.add(request)

    def _keep_prompt(self, request: Request) -> None:
        if self._sharing and (seq := self._free_seq(sparing=-1)) is not None:
            self._prefixes.keep(request.seq, request._ids, seq)

    def _admit(self) -> None:
        """In order of arrival."""
        self._waiting.wake()
        while (request := self._waiting.first()) and request is not self._blocked:
            source, shared, leader, coming = self._longest_prefix(request) if self._sharing else (0, 0, None, 0)
            if leader and coming >= max(shared + 1, WORTH_WAITING):
                self._waiting.park_first(leader, coming)
            elif not self._start(request, source, shared):
                self._blocked = request
        if self._waiting and not self._running:
            self._blocked = None
            raise WorkbenchError(NOT_ALONE)

    def _start(self, request: Request, source: int, shared: int) -> bool:
        """With the first `shared` cells of `source`, if it fits."""
        if (seq := self._free_seq(sparing=source)) is None:
            return False
        self._cache.seq_cp(source, seq, 0, shared)
        claims = (own.pending if self._preempting else own._cells_to_come for own in (request, *self._running))
        if not self._prefixes.evict_for(sum(claims) - shared):
            self._cache.seq_rm(seq, 0, -1)
            return False
        if shared:
            self._prefixes.touch(source)
        request.state = "running"
        request.seq = seq
        request.uncached = request.uncached[shared:]
        self._waiting.remove(request)
        self._running[request] = None
        self._by_seq[seq] = request
        if self._sharing:
            self._prompts.add(seq, request._ids)
            self._blocked = None  # it may be worth waiting for this one
        return True

    def _longest_prefix(self, request: Request) -> tuple[int, int, Request | None, int]:
        """Find the prefix that `request` can share. Returns (source, shared, leader, coming).

        The sequence `source` has the longest cached prefix, of `shared` tokens. `leader`, if any, is a running request
        that is still prefilling a longer common prefix, of `coming` tokens.
        The prompt's last token is always computed, because its logits are needed.
        """
        ids = request._ids[:-1]
        source, shared = self._prefixes.longest(ids)
        leader = None
        coming = 0
        for seq, length in self._prompts.nearest(ids):
            if length <= shared:
                break
            other = self._by_seq[seq]
            if other._cached > shared:
                source = seq
                shared = min(length, other._cached)
            if other._cached < length and (leader is None or (length == coming and other._number < leader._number)):
                leader = other
                coming = length
        return source, shared, leader, coming

    def _free_seq(self, sparing: int) -> int | None:
        seq = min(ALL_SEQS.difference(self._prefixes.prompts, self._by_seq), default=None)
        if seq is None and (seq := next((old for old in self._prefixes.prompts if old != sparing), None)) is not None:
            self._prefixes.drop(seq)
        return seq

    def _checked(self, plan: Any) -> Plan:
        """The plan of a user's policy, without its empty shares."""
        try:
            pairs = [(request, rows) for request, rows in plan if rows]
            named = {request for request, _ in pairs}
        except (TypeError, ValueError):
            raise WorkbenchError(f"A policy must return (request, rows) pairs, not {plan!r:.60}.") from None
        if not pairs or len(named) < len(pairs) or not self._running.keys() >= named:
            raise WorkbenchError("A policy must give rows to at least one running request, and name each only once.")
        counts = [whole_number("A request's rows", rows, 1, len(request.uncached)) for request, rows in pairs]
        whole_number("The rows that the policy hands out", sum(counts), 1, self._budget)
        return [(request, rows) for (request, _), rows in zip(pairs, counts, strict=True)]

    def _leave(self, request: Request) -> None:
        self._cache.seq_rm(request.seq, 0, -1)
        del self._running[request]
        del self._by_seq[request.seq]
        if self._sharing:
            self._prompts.remove(request.seq)
        self._blocked = None

    def _end(self, request: Request, state: str) -> None:
        if request.state == "running":
            self._leave(request)
        else:
            self._waiting.remove(request)
        request.state = state
