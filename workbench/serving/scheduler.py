"""Continuous batching: requests join and leave between any two steps, and each step mixes the rows of several.

To follow a request, read `submit` and then `step`. `step` hands its plan to `advance` in `engine/decoding.py`.
A *cell* is the KV cache's memory for one token, and a *row* is one token of a step: see `cache/kv_cache.py`.
"""

import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from workbench.cache.cells import MAX_SEQS
from workbench.cache.uninterruptible import uninterruptible
from workbench.engine.engine import Engine
from workbench.engine.sampling_params import SamplingParams
from workbench.errors import WorkbenchError, first_line, instance_of, one_of, real_number, truth_value, whole_number
from workbench.serving import handovers
from workbench.serving.executor import EngineExecutor, Executor
from workbench.serving.policies import POLICIES, Plan, Policy
from workbench.serving.prefixes import Match, PrefixCache
from workbench.serving.request import Handover, Output, Request
from workbench.serving.waiting import Admission, WaitingQueue

DEFAULT_BUDGET = 64
WORTH_WAITING = 16  # a request waits for another to prefill their common prefix if that has at least this many tokens
ALL_SEQS = frozenset(range(MAX_SEQS))
NOT_ALONE = "Something else has filled the scheduler's engine. Give the scheduler one of its own."


class Load(NamedTuple):
    running: int
    waiting: int
    cells: int  # that running requests hold. Cached prefixes do not count, because they give way.


