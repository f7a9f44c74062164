"""One request without a scheduler: prefill its prompt, then decode token by token."""

import os
import warnings
from collections.abc import Iterator
from typing import Any

from numpy.typing import ArrayLike

from workbench.cache.cells import checked_seq
from workbench.cache.uninterruptible import uninterruptible
from workbench.engine.decoding import advance
from workbench.engine.model_runner import ModelRunner, checked_engine
from workbench.engine.prefill import DEFAULT_BATCH_SIZE, MODES, check_mode
from workbench.engine.prompt_cache import PromptCache
from workbench.engine.sampling_params import SamplingParams
from workbench.engine.sequence import Sequence
from workbench.engine.speculation import draft_engine
from workbench.errors import WorkbenchError, truth_value, whole_number


class Generation(Sequence):
    """The token ids that follow a prompt. Making one checks the input; iterating, or calling `step`, does the work.

    Between two steps, the caller may evict cells of the sequence with `seq_rm`, or shift them with `seq_add`.
    """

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
        prompt_cache: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(params, SamplingParams):
            raise WorkbenchError(f"Generation takes a wb.SamplingParams(...), not {params!r:.40}.")
        checked_engine(engine)
        check_mode(mode, batch_size)
        super().__init__(engine.token_ids(prompt), params, engine.model)
        engine.check_length(len(self.prompt) + 1, "The prompt, with one token of answer,")
        self.engine = engine
        self.lock = engine.cache.lock
        self.seq = checked_seq(seq)
        self._mode = mode
        self._batch_size = batch_size
        self._reuse = truth_value("reuse", reuse)
        most_kept = int(min(engine.context - 1, engine.length_limit - 2))
        self._keep = None if keep is None else whole_number("keep", keep, 0, most_kept)
        self._cache = engine.cache
        if keep is not None:
            self._cache.check_can_roll_over()
        self._index = engine.cache.index[self.seq]
        self._file = None if prompt_cache is None else PromptCache(engine, prompt_cache, self.prompt)
        if self._file:
            self.finish_reason = None  # even with max_tokens=0, the prompt is prefilled and saved
        self._started = False
        self._earlier_additions = 0  # to the sequence, by others before this generation started
        self._shifts = 0  # of the sequence, which `self.shift` has accounted for
        self._yielded = 0  # tokens that iterating has no need to give any more
        self.reused = self._check_fits()  # tokens of the prompt that need no prefill
        self.draft_engine = draft_engine(engine, params.draft)

    def __iter__(self) -> Iterator[int]:
        while self._yielded < len(self.tokens) or not self.finished:
            if self._yielded == len(self.tokens):
                self.step_to_next_token()
            else:  # the lock is free here, so a reader may stop for good at any token
                self._yielded += 1
                yield self.tokens[self._yielded - 1]

    def step(self) -> None:
        """Run one step of the engine, unless the generation has finished."""
        self._step()
        self._yielded = len(self.tokens)

    def step_to_next_token(self) -> None:
        """Step until the answer grows or ends. The lock is held throughout, so nobody takes the prompt's cells."""
        count = len(self.tokens)
        with self.lock:
            while len(self.tokens) == count and not self.finished:
                self._step()

    def next_rows(self, most: int) -> tuple[list[int], list[bool]]:
        """Let the prefill mode cut the next step. It sees one more token, to tell whether the prompt goes on."""
        step: Any = next(MODES[self._mode](self.pending_tokens(most + 1), self.position, self.seq, most))
        return step.tokens, step.want_logits

    def _step(self) -> None:
        if self.finished:
            return
        with self.lock:
            if self._started and self.limit:  # an interrupted `_prefill_only` starts again
                self._follow_edits()
            else:
                self._start()
            if self.decoding and self._room() < 1:
                self._roll_over_or_finish()
            if not self.limit:
                self._prefill_only()
            if not self.finished:
                advance(self.engine, [(self, self._batch_size)], spare_rows=self._room() - 1)
            if self.error:
                raise self.error
            if self._file and self.computed == len(self.prompt):
                self._file.save(self.seq)
        if self.finished and self._cache.lookup == "verify":
            self._cache.verifier.report()

    def _prefill_only(self) -> None:
        self.engine.prefill(self.prompt[self.computed :], self._mode, self._batch_size, self.seq)
        self.computed = len(self.prompt)
        self.finish("length")

    def _check_fits(self) -> int:
        """Refuse a prompt that the cache cannot take. Returns how many of its tokens are computed already."""
        with self.lock:
            kept = self._kept()
            self._cache.need(len(self.prompt) - kept, self._index.cells[kept:], self.seq)
            return max(kept, self._file.reusable if self._file else 0)

    def _kept(self) -> int:
        """Return how many of the sequence's cells stay. The last token always runs, because logits are not cached."""
        return self._cache.reusable(self.seq, self.prompt[:-1]) if self._reuse else 0

    @uninterruptible
    def _start(self) -> None:
        """Put the start of the prompt in place of what the sequence holds, as far as it is computed already."""
        self.reused = self._check_fits()
        if self._file and self._file.reusable > self._kept():
            self._cache.need(len(self.prompt), self._index.cells, self.seq)
            self._file.restore(self.seq)
        self.computed = self._cache.truncate(self.seq, self.reused)
        self._cache.expect_prompt(self.seq, self.prompt[self.computed :])
        self._earlier_additions = self._index.additions - self.computed
        self._shifts = self._index.shifts
        self._started = True

    def _follow_edits(self) -> None:
        """Evicted cells leave a gap in the positions. After a shift, the answer goes on behind the last cell."""
        was_emptied = self.computed and not self._index.count
        if was_emptied or self._index.additions != self._earlier_additions + self.computed:
            raise WorkbenchError(
                f"Sequence {self.seq} changed while it was generating: it was emptied, or got other tokens. Between "
                "steps you may remove some of its cells, or shift them. Give each generation its own seq=."
            )
        if self._index.shifts != self._shifts:
            self.shift = self._index.next_position - self.computed
            self._shifts = self._index.shifts

    def _room(self) -> int:
        """Return how many more rows fit: in the free cells, and with the token that they give, in max_model_len."""
        return int(min(self._cache.free, self.engine.length_limit - self._index.count - 1))

    @uninterruptible
    def _roll_over_or_finish(self) -> None:
        if self._keep is not None:
            self._cache.roll_over(self.seq, self._keep)
            self.shift = self._index.next_position - self.computed
        if self._room() < 1:
            self.finish("length")
            cause = f"the sequence has reached max_model_len, {self.engine.max_model_len:,} tokens"
            if not self._cache.free:
                cause = f"all {self._cache.size:,} cells of the context are full"
            warnings.warn(f"Generation stopped before max_tokens: {cause}. Raise that, or pass keep=.", stacklevel=1)


class TextStream(Iterator[str]):
    """What `engine.generate` returns: it yields the answer's text, piece by piece, and says how the answer ended."""

    def __init__(self, generation: Generation) -> None:
        assert generation.detokenizer
        self._generation = generation
        self._pieces = generation.detokenizer.pieces
        self._yielded = 0

    def __next__(self) -> str:
        while self._yielded == len(self._pieces):
            if self._generation.finished:
                raise StopIteration
            self._generation.step_to_next_token()
        self._yielded += 1
        return self._pieces[self._yielded - 1]

    @property
    def text(self) -> str:
        return self._generation.text

    @property
    def tokens(self) -> list[int]:
        return self._generation.tokens

    @property
    def finish_reason(self) -> str | None:
        return self._generation.finish_reason

    @property
    def logprobs(self) -> list[float] | None:
        return self._generation.logprobs

    @property
    def top_logprobs(self) -> list[dict[int, float]] | None:
        return self._generation.top_logprobs
