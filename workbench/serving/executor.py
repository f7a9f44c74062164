"""What a scheduler needs of an engine. The simulator offers the same, with a cost model in place of the engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any, Protocol

from numpy.typing import ArrayLike

from workbench.engine.decoding import advance
from workbench.engine.engine import Engine
from workbench.engine.sampling_params import SamplingParams
from workbench.engine.speculation import draft_engine
from workbench.serving.policies import Plan
from workbench.serving.request import Request


class Cache(Protocol):
    """The part of `KVCache` that the scheduler uses. `cache/kv_cache.py` describes these methods."""

    @property
    def lock(self) -> AbstractContextManager[Any]: ...

    @property
    def free(self) -> int: ...

    @property
    def max_sequences(self) -> int: ...

    def expect_prompt(self, seq: int, tokens: list[int]) -> None: ...

    def can_fit(self, tokens: int) -> bool: ...

    def fork(self, source: int, target: int, length: int) -> int: ...

    def release(self, seq: int) -> None: ...

    def held_only_by(self, seqs: Collection[int]) -> int: ...


class Executor(ABC):
    """Runs the steps that a scheduler plans."""

    cache: Cache
    context: int  # the cells of the cache
    vocab_size: int
    length_limit = math.inf  # max_model_len, if the engine was given one

    @abstractmethod
    def make_request(self, prompt: str | ArrayLike, params: SamplingParams) -> Request:
        """Check a prompt and its options, and return them as a request."""

    @abstractmethod
    def advance(self, plan: Plan, spare_rows: int) -> list[int]:
        """Run one step, and give its requests their tokens. Returns the rows that each request really had."""

    @abstractmethod
    def clock(self) -> float:
        """Return the time in seconds."""

    @abstractmethod
    def skip_to(self, second: float) -> None:
        """Move the clock on, in place of waiting."""


class EngineExecutor(Executor):
    """Runs the steps on a real engine, through the decode loop in `engine/decoding.py`."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.cache = engine.cache
        self.context = engine.context
        self.vocab_size = engine.model.config.vocab_size
        self.length_limit = engine.length_limit
        self._offset = -engine.clock()

    def make_request(self, prompt: str | ArrayLike, params: SamplingParams) -> Request:
        request = Request(self.engine.token_ids(prompt), params, self.engine.model)
        self.engine.check_length(len(request.prompt) + params.max_tokens, "The request, with all its max_tokens,")
        request.draft_engine = draft_engine(self.engine, params.draft)
        return request

    def advance(self, plan: Plan, spare_rows: int) -> list[int]:
        return advance(self.engine, plan, spare_rows)

    def clock(self) -> float:
        return self.engine.clock() + self._offset

    def skip_to(self, second: float) -> None:
        self._offset += max(0, second - self.clock())
