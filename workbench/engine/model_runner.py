"""The model runner: a model, a backend and a KV cache, and the steps that fill the cache.

A step has three parts. `prepare` checks it and finds cells for its rows, `execute` runs the forward pass, and
`cache.commit` adds the rows to their sequences. `step` does all three. The decode loop calls them one by one, because
it samples before it commits.
"""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

from numpy.typing import ArrayLike

from workbench.backends.factory import BackendSettings, make_backend
from workbench.backends.overrides import Functions, Overrides, checked_overrides
from workbench.backends.protocol import NON_FINITE, Batch, Draw, Forward
from workbench.backends.reference import Reference
from workbench.cache.cells import MAX_POSITION, checked_seq
from workbench.cache.hybrid import HybridCache
from workbench.cache.kv_cache import KVCache
from workbench.cache.states import state_slots as count_state_slots
from workbench.cache.views import Prepared
from workbench.engine import ngrams
from workbench.engine.forward import forward
from workbench.engine.prefill import DEFAULT_BATCH_SIZE, MODES, check_mode
from workbench.engine.step import Step, check
from workbench.errors import WorkbenchError, instance_of, whole_number, whole_numbers
from workbench.model.model import Model

DEFAULT_CONTEXT = 2048


class LongContextWarning(UserWarning):
    """The engine lets a sequence grow past the model's trained length. That is harmless unless one grows that long."""


def checked_engine(engine: Any, name: str = "engine") -> "ModelRunner":
    return instance_of(name, engine, ModelRunner, "an engine, such as wb.Engine(model)")


class NonFiniteLogits(WorkbenchError):
    pass


def non_finite_logits() -> NonFiniteLogits:
    return NonFiniteLogits(
        "The logits hold NaN or inf, so the weights are damaged. Download or convert the model again. "
        "If you replaced an operation with your own, look there first: a row that may see no cell gives NaN."
    )


