"""What a scheduler needs of an engine. The simulator gives it the same, with a cost model in place of the engine."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any, Protocol

from numpy.typing import ArrayLike

from workbench.engine.decoding import advance
from workbench.engine.engine import Engine
from workbench.serving.policies import Plan
from workbench.tokenizer.tokenizer import Tokenizer


class Cache(Protocol):
    """The part of `Cells` that serving uses."""

    @property
    def lock(self) -> AbstractContextManager[Any]: ...

    @property
    def free(self) -> int: ...

    def seq_cp(self, src: int, dst: int, p0: int = 0, p1: int = -1) -> None: ...

    def seq_rm(self, seq: int, p0: int = 0, p1: int = -1) -> None: ...

    def held_only_by(self, seqs: Collection[int]) -> int: ...


class Executor(ABC):
    cache: Cache
    context: int
    vocab_size: int
    tokenizer: Tokenizer | None = None

    @abstractmethod
    def token_ids(self, prompt: str | ArrayLike) -> list[int]: ...

    @abstractmethod
    def advance(self, plan: Plan, spare_rows: int) -> list[int]:
        """Run one step, and give its requests their tokens. Returns the rows that each really had."""

    @abstractmethod
    def clock(self) -> float:
        """In seconds."""

    @abstractmethod
    def skip_to(self, second: float) -> None:
        """Move the clock on, in place of waiting."""


class EngineExecutor(Executor):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.cache = engine.cache
        self.context = engine.context
        self.vocab_size = engine.model.config.vocab_size
        self.tokenizer = engine.model.tokenizer
        self._offset = -engine.clock()

    def token_ids(self, prompt: str | ArrayLike) -> list[int]:
        return self.engine.token_ids(prompt)

    def advance(self, plan: Plan, spare_rows: int) -> list[int]:
        return advance(self.engine, plan, spare_rows)

    def clock(self) -> float:
        return self.engine.clock() + self._offset

    def skip_to(self, second: float) -> None:
        self._offset += max(0, second - self.clock())