class Scheduler:
    """Serves many requests on one engine, whose cache must be empty. docs/scheduler.md describes the arguments.

    `budget` is the token budget: the most rows in a step, like vLLM's max_num_batched_tokens. The `policy` shares those
    rows among the running requests. `admission` decides which waiting request starts next.

    By default, a request starts only when the free cells suffice for its prompt and all its max_tokens, beside what the
    running requests may still need. With `preempt`, it starts as soon as its prompt fits, as in vLLM. When the cells
    then run out, a request gives its own cells up, and recomputes them later.
    """

    def __init__(
        self,
        engine: Engine | Executor,
        policy: str | Policy = "chunked",
        budget: int = DEFAULT_BUDGET,
        *,
        share_prefixes: bool = False,
        preempt: bool = False,
        admission: Admission | None = None,
    ) -> None:
        if not isinstance(engine, Engine | Executor):
            raise WorkbenchError(f"A scheduler takes an engine, such as wb.Engine(model), not {engine!r:.60}.")
        if engine.cache.free < engine.context:
            raise WorkbenchError("A scheduler needs an engine with an empty cache. Call engine.reset() first.")
        if admission is not None and not callable(admission):
            raise WorkbenchError(f"admission must be a function, order(waiting) -> requests, not {admission!r:.60}.")
        self.engine = engine
        self.lock = engine.cache.lock
        self._executor = engine if isinstance(engine, Executor) else EngineExecutor(engine)
        self._cache = self._executor.cache
        self._policy = policy if callable(policy) else POLICIES[one_of("policy", policy, POLICIES)]
        self._budget = whole_number("budget", budget, 1)
        self._sharing = truth_value("share_prefixes", share_prefixes)
        self._preempting = truth_value("preempt", preempt)
        self._prefixes = PrefixCache(self._cache)
        self._numbers = itertools.count()
        self._waiting = WaitingQueue(admission)
        self._running: dict[Request, None] = {}  # an ordered set: the requests in the order in which they started
        self._blocked: Request | None = None  # it did not fit, and nothing has happened since that could make it fit
        self._stepping = False
        self._streaming = False  # whether a `stream` has begun and not yet reached its end
        self._to_stream: dict[Request, None] = {}  # the requests that may have new output for it

    def clock(self) -> float:
        """Return the seconds since the scheduler was made. Requests' times are on this clock."""
        return self._executor.clock()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def load(self) -> Load:
        with self.lock:
            cells = self.engine.context - self._cache.free - self._cache.held_only_by(self._prefixes.kept)
            return Load(len(self._running), len(self._waiting), cells)

    def submit(
        self,
        prompt: str | ArrayLike,
        max_tokens: int = 128,
        temperature: float = 0.0,
        *,
        priority: float = 0,
        score_prompt: bool = False,
        handover: Handover | None = None,
        arrival: float | None = None,
        answer_tokens: int | None = None,
        **sampling: Any,
    ) -> Request:
        """Queue a request, and return it. A request that could not fit even alone is refused.

        `sampling` takes every option of `wb.SamplingParams`, such as seed, stop or json_schema. A lower `priority` is
        admitted earlier and preempted later. `score_prompt` fills the request's `prompt_logprobs`. With a
        `handover` from another scheduler's `hand_over`, the request goes on from where it was there.

        The other two arguments are for load tests: `arrival` is the past second at which the request really came, and
        `answer_tokens` is a length at which it ends, whatever the model says.
        """
        params = SamplingParams(whole_number("max_tokens", max_tokens, 1), temperature, **sampling)
        real_number("priority", priority, -math.inf)
        now = self.clock()
        arrival = now if arrival is None else real_number("arrival", arrival, -math.inf)
        if arrival > now:
            raise WorkbenchError(
                f"arrival is {arrival:g}, but the scheduler's clock has only reached {now:.3f} s. "
                "Submit a request once it has arrived."
            )
        request = self._executor.make_request(prompt, params)
        request.arrival = arrival
        request.priority = priority
        if truth_value("score_prompt", score_prompt):
            request.prompt_logprobs = []
        if answer_tokens is not None:
            if params.has_grammar:
                raise WorkbenchError("A grammar decides where its answer ends. Leave answer_tokens out.")
            request.limit = whole_number("answer_tokens", answer_tokens, 1, max_tokens)
            request.end_tokens = frozenset()
        if request._most_cells_to_come > self.engine.context:
            raise WorkbenchError(
                f"The request can never fit: it may need {request._most_cells_to_come:,} cells, and the context has "
                f"{self.engine.context:,}. Shorten the prompt, lower max_tokens, or use a larger context."
            )
        if handover is not None:
            handovers.resume(self.engine, request, handover)
            request.token_times = [now] * len(request.tokens)
        with self.lock:
            request._number = next(self._numbers)
            self._waiting.add(request)
        return request

    @uninterruptible  # holds the cache's lock, and makes Ctrl-C wait for the end of the step
    def step(self) -> Plan:
        """Run one step of the engine. Returns the requests that took part, each with its number of rows."""
        # 1. Admit waiting requests, for as long as they fit.
        if self._waiting:
            self._admit()
        if not self._running:
            return []

        # 2. Let the policy share the token budget among the running requests.
        plan = self._plan()
        computed_before = [request.computed for request, _ in plan]

        # 3. Run the model and sample: see `advance` in engine/decoding.py. Draft tokens get the rows that are left.
        spare_rows = min(self._budget, self._cache.free) - sum(rows for _, rows in plan)
        self._stepping = True
        try:
            rows_run = self._executor.advance(plan, spare_rows)
        finally:
            self._stepping = False

        # 4. Note when each new token came, and let the requests that have finished go.
        now = self._executor.clock()
        for (request, _), before in zip(plan, computed_before, strict=True):
            if new_tokens := len(request.tokens) - len(request.token_times):
                request.token_times += [now] * new_tokens
            self._mark_for_stream(request)
            if request._shares_prefix and request._doubts_prefix:
                self._preempt(request)
            elif self._sharing and before < len(request.prompt) and not request.error:
                self._offer_prompt(request, before)
            if request.finish_reason:
                self._end(request, "done")
        for error in (request.error for request, _ in plan if request.error):
            warnings.warn(f"A request failed, and the others go on: {first_line(error)}", stacklevel=1)
        return [(request, rows) for (request, _), rows in zip(plan, rows_run, strict=True)]

    def run(self) -> None:
        """Step until every request has ended."""
        while self.busy:
            self.step()

    def stream(self) -> Iterator[Output]:
        """Like `run`, but yield each request's new tokens and text after every step. You may submit meanwhile."""
        while self._to_stream or self.busy:
            self._streaming = True
            if not self._to_stream:
                self.step()
                continue
            del self._to_stream[request := next(iter(self._to_stream))]
            if output := request.take_output():
                yield output
        self._streaming = False

    @uninterruptible
    def cancel(self, request: Request) -> None:
        """Stop a request and free its cells. Its tokens so far stay."""
        instance_of("The request", request, Request, "what submit returned")
        if self._stepping:
            raise WorkbenchError("A logits processor or an override cannot cancel a request. Do that between steps.")
        if request in self._waiting or request in self._running:
            request.finish("abort")
            self._end(request, "cancelled")
            self._mark_for_stream(request)

    @uninterruptible
    def hand_over(self, request: Request, as_bytes: bool = True) -> Handover:
        """Cancel a running request here, and return what another scheduler needs to go on with it."""
        if request not in self._running:
            raise WorkbenchError("Only a running request can be handed over. Step until it has its first token.")
        handover = handovers.handover_of(self.engine, request, as_bytes)
        self.cancel(request)
        return handover

    @uninterruptible
    def drop_prefixes(self) -> None:
        """Free the cells that only kept prompts hold."""
        for seq in list(self._prefixes.kept):
            self._prefixes.drop(seq)
        self._blocked = None

    # Admission

    def _admit(self) -> None:
        """Start waiting requests in the queue's order. The first one that does not fit blocks those behind it."""
        self._waiting.wake()
        while (request := self._waiting.first()) and request is not self._blocked:
            match = self._prefixes.match(request) if self._sharing else Match()  # an empty match shares nothing
            if match.leader and match.coming >= max(match.cached + 1, WORTH_WAITING):
                self._waiting.park_first(match.leader, match.coming)
            elif not self._start(request, match):
                self._blocked = request  # this ends the loop
        if self._waiting and not self._running:
            self._blocked = None
            self._waiting.reconsider()
            if request is None:
                raise WorkbenchError("Nothing is running, so admission must return at least one waiting request.")
            raise WorkbenchError(NOT_ALONE)

    def _start(self, request: Request, match: Match) -> bool:
        """Give the request a sequence in the cache, with the prefix that it shares. Returns whether it fits."""
        if len(self._running) == self._cache.max_sequences or (seq := self._free_seq(sparing=match.source)) is None:
            return False
        shared = self._cache.fork(match.source, seq, match.cached) if match.cached else 0
        # It fits if the free cells cover its own needs, and also what is reserved for the requests that are running.
        needed = self._reserved_for(request) - shared + sum(map(self._reserved_for, self._running))
        if not self._make_room(needed):
            self._cache.release(seq)
            return False
        request.state = "running"
        request.seq = seq
        request.computed = handovers.restore(self.engine, request) if request._handed_over else shared
        if request.admitted is None:
            request.admitted = self.clock()
            request.cached_tokens = shared
        request._shares_prefix = shared > 0
        self._cache.expect_prompt(seq, request.pending_tokens(request.pending))
        self._waiting.remove(request)
        self._running[request] = None
        if self._sharing:
            if shared:
                self._prefixes.touch(match.source)
            self._prefixes.add_running(request)
            self._blocked = None  # a blocked request may find this one worth waiting for
        return True

    def _reserved_for(self, request: Request) -> int:
        """Return the free cells that must be left for a request.

        A reservation is only this number. No cell is taken until a step commits a token to it.
        """
        return request.pending if self._preempting else request._most_cells_to_come

    def _make_room(self, tokens: int) -> bool:
        """Return whether this many more tokens fit in the cache, if need be after evicting cached prefixes."""
        return self._cache.can_fit(tokens) or self._prefixes.evict_for(tokens)

    def _free_seq(self, sparing: int) -> int | None:
        """Return an unused sequence number. If there is none, drop the oldest kept prompt other than `sparing`."""
        seq = min(ALL_SEQS.difference(self._prefixes.kept, [request.seq for request in self._running]), default=None)
        if seq is None and (seq := next((old for old in self._prefixes.kept if old != sparing), None)) is not None:
            self._prefixes.drop(seq)
        return seq

    # Planning and preemption

    def _plan(self) -> Plan:
        """Ask the policy for a plan. With `preempt`, preempt requests until there are cells for all its rows."""
        while True:
            plan = self._policy(list(self._running), self._budget)
            plan = plan if self._policy in POLICIES.values() else self._checked(plan)
            if not self._preempting or self._make_room(sum(rows for _, rows in plan)):
                return plan
            if len(self._running) == 1:
                raise WorkbenchError(NOT_ALONE)
            # The victim has the least urgent priority. Among equals, it is the request that started last.
            self._preempt(max(reversed(self._running), key=lambda request: request.priority))

    def _preempt(self, request: Request) -> None:
        """Free the request's cells. It keeps its tokens, and prefills them with its prompt when it starts again."""
        self._stop_running(request)
        request.state = "waiting"
        request.computed = 0
        request.preemptions += 1
        self._waiting.add(request)

    def _checked(self, plan: Any) -> Plan:
        """Check the plan of a reader's own policy, and leave out the requests that get no rows."""
        try:
            pairs = [(request, rows) for request, rows in plan if rows]
            named = {request for request, _ in pairs}
        except (TypeError, ValueError):
            raise WorkbenchError(f"A policy must return (request, rows) pairs, not {plan!r:.60}.") from None
        if not pairs or len(named) < len(pairs) or not self._running.keys() >= named:
            raise WorkbenchError("A policy must give rows to at least one running request, and name each only once.")
        counts = [whole_number("A request's rows", rows, 1, request.pending) for request, rows in pairs]
        whole_number("The rows that the policy hands out", sum(counts), 1, self._budget)
        return [(request, rows) for (request, _), rows in zip(pairs, counts, strict=True)]

    # After a step

    def _mark_for_stream(self, request: Request) -> None:
        if self._streaming:
            self._to_stream[request] = None

    def _offer_prompt(self, request: Request, computed_before: int) -> None:
        """A step has prefilled more of this request's prompt, which others can now share."""
        if computed_before < WORTH_WAITING:  # with a longer common prefix, the blocked request would have been parked
            self._blocked = None
        if request.computed >= len(request.prompt) and (seq := self._free_seq(sparing=-1)) is not None:
            self._prefixes.keep(request, seq)

    def _end(self, request: Request, state: str) -> None:
        if request.state == "running":
            self._stop_running(request)
        else:
            self._waiting.remove(request)
        request.state = state

    def _stop_running(self, request: Request) -> None:
        self._cache.release(request.seq)
        del self._running[request]
        if self._sharing:
            self._prefixes.remove_running(request)
        request.seq = -1
        self._blocked = None
        self._waiting.reconsider()