class ModelRunner:
    """Runs steps on a model. docs/api.md describes the arguments.

    `context` is the number of cells in the KV cache, which all sequences share. `max_model_len` is the most tokens that
    one sequence may have. Without it, a sequence may fill all cells.
    """

    def __init__(
        self,
        model: Model,
        backend: str | Reference = "numba",
        context: int | None = None,
        *,
        max_model_len: int | None = None,
        overrides: Functions | None = None,
        threads: int | None = None,
        device: str = "auto",
        cuda_graphs: bool | None = None,
        lookup: str | None = None,
        kv_type: str | None = None,
        replay: bool = True,
        state_slots: int | None = None,
        checkpoint_every: int | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise WorkbenchError(f"Engine takes a model from wb.load(), not {model!r:.60}.")
        trained = model.config.context
        if max_model_len is not None:
            max_model_len = whole_number("max_model_len", max_model_len, 1, MAX_POSITION)
        if context is None:
            context = max_model_len or min(DEFAULT_CONTEXT, trained)
        context = whole_number("context", context, 1, MAX_POSITION)
        self.model = model
        self.backend = str(backend)
        self.max_model_len = max_model_len or context
        self.length_limit = max_model_len or math.inf  # without max_model_len, only the free cells limit a sequence
        self.overrides = checked_overrides(overrides, model.config)
        if self.overrides and cuda_graphs:
            raise WorkbenchError("A CUDA graph cannot hold your own Python functions. Leave cuda_graphs=True out.")
        self.state_slots = state_slots
        self.checkpoint_every = checkpoint_every
        if checkpoint_every is not None:
            whole_number("checkpoint_every", checkpoint_every, 0)
        self._choice = backend
        self._forward: Forward = forward
        name = "reference" if isinstance(backend, Reference) else backend
        graphs = False if self.overrides else cuda_graphs
        states = count_state_slots(model.config, state_slots)
        self._start(BackendSettings(name, threads, device, graphs, kv_type, replay, states), context, lookup)
        if self.max_model_len > trained:
            message = (
                f"One sequence may grow to {self.max_model_len:,} tokens here, which exceeds the {trained:,} that "
                f"{model.name} was trained on. To rule that out, pass max_model_len={trained}."
            )
            warnings.warn(message, LongContextWarning, stacklevel=2)

    def _start(self, settings: BackendSettings, context: int, lookup: str | None) -> None:
        """Make the backend and an empty cache, and note what the backend has made of its defaults."""
        ropes = self.model.ropes(self.max_model_len)
        self._backend = backend = make_backend(settings, self.model, ropes, context)
        self._settings = settings
        self.context = context
        common = (context, lookup, self.model, backend.stores)
        if settings.state_slots:
            self.cache: KVCache = HybridCache(*common, backend.states, settings.state_slots, self.checkpoint_every)
        else:
            self.cache = KVCache(*common)
        self.device = backend.device
        self.threads = backend.threads
        self.cuda_graphs = backend.cuda_graphs
        self.replay = backend.replay
        self.kv_type = backend.stores[0].kv_type
        self.kernels = backend.kernel_path
        self.precision = backend.precision
        self.samples_on_device = backend.samples_on_device
        replaced = {**(self._choice.replacements if isinstance(self._choice, Reference) else {}), **self.overrides}
        self._overrides = Overrides(replaced, self.model, ropes, backend) if replaced else None

    def __repr__(self) -> str:
        backend = self.backend + (f" with own {', '.join(self.overrides)}" if self.overrides else "")
        return f"<Engine for {self.model.name}: {backend} on {self.device}, {self.context:,} cells>"

    # One step

    def step(self, step: Step) -> Any:
        """Run one forward pass. Returns logits (rows that want them, vocabulary). It happens whole or not at all."""
        with self.cache.lock:
            prepared = self.prepare(step)
            output = self.execute(prepared, step.greedy)
            if step.greedy and NON_FINITE in output:
                raise non_finite_logits()
            self.cache.commit(prepared)
            return output

    def prepare(self, step: Step) -> Prepared:
        """Check a step and find cells for its rows. The caller holds `cache.lock` from here until the commit."""
        checked = check(step, self.model.config.vocab_size, self.cache)
        for seq, rows in checked.rows_of.items():
            self.check_length(self.cache.index[seq].count + len(rows))
        self.cache.need(len(checked.tokens))
        self.cache.refill({seq: checked.positions.item(rows[0]) for seq, rows in checked.rows_of.items()}, self.execute)
        return self.cache.prepare(checked)

    def execute(self, prepared: Prepared, as_tokens: bool = False, draws: Sequence[Draw] = ()) -> Any:
        """Run the forward pass of a prepared step, and return the logits of the rows that want them.

        With `as_tokens`, the backend chooses each of those rows' token, and the logits stay on its device. It takes the
        best token, or samples as the row's entry in `draws` says. A row whose logits are not finite gets NON_FINITE.
        """
        step = prepared.step
        ngram_rows = ngrams.table_rows(self.model, step, self.cache)
        batch = Batch(step.tokens, step.positions, step.wanted, prepared.views, ngram_rows, draws, prepared.states)
        forward_pass = self._overrides.around(self._forward, batch) if self._overrides else self._forward
        # A recording or a CUDA graph replays kernels only. It would skip the Python of an override or of a trace.
        eager = forward_pass is not forward
        output = self._backend.run(forward_pass, batch, as_tokens, eager)
        self._backend.counts.steps += 1
        return output

    def at_next_launch(self, function: Callable[[], None]) -> None:
        """Call `function` once, just before the next kernel launch. Backends other than Numba call it at once."""
        self._backend.at_next_launch(function)

    # Steps of one sequence

    def prefill(
        self,
        tokens: ArrayLike,
        mode: str = "batched",
        batch_size: int = DEFAULT_BATCH_SIZE,
        seq: int = 0,
        *,
        greedy: bool = False,
    ) -> Any:
        """Append `tokens` to a sequence. Returns the last one's logits, or with `greedy` the best next token."""
        check_mode(mode, batch_size)
        ids = self._checked_ids(tokens)
        with self.cache.lock:
            start = self.length(seq)
            whole_number("The last position", start + len(ids) - 1, 0, MAX_POSITION)
            self.check_length(self.cache.index[seq].count + len(ids))
            self.cache.need(len(ids))
            self.cache.expect_prompt(seq, ids)
            for step in MODES[mode](ids, start, seq, batch_size):
                output = self.step(replace(step, greedy=greedy))
        return int(output[-1]) if greedy else output[-1]

    def decode(self, token: int, seq: int = 0, *, greedy: bool = False) -> Any:
        """Append one token. Returns its logits (vocabulary,), or with `greedy` the best next token."""
        token = whole_number("The token id", token, 0, self.model.config.vocab_size - 1)
        with self.cache.lock:
            output = self.step(Step([token], [self.length(seq)], [seq], [True], greedy))[0]
        return int(output) if greedy else output

    def length(self, seq: int = 0) -> int:
        """Return the position that the sequence's next token gets. Without gaps, that is the number of its tokens."""
        with self.cache.lock:
            return self.cache.index[checked_seq(seq)].next_position

    def reset(self) -> None:
        """Empty every sequence."""
        self.cache.seq_rm(-1)

    def refill(self, seq: int = 0) -> None:
        """Recompute now whatever the sequence's next step would have to, so that a clock can leave it out."""
        with self.cache.lock:
            self.cache.refill({seq: self.length(seq)}, self.execute)

    # Checks on input

    def check_length(self, tokens: int, what: str = "The sequence") -> None:
        if tokens > self.length_limit:
            raise WorkbenchError(
                f"{what} is too long for this model: it would have {tokens:,} tokens, and max_model_len is "
                f"{self.max_model_len:,}. Shorten it, or make the engine with a larger max_model_len."
            )

    def token_ids(self, prompt: str | ArrayLike) -> list[int]:
        """Return text or token ids as checked ids. Text that cannot fit is refused before it is tokenised."""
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

    # For measuring and looking inside

    @property
    def captures(self) -> int:
        """The number of CUDA graphs recorded so far."""
        return self._backend.counts.captures

    @property
    def replays(self) -> int:
        """The number of steps that ran from a CUDA graph."""
        return self._backend.counts.replays

    @property
    def steps(self) -> int:
        """The number of forward passes so far."""
        return self._backend.counts.steps

    def clock(self) -> float:
        """Return the seconds on a clock that stands still while a CUDA graph is captured."""
        return self._backend.counts.clock()

    def wait(self) -> None:
        """Return once the device has done all that it was asked to."""
        self._backend.wait()

    @contextlib.contextmanager
    def _wrapped(self, wrap: Callable[[Forward], Forward]) -> Iterator[None]:
        """Run `wrap(forward)` in place of the forward pass, for as long as the block lasts."""
        inner = self._forward
        self._forward = wrap(inner)
        try:
            yield
        finally:
            self._forward = inner

    def scratch_for(self, tokens: int) -> Self:
        """Return an engine that computes as this one does, with an empty cache of `tokens` cells and no CUDA graphs."""
        self.check_length(tokens, "The text")
        if tokens > self.context:
            raise WorkbenchError(
                f"The context is too small: {tokens:,} tokens do not fit in {self.context:,} cells. "
                "Use a larger context, or shorten the input."
            )
        other = copy.copy(self)
        other._start(replace(self._settings, device=self.device, cuda_graphs=False), tokens, "index")
        return other

    def resized(self, context: int, model: Model | None = None, **changes: Any) -> Self:
        """Return an empty engine with the same settings, but with `context` cells and perhaps another model.

        A sequence may fill all those cells, unless `changes`, which are arguments of `Engine`, has a max_model_len.
        """
        names = (
            "overrides",
            "threads",
            "device",
            "cuda_graphs",
            "kv_type",
            "replay",
            "state_slots",
            "checkpoint_every",
        )
        settings: dict[str, Any] = {name: getattr(self, name) for name in names} | {"lookup": self.cache.lookup}
        return type(self)(model or self.model, self._choice, context, **settings | changes)
