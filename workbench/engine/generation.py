"""Prefill once, then decode token by token."""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench.cache.cells import checked_seq
from workbench.engine.prefill import DEFAULT_BATCH_SIZE
from workbench.engine.sampling import Sampler
from workbench.engine.speculation import accept, checked_draft, guess
from workbench.engine.step import Step
from workbench.errors import WorkbenchError, whole_number

if TYPE_CHECKING:
    from workbench.engine.engine import Engine


class Generation:
    """The token ids that follow a prompt. Making one checks the input; iterating does the work."""

    def __init__(
        self,
        engine: "Engine",
        prompt: str | ArrayLike,
        max_tokens: int,
        sampler: Sampler,
        mode: str = "batched",
        batch_size: int = DEFAULT_BATCH_SIZE,
        seq: int = 0,
        reuse: bool = False,
        keep: int | None = None,
        draft: str | None = None,
    ) -> None:
        self.prompt = engine._checked_prompt(engine._tokens_of(prompt), mode, batch_size)
        self.max_tokens = whole_number("max_tokens", max_tokens, 0)
        self.seq = checked_seq(seq)
        self.keep = None if keep is None else whole_number("keep", keep, 0, engine.context - 1)
        self.engine, self.sampler, self.mode, self.batch_size, self.reuse = engine, sampler, mode, batch_size, reuse
        self.cells, self.index = engine.cache, engine.cache.index[self.seq]
        self.drafts = checked_draft(draft)
        self.made: list[int] = []
        self.checks: list[tuple[int, int]] = []  # for each decode step: (guesses, right ones)
        self.reused = self._check_room()  # tokens of the prompt that need no prefill

    def __iter__(self) -> Iterator[int]:
        yield from self._tokens()
        if self.cells.lookup == "verify":
            self.cells.verifier.report()

    def _tokens(self) -> Iterator[int]:
        if not self.max_tokens:
            return
        with self.cells.lock:
            tokens, revision = [self._prefill()], self.index.revision
        while True:
            for token in tokens:
                if token in self.engine.model.tokenizer.end_tokens:
                    return
                self.made.append(token)
                yield token  # the lock is free here, so a reader may stop for good at any token
            with self.cells.lock:
                if len(self.made) == self.max_tokens or not self._can_go_on(revision):
                    return
                tokens, revision = self._decode(), self.index.revision

    def _decode(self) -> list[int]:
        """One step. It gives one token, and one more for each guess that was right."""
        room = min(self.max_tokens - len(self.made), self.cells.free) - 1
        guesses = guess(self._context(), room) if self.drafts else []
        start, rows, greedy = self.engine.length(self.seq), 1 + len(guesses), self.sampler.temperature == 0
        step = Step([self.made[-1], *guesses], range(start, start + rows), [self.seq] * rows, [True] * rows, greedy)
        ends = self.engine.model.tokenizer.end_tokens
        tokens = accept(self.engine.step(step), guesses, int if greedy else self.sampler, ends)
        if len(tokens) < rows:
            self.cells.seq_rm(self.seq, start + len(tokens), -1)
        self.checks.append((len(guesses), len(tokens) - 1))
        return tokens

    def _context(self) -> NDArray[np.int32]:
        """The tokens that the model sees. After a rollover they are fewer than the whole text."""
        return np.append(self.cells.tokens[self.index.cells], self.made[-1])

    def _check_room(self) -> int:
        """Returns how many of the sequence's cells stay."""
        with self.cells.lock:
            kept = self._cached_prefix() if self.reuse else 0
            self.cells.need(len(self.prompt) - kept, self.index.cells[kept:], self.seq)
            return kept

    def _prefill(self) -> int:
        kept = self._check_room()
        self.cells.seq_rm(self.seq, kept, -1)
        greedy = self.sampler.temperature == 0  # then the choice is made where the logits are
        answer = self.engine.prefill(self.prompt[kept:], self.mode, self.batch_size, self.seq, greedy=greedy)
        return answer if greedy else self.sampler(answer)

    def _cached_prefix(self) -> int:
        """How many tokens the cache has right. The last is always run again, because logits are not cached."""
        exact = self.index.exact
        if self.index.place_of(exact) > exact:  # a second cell stands at the last exact position
            exact -= 1
        held = self.index.cells[: min(exact, len(self.prompt) - 1)]
        same = self.cells.tokens[held] == self.prompt[: len(held)]
        return len(held) if same.all() else int(same.argmin())

    def _can_go_on(self, revision: int) -> bool:
        if self.index.revision != revision:
            raise WorkbenchError(
                f"Sequence {self.seq} changed while it was generating. Give each generation its own seq=."
            )
        if not self.cells.free and self.keep is not None:
            self.cells.roll_over(self.seq, self.keep)
        if not self.cells.free:
            warnings.warn(f"Generation stopped: all {self.cells.size:,} cells of the context are full.", stacklevel=2)
        return self.cells.free > 0
