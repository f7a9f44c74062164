"""Continuous batching: requests join and leave between any two steps, and each step mixes the rows of several."""

from typing import Any

from numpy.typing import ArrayLike

from workbench.cache.pool import MAX_SEQS
from workbench.cache.uninterruptible import uninterruptible
from workbench.engine.decoding import advance
from workbench.engine.engine import Engine
from workbench.engine.sampling_params import SamplingParams
from workbench.errors import WorkbenchError, one_of, whole_number
from workbench.serving.policies import POLICIES, Plan, Policy
from workbench.serving.prefixes import Prefixes, common_length
from workbench.serving.request import Request
from workbench.serving.waiting import WaitingQueue

WORTH_WAITING = 16  # tokens of shared prefix, for which a request waits until another has computed them


class Scheduler:
    """Takes over an empty engine. `budget` is the most rows in a step."""

    def __init__(
        self, engine: Engine, policy: str | Policy = "chunked", budget: int = 64, *, share_prefixes: bool = False
    ) -> None:
        if not isinstance(engine, Engine) or engine.cache.free < engine.context:
            raise WorkbenchError("A scheduler needs an engine with an empty cache. Call engine.reset() first.")
        self.engine = engine
        self.lock = engine.cache.lock
        self._cache = engine.cache
        self._policy = policy if callable(policy) else POLICIES[one_of("policy", policy, POLICIES)]
        self._budget = whole_number("budget", budget, 1)
        self._sharing = share_prefixes
        self._prefixes = Prefixes(engine.cache)
        self._waiting = WaitingQueue()
        self._running: list[Request] = []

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
        draft: str | None = None,
    ) -> Request:
        """Queue a request. One that could not fit even alone is refused."""
        params = SamplingParams(whole_number("max_tokens", max_tokens, 1), temperature, top_k, top_p, seed, draft)
        request = Request(self.engine.token_ids(prompt), params, self.engine.model.tokenizer)
        if request._cells_to_come > self.engine.context:
            raise WorkbenchError(
                f"The request can never fit: it may need {request._cells_to_come:,} cells, and the context has "
                f"{self.engine.context:,}. Shorten the prompt, lower max_tokens, or use a larger context."
            )
        with self.lock:
            self._waiting.add(request)
        return request

    @uninterruptible
    def cancel(self, request: Request) -> None:
        """Stop a request and free its cells. Its tokens so far stay."""
        if request in self._waiting or request in self._running:
            self._end(request, "cancelled")

    @uninterruptible
    def drop_prefixes(self) -> None:
        """Free the cells that only kept prompts hold."""
        for seq in list(self._prefixes.prompts):
            self._prefixes.drop(seq)

    def run(self) -> None:
        """Step until every request has ended."""
        while self.busy:
            self.step()

    @uninterruptible
    def step(self) -> Plan:
        """Admit whoever fits, and run one step of the engine. Returns who got how many rows."""
        self._admit()
        if not self._running:
            return []
        plan = self._checked(self._policy(list(self._running), self._budget))
        prefilling = [request for request, _ in plan if not request.decoding]
        given = advance(self.engine, plan, spare_rows=self._budget - sum(rows for _, rows in plan))
        for request, _ in plan:
            if request in prefilling and (request.decoding or request.finished):
                self._keep_prompt(request)
            if request.finished:
                self._end(request, "done")
        return [(request, rows) for (request, _), rows in zip(plan, given, strict=True)]

    def _keep_prompt(self, request: Request) -> None:
        if self._sharing and (seq := self._free_seq(sparing=-1)) is not None:
            self._prefixes.keep(request.seq, request.prompt, seq)

    def _admit(self) -> None:
        """In order of arrival. A request starts only if all the cells that it may need are spoken for, so none that
        has started can run out."""
        self._waiting.wake()
        while request := self._waiting.first():
            source, shared = self._longest_prefix(request)
            leader, coming = self._longest_coming(request)
            if leader and coming >= max(shared + 1, WORTH_WAITING):
                self._waiting.park_first(leader, coming)
                continue
            if (seq := self._free_seq(sparing=source)) is None:
                break
            self._cache.seq_cp(source, seq, 0, shared)
            if not self._prefixes.evict_for(
                request._cells_to_come - shared + sum(r._cells_to_come for r in self._running)
            ):
                self._cache.seq_rm(seq, 0, -1)
                break
            if shared:
                self._prefixes.touch(source)
            request.state = "running"
            request.seq = seq
            request.uncached = request.prompt[shared:]
            self._waiting.remove(request)
            self._running.append(request)
        if self._waiting and not self._running:
            raise WorkbenchError("Something else has filled the scheduler's engine. Give the scheduler one of its own.")

    def _longest_prefix(self, request: Request) -> tuple[int, int]:
        """(sequence, length). The prompt's last token is always computed, because its logits are needed."""
        if not self._sharing:
            return 0, 0
        kept = {seq: self._cache.tokens[self._cache.of(seq)] for seq in self._prefixes.prompts}
        held = kept | {other.seq: other._ids[: other._cached] for other in self._running}
        lengths = {seq: common_length(request._ids[:-1], tokens) for seq, tokens in held.items()}
        return max(lengths.items(), key=lambda item: item[1], default=(0, 0))

    def _longest_coming(self, request: Request) -> tuple[Request | None, int]:
        """The same among the prompts that are still being computed."""
        leaders = [other for other in self._running if self._sharing and not other.decoding]
        lengths = {other: common_length(request._ids[:-1], other._ids) for other in leaders}
        return max(lengths.items(), key=lambda item: item[1], default=(None, 0))

    def _free_seq(self, sparing: int) -> int | None:
        taken = self._prefixes.prompts.keys() | {request.seq for request in self._running}
        seq = min(set(range(MAX_SEQS)) - taken, default=None)
        if seq is None and (seq := next((old for old in self._prefixes.prompts if old != sparing), None)) is not None:
            self._prefixes.drop(seq)
        return seq

    def _checked(self, plan: Any) -> Plan:
        try:
            pairs = [(request, rows) for request, rows in plan if rows]
        except (TypeError, ValueError):
            raise WorkbenchError(f"A policy must return (request, rows) pairs, not {plan!r:.60}.") from None
        requests = [request for request, _ in pairs]
        if not pairs or not all(request in self._running for request in requests) or len(set(requests)) < len(requests):
            raise WorkbenchError("A policy must give rows to at least one running request, and name each only once.")
        pairs = [(request, whole_number("A request's rows", rows, 1, request.pending)) for request, rows in pairs]
        whole_number("The rows that the policy hands out", sum(rows for _, rows in pairs), 1, self._budget)
        return pairs

    def _end(self, request: Request, state: str) -> None:
        if request.state == "running":
            self._cache.seq_rm(request.seq, 0, -1)
            self._running.remove(request)
        else:
            self._waiting.remove(request)
        request.state = state
