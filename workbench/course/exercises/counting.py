"""Lists and engines that count an answer's work. Checkers use counts, because times depend on the machine."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from workbench.backends.protocol import Draw, Floats
from workbench.cache.views import Prepared
from workbench.course.exercises.judge import Wrong, tiny_model
from workbench.engine.engine import Engine


class CountedList(list[Any]):
    """A list that counts how many of its items are read, whether by index, by slice or by iteration."""

    reads = 0

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        self.reads += len(found) if isinstance(index, slice) else 1
        return found

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __reversed__(self) -> Iterator[Any]:
        return (self[index] for index in reversed(range(len(self))))

    def __contains__(self, item: object) -> bool:
        return any(own == item for own in self)

    def __eq__(self, other: object) -> bool:
        return list(self) == other

    def index(self, item: Any, *bounds: Any) -> int:
        return list(self).index(item, *bounds)

    def count(self, item: Any) -> int:
        return list(self).count(item)

    def copy(self) -> list[Any]:
        return list(self)

    def remove(self, item: Any) -> None:
        del self[self.index(item)]


class CountingEngine(Engine):
    """An engine that records how many rows each step had, and how many of them got logits. It compiles nothing."""

    def __init__(self, without: Iterable[str] = ()) -> None:
        """`without` names the methods that would do the exercise for the reader."""
        super().__init__(tiny_model(), "reference", 128)
        self.rows: list[int] = []
        self.logit_rows = 0
        for name in {"generate", "inspect", "scratch_for", *without}:
            setattr(self, name, lambda *_, name=name, **__: self._refuse(name))

    def _refuse(self, name: str) -> None:
        raise Wrong(
            f"Your function uses `engine.{name}`, which would do the work for you. Write it with `engine.step`."
        )

    def execute(self, prepared: Prepared, as_tokens: bool = False, draws: Sequence[Draw] = ()) -> Any:
        self.rows.append(len(prepared.step.tokens))
        self.logit_rows += len(prepared.step.wanted)
        return super().execute(prepared, as_tokens, draws)


def same_logits(got: Any, expected: Floats) -> bool:
    return np.shape(got) == expected.shape and bool(np.allclose(got, expected, atol=1e-4 * np.ptp(expected)))


def greedy_tokens(prompt: list[int], count: int) -> list[int]:
    engine = CountingEngine()
    tokens = [engine.prefill(prompt, greedy=True)]
    while len(tokens) < count:
        tokens.append(engine.decode(tokens[-1], greedy=True))
    return tokens


def log_probabilities(tokens: list[int]) -> Floats:
    """Return the log-probabilities of the token after `tokens`, computed from an empty cache."""
    logits = CountingEngine().prefill(tokens).astype(np.float64)
    return logits - np.logaddexp.reduce(logits)
