"""The model runner: a model, a KV cache, and the steps that fill it. `Engine` adds generation and inspection."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike

from workbench.backends.factory import make_backend
from workbench.backends.protocol import NON_FINITE, Backend, Batch, Forward
from workbench.backends.reference import Reference
from workbench.cache.cells import checked_seq
from workbench.cache.pool import MAX_POSITION
from workbench.engine.cache import Cache
from workbench.engine.forward import forward
from workbench.engine.ngrams import previous_tokens
from workbench.engine.prefill import DEFAULT_BATCH_SIZE, MODES, check_mode
from workbench.engine.sampling_params import non_finite_logits
from workbench.engine.step import CheckedStep, SampledStep, Step, check, place
from workbench.errors import WorkbenchError, instance_of, whole_number, whole_numbers
from workbench.model.model import Model

DEFAULT_CONTEXT = 2048
SETTINGS = ("threads", "device", "cuda_graphs", "kv_type", "replay")


class LongContextWarning(UserWarning):
    """It does not concern a pool that several shorter sequences share."""


def checked_engine(engine: Any, name: str = "engine") -> "ModelRunner":
    return instance_of(name, engine, ModelRunner, "an engine, such as wb.Engine(model)")


class ModelRunner:
    """Runs steps on a model. `context` is the number of cells, which all sequences share."""

    def __init__(
        self,
        model: Model,
        backend: str | Reference = "numba",
        context: int | None = None,
        *,
        threads: int | None = None,
        device: str = "auto",
        cuda_graphs: bool | None = None,
        lookup: str | None = None,
        kv_type: str | None = None,
        replay: bool = True,
    ) -> None:
        if not isinstance(model, Model):
            raise WorkbenchError(f"Engine takes a model from wb.load(), not {model!r:.60}.")
        trained = model.config.context
        context = whole_number(
            "context", min(DEFAULT_CONTEXT, trained) if context is None else context, 1, MAX_POSITION
        )
        self.model = model
        self.backend = str(backend)
        self._functions = backend if isinstance(backend, Reference) else Reference()
        self._choice = backend
        self._drafters: WeakValueDictionary[Model, Self] = WeakValueDictionary()
        self._last_drafter: Self | None = None
        self._make_backend = functools.partial(make_backend, backend, model, model.ropes(context), kv_type, replay)
        self._start(self._make_backend(context, threads, device, cuda_graphs), context, lookup)
        if context > trained:
            message = f"The context exceeds the {trained:,} tokens that {model.name} was trained on."
            warnings.warn(message, LongContextWarning, stacklevel=2)

    def _start(self, backend: Backend, context: int, lookup: str | None) -> None:
        self._backend = backend
        self._forward: Forward = forward
        self.context = context
        self.device = backend.device
        self.threads = backend.threads
        self.cuda_graphs = backend.cuda_graphs
        self.replay = backend.replay
        self.kv_type = backend.kv.kv_type
        self.kernels = backend.kernel_path
        self.precision = backend.precision
        self.cache = Cache(context, lookup, backend, self.model.config.vocab_size, self.model.tokenizer.bos)

    def scratch_for(self, context: int) -> Self:
        """An engine that computes as this one does, with an empty cache of its own and without CUDA graphs."""
        if context > self.context:
            raise WorkbenchError(
                f"The context is too small: {context:,} tokens do not fit in {self.context:,} cells. "
                "Use a larger context, or shorten the input."
            )
        other = copy.copy(self)
        other._start(self._make_backend(context, self.threads, self.device, False), context, "index")
        other._forward = self._forward  # a trace goes on
        return other

    def resized(self, context: int, model: Model | None = None) -> Self:
        """An empty engine with all the same settings, but another number of cells, or another model."""
        settings: dict[str, Any] = {name: getattr(self, name) for name in SETTINGS}
        return type(self)(model or self.model, self._choice, context, lookup=self.cache.lookup, **settings)

    def drafter(self, model: Model) -> Self:
        """The engine on which `model` guesses for this one. It is kept while it is the latest, or in use."""
        drafter = self._drafters.get(model)
        if drafter is None:
            if (token := self.model.tokenizer.first_difference(model.tokenizer)) is not None:
                raise WorkbenchError(
                    f"{model.name} cannot draft for {self.model.name}: their vocabularies differ, from token {token:,} "
                    'on. Take a smaller model of the same family, or draft="lookup".'
                )
            with warnings.catch_warnings(action="ignore", category=LongContextWarning):  # only its guesses would suffer
                drafter = self.resized(self.context, model)
            self._drafters[model] = drafter
        self._last_drafter = drafter
        return drafter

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

    @property
    def steps(self) -> int:
        """Steps so far, with a graph or without."""
        return self._backend.counts.steps

    def clock(self) -> float:
        """Seconds on a clock that stands still while a CUDA graph is captured."""
        return self._backend.counts.clock()

    def wait(self) -> None:
        """Return once the device has done all that it was asked to."""
        self._backend.wait()

    @contextlib.contextmanager
    def _wrapped(self, wrap: Callable[[Forward], Forward]) -> Iterator[None]:
        """Run `wrap(the forward pass)` in its place, for as long as the block lasts."""
        inner = self._forward
        self._forward = wrap(inner)
        try:
            yield
        finally:
            self._forward = inner

    def step(self, step: Step) -> Any:
        """One forward pass. Returns (rows that want logits, vocabulary). It happens whole or not at all."""
        with self.cache.lock:
            checked = check(step, self.model.config.vocab_size, self.cache)
            before = self.cache.mark(list(checked.rows_of))
            try:
                eager = self._forward is not forward  # whoever wraps the forward pass wants to see it run
                batch = self._batch(checked)
                if isinstance(step, SampledStep):
                    batch = replace(batch, draws=np.array(step.draws, np.float64))
                answer = self._backend.run(self._forward, batch, step.greedy, eager)
                self._backend.counts.steps += 1
                if step.greedy and NON_FINITE in answer:
                    raise non_finite_logits()
                return answer
            except BaseException:
                self.cache.undo_appends(before)
                raise

    def _batch(self, step: CheckedStep) -> Batch:
        batch = place(step, self.cache, self.model.config.distinct_windows)
        ngrams = self.model.config.ngrams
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
        check_mode(mode, batch_size)
        ids = self._checked_ids(tokens)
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

    def token_ids(self, prompt: str | ArrayLike) -> list[int]:
        """Text or token ids, as checked ids. Text that cannot fit is refused before any time goes into cutting it."""
        if not isinstance(prompt, str):
            return self._checked_ids(prompt)
        if len(prompt) > self.context * self.model.tokenizer.longest_token:
            raise WorkbenchError(
                f"The context is too small: a prompt of {len(prompt):,} characters can never fit in "
                f"{self.context:,} cells. Use a larger context, or shorten the input."
            )
        return self._checked_ids(self.model.tokenizer.encode(prompt))

    def _checked_ids(self, tokens: ArrayLike) -> list[int]:
        ids = whole_numbers("Token ids", tokens, 0, self.model.config.vocab_size - 1).tolist()
        if not ids:
            raise WorkbenchError("The prompt is empty. Give at least one token.")
        return ids
