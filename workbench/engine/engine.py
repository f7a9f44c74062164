"""`wb.Engine`: the model runner, with the ways to generate text and to look inside."""

import contextlib
import os
from collections.abc import Iterator

from numpy.typing import ArrayLike

from workbench.engine.generate import Generation
from workbench.engine.inspection import Inspection, inspect
from workbench.engine.model_runner import ModelRunner
from workbench.engine.prefill import DEFAULT_BATCH_SIZE
from workbench.engine.sampling_params import SamplingParams
from workbench.engine.tracing import Event, trace
from workbench.model.model import Model


class Engine(ModelRunner):
    """Runs a model. `context` is the number of cells in its KV cache, which all sequences share."""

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
        draft: str | Model | None = None,
        guesses: int | None = None,
    ) -> Iterator[str]:
        """Stream the text that follows `prompt`, which replaces what the sequence held.

        It ends at an end token, after `max_tokens`, or with a warning when the context is full. With `keep`, a full
        context rolls over instead: its first `keep` tokens stay, as does a BOS token, and the older half of the
        rest is dropped.
        With `reuse`, cells that already hold the start of the prompt are kept.
        With `draft="lookup"`, steps also check guesses: the same text, sooner where it repeats the prompt. `draft` may
        also be a small model with the same vocabulary. `guesses` is the most in a step.
        """
        params = SamplingParams(max_tokens, temperature, top_k, top_p, seed, draft, guesses)
        generation = Generation(self, prompt, params, mode=mode, batch_size=batch_size, seq=seq, reuse=reuse, keep=keep)
        return self.model.tokenizer.stream(generation)

    def inspect(self, prompt: str | ArrayLike) -> Inspection:
        """Run `prompt` from position 0, and keep what each layer computed. The engine's cache is left alone."""
        return inspect(self, prompt)

    def trace(self, path: str | os.PathLike[str] | None = None) -> contextlib.AbstractContextManager[list[Event]]:
        """Time every operation of the steps in a `with` block. `path` gets them in Chrome's trace format."""
        return trace(self, path)
