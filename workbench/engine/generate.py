"""One request that has the engine to itself: prefill once, then decode token by token."""

import warnings
from collections.abc import Iterator

from numpy.typing import ArrayLike

from workbench.cache.cells import checked_seq
from workbench.engine.decoding import Sequence, advance
from workbench.engine.model_runner import ModelRunner, checked_engine
from workbench.engine.prefill import DEFAULT_BATCH_SIZE, check_mode
from workbench.engine.sampling_params import SamplingParams
from workbench.errors import WorkbenchError, truth_value, whole_number
from workbench.model.model import Model


class Generation(Sequence):
    """The token ids that follow a prompt. Making one checks the input; iterating, or `step`, does the work."""

    def __init__(
        self,
        engine: ModelRunner,
        prompt: str | ArrayLike,
        params: SamplingParams,
        *,
        mode: str = "batched",
        batch_size: int = DEFAULT_BATCH_SIZE,
        seq: int = 0,
        reuse: bool = False,
        keep: int | None = None,
    ) -> None:
        if not isinstance(params, SamplingParams):
            raise WorkbenchError(f"Generation takes a wb.SamplingParams(...), not {params!r:.40}.")
        checked_engine(engine)
        check_mode(mode, batch_size)
        super().__init__(engine.token_ids(prompt), params, mode)
        if isinstance(params.draft, Model):
            engine.drafter(params.draft)
        self.engine = engine
        self.seq = checked_seq(seq)
        self._batch_size = batch_size
        self._reuse = truth_value("reuse", reuse)
        self._keep = None if keep is None else whole_number("keep", keep, 0, engine.context - 1)
        self._cache = engine.cache
        self._index = engine.cache.index[self.seq]
        self._revision: int | None = None  # of the sequence, after our last step
        self.reused = self._check_fits()  # tokens of the prompt that need no prefill

    def __iter__(self) -> Iterator[int]:
        while not self.finished:
            count = len(self.tokens)
            with self._cache.lock:  # over the whole prompt, so that nobody takes its cells halfway
                while len(self.tokens) == count and not self.finished:
                    self.step()
            yield from self.tokens[count:]  # the lock is free here, so a reader may stop for good at any token
        if self._cache.lookup == "verify":
            self._cache.verifier.report()

    def step(self) -> None:
        """Run one step of the engine, unless the generation has finished."""
        if self.finished:
            return
        with self._cache.lock:
            if self._revision is None:
                self._start()
            elif self._revision != self._index.revision:
                raise WorkbenchError(
                    f"Sequence {self.seq} changed while it was generating. Give each generation its own seq=."
                )
            if self.decoding and not self._make_space():
                self.finished = True
                return
            advance(self.engine, [(self, self._batch_size)], spare_rows=self._cache.free - 1)
            self._revision = self._index.revision

    def _start(self) -> None:
        self.reused = self._check_fits()
        self._cache.seq_rm(self.seq, self.reused, -1)
        self.uncached = self.prompt[self.reused :]

    def _check_fits(self) -> int:
        """Returns how many of the sequence's cells stay."""
        with self._cache.lock:
            kept = self._cached_prefix() if self._reuse else 0
            self._cache.need(len(self.prompt) - kept, self._index.cells[kept:], self.seq)
            return kept

    def _cached_prefix(self) -> int:
        """How many tokens the cache has right. The last is always run again, because logits are not cached."""
        exact = self._index.exact
        if self._index.place_of(exact) > exact:  # a second cell stands at the last exact position
            exact -= 1
        held = self._index.cells[: min(exact, len(self.prompt) - 1)]
        same = self._cache.tokens[held] == self.prompt[: len(held)]
        return len(held) if same.all() else int(same.argmin())

    def _make_space(self) -> bool:
        if not self._cache.free and self._keep is not None:
            self._cache.roll_over(self.seq, self._keep)
        if not self._cache.free:
            warnings.warn(f"Generation stopped: all {self._cache.size:,} cells of the context are full.", stacklevel=3)
        return self._cache.free > 0
