"""The engine: a model, a KV cache, and the steps that fill it."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from workbench.backends.choice import make_backend
from workbench.backends.protocol import BROKEN, Batch, Forward
from workbench.cache.cells import checked_seq
from workbench.cache.pool import MAX_POSITION
from workbench.engine.cache import Cache
from workbench.engine.forward import forward
from workbench.engine.generation import Generation
from workbench.engine.ngrams import previous_tokens
from workbench.engine.prefill import DEFAULT_BATCH_SIZE, MODES
from workbench.engine.sampling import Sampler, broken_logits
from workbench.engine.step import CheckedStep, Step, check, place
from workbench.errors import WorkbenchError, one_of, whole_number, whole_numbers
from workbench.model.model import Model

DEFAULT_CONTEXT = 2048


class Engine:
    """Runs steps on a model. `context` is the number of cells, which all sequences share."""

    def __init__(
        self,
        model: Model,
        backend: str = "numba",
        context: int | None = None,
        *,
        threads: int | None = None,
        device: str = "auto",
        cuda_graphs: bool | None = None,
        lookup: str | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise WorkbenchError(f"Engine takes a model from wb.load(), not {model!r:.60}.")
        trained = model.config.context
        self.model, self.backend = model, backend
        self.context = whole_number(
            "context", min(DEFAULT_CONTEXT, trained) if context is None else context, 1, MAX_POSITION
        )
        self._backend = make_backend(backend, model, self.context, threads, device, cuda_graphs)
        self.device, self.threads, self.cuda_graphs = (
            self._backend.device,
            self._backend.threads,
            self._backend.cuda_graphs,
        )
        self._forward: Forward = forward
        self.cache = Cache(self.context, lookup, self._backend, model.config.vocab_size)
        if self.context > trained:
            warnings.warn(f"The context exceeds the {trained:,} tokens that {model.name} was trained on.", stacklevel=2)

    def __repr__(self) -> str:
        return f"<Engine for {self.model.name}: {self.backend} on {self.device}, {self.context:,} cells>"

    @property
    def captures(self) -> int:
        """CUDA graphs recorded so far."""
        return self._backend.counts.captures

    @property
    def replays(self) -> int:
        """Steps that a CUDA graph has run."""
        return self._backend.counts.replays

    def step(self, step: Step) -> Any:
        """One forward pass. Returns (rows that want logits, vocabulary). It happens whole or not at all."""
        with self.cache.lock:
            checked = check(step, self.model.config.vocab_size, self.cache)
            before = self.cache.mark(list(checked.rows_of))
            try:
                answer = self._backend.run(self._forward, self._batch(checked), step.greedy)
                if step.greedy and BROKEN in answer:
                    raise broken_logits()
                return answer
            except BaseException:
                self.cache.undo_appends(before)
                raise

    def _batch(self, step: CheckedStep) -> Batch:
        batch, ngrams = place(step, self.cache, self.model.config.window), self.model.config.ngrams
        if ngrams is None:
            return batch
        previous = previous_tokens(step, self.cache, ngrams.size - 1)
        return replace(batch, ngram_rows=ngrams.rows(step.tokens, previous, self.model.tokenizer.eos or 0))

    def prefill(
        self,
        tokens: ArrayLike,
        mode: str = "batched",
        batch_size: int = DEFAULT_BATCH_SIZE,
        seq: int = 0,
        *,
        greedy: bool = False,
    ) -> Any:
        """Append `tokens` to a sequence. Returns the last one's logits, or if `greedy` the best token."""
        ids = self._checked_prompt(tokens, mode, batch_size)
        with self.cache.lock:
            start = self.length(seq)
            whole_number("The last position", start + len(ids) - 1, 0, MAX_POSITION)
            self.cache.need(len(ids))
            for step in MODES[mode](ids, start, seq, batch_size):
                answer = self.step(replace(step, greedy=greedy))
        return int(answer[-1]) if greedy else answer[-1]

    def decode(self, token: int, seq: int = 0, *, greedy: bool = False) -> Any:
        """Append one token. Returns its logits: (vocabulary,); or if `greedy`, the best token."""
        token = whole_number("The token id", token, 0, self.model.config.vocab_size - 1)
        with self.cache.lock:
            answer = self.step(Step([token], [self.length(seq)], [seq], [True], greedy))[0]
        return int(answer) if greedy else answer

    def length(self, seq: int = 0) -> int:
        """The position that the sequence's next token gets. Without gaps, that is the number of its tokens."""
        with self.cache.lock:
            return self.cache.next_position(checked_seq(seq))

    def reset(self) -> None:
        """Empty every sequence."""
        self.cache.seq_rm(-1)

    def generate(
        self,
        prompt: str | ArrayLike,
        max_tokens: int = 128,
        temperature: float = 0.0,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        mode: str = "batched",
        batch_size: int = DEFAULT_BATCH_SIZE,
        seq: int = 0,
        reuse: bool = False,
        keep: int | None = None,
        draft: str | None = None,
    ) -> Iterator[str]:
        """Stream the text that follows `prompt`, which replaces what the sequence held.

        It ends at an end token, after `max_tokens`, or with a warning when the context is full. With `keep`, a full
        context rolls over instead: its first `keep` tokens stay, and the older half of the rest is dropped.
        With `reuse`, cells that already hold the start of the prompt are kept.
        With `draft="lookup"`, steps also check guesses: the same text, sooner where it repeats the prompt.
        """
        sampler = Sampler(temperature, top_k, top_p, seed)
        return self.model.tokenizer.stream(
            Generation(self, prompt, max_tokens, sampler, mode, batch_size, seq, reuse, keep, draft)
        )

    def _tokens_of(self, prompt: str | ArrayLike) -> ArrayLike:
        """Text that cannot fit however it is cut is refused before any time goes into cutting it."""
        if not isinstance(prompt, str):
            return prompt
        if len(prompt) > self.context * self.model.tokenizer.longest_token:
            raise WorkbenchError(
                f"The context is too small: a prompt of {len(prompt):,} characters can never fit in "
                f"{self.context:,} cells. Use a larger context, or shorten the input."
            )
        return self.model.tokenizer.encode(prompt)

    def _checked_prompt(self, tokens: ArrayLike, mode: str, batch_size: int) -> list[int]:
        one_of("mode", mode, MODES)
        whole_number("batch_size", batch_size, 1)
        ids = whole_numbers("Token ids", tokens, 0, self.model.config.vocab_size - 1).tolist()
        if not ids:
            raise WorkbenchError("The prompt is empty. Give at least one token.")
        return ids
