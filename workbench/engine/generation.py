"""Prefill once, then decode token by token."""

import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from workbench.cache.cells import MAX_SEQS
from workbench.engine.prefill import DEFAULT_BATCH_SIZE
from workbench.engine.sampling import Sampler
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
    ) -> None:
        tokens = engine.model.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        self.prompt = engine._checked_prompt(tokens, mode, batch_size)
        self.max_tokens = whole_number("max_tokens", max_tokens, 0)
        self.seq = whole_number("seq", seq, 0, MAX_SEQS - 1)
        self.engine, self.sampler, self.mode, self.batch_size, self.reuse = engine, sampler, mode, batch_size, reuse
        self.cells = engine._cells
        self._check_room()

    def __iter__(self) -> Iterator[int]:
        if not self.max_tokens:
            return
        with self.engine._lock:
            token, revision = self._prefill(), self.cells.revision(self.seq)
        for count in range(1, self.max_tokens + 1):
            if token in self.engine.model.tokenizer.end_tokens:
                return
            yield token  # the lock is free here, so a reader may stop for good at any token
            with self.engine._lock:
                if count == self.max_tokens or not self._can_go_on(revision):
                    return
                token, revision = self._choose(self.engine.decode, token, self.seq), self.cells.revision(self.seq)

    def _check_room(self) -> None:
        self.cells.need(len(self.prompt), replacing=self.seq)

    def _choose(self, run: Callable[..., Any], *arguments: Any) -> int:
        """The next token after `run`. A greedy choice is made where the logits are."""
        return run(*arguments, greedy=True) if self.sampler.temperature == 0 else self.sampler(run(*arguments))

    def _prefill(self) -> int:
        self._check_room()
        kept = self._cached_prefix() if self.reuse else 0
        self.cells.truncate(self.seq, kept)
        return self._choose(self.engine.prefill, self.prompt[kept:], self.mode, self.batch_size, self.seq)

    def _cached_prefix(self) -> int:
        """How many tokens the cache has right. The last is always run again, because logits are not cached."""
        held = self.cells.of(self.seq)[: len(self.prompt) - 1]
        same = (self.cells.tokens[held] == self.prompt[: len(held)]) & (
            self.cells.positions[held] == np.arange(len(held))
        )
        return len(held) if same.all() else int(same.argmin())

    def _can_go_on(self, revision: int) -> bool:
        if self.cells.revision(self.seq) != revision:
            raise WorkbenchError(
                f"Sequence {self.seq} changed while it was generating. Give each generation its own seq=."
            )
        if not self.cells.free:
            warnings.warn(f"Generation stopped: all {self.cells.size:,} cells of the context are full.", stacklevel=2)
        return self.cells.free > 0
