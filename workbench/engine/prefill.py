"""The prefill modes. They differ only in how they cut a prompt into steps, and in which rows get logits."""

from collections.abc import Callable, Iterator

from workbench.engine.step import Step
from workbench.errors import one_of, whole_number

DEFAULT_BATCH_SIZE = 512


def naive(tokens: list[int], start: int, seq: int, batch_size: int) -> Iterator[Step]:
    """Treat the prompt like generated text: one token a step, and logits for each."""
    for i, token in enumerate(tokens):
        yield Step([token], [start + i], [seq], want_logits=[True])


def split(tokens: list[int], start: int, seq: int, batch_size: int) -> Iterator[Step]:
    """Still one token a step, but only the last gets logits: nobody reads the others."""
    for i, token in enumerate(tokens):
        yield Step([token], [start + i], [seq], want_logits=[i == len(tokens) - 1])


def batched(tokens: list[int], start: int, seq: int, batch_size: int) -> Iterator[Step]:
    """Many tokens a step, so that each weight that is read serves them all."""
    for first in range(0, len(tokens), batch_size):
        rows = range(first, min(first + batch_size, len(tokens)))
        yield Step(
            tokens=[tokens[i] for i in rows],
            positions=[start + i for i in rows],
            seqs=[seq] * len(rows),
            want_logits=[i == len(tokens) - 1 for i in rows],
        )


MODES: dict[str, Callable[[list[int], int, int, int], Iterator[Step]]] = {
    "naive": naive,
    "split": split,
    "batched": batched,
}


def check_mode(mode: str, batch_size: int) -> None:
    one_of("mode", mode, MODES)
    whole_number("batch_size", batch_size, 1)
