"""`wb.Engine`: the model runner, with the ways to generate text, to save a sequence and to look inside.

Unlike vLLM's engine, it has no scheduler of its own. A `wb.Scheduler` stands above an engine, and drives it.
"""

import contextlib
import os
from typing import Any

from numpy.typing import ArrayLike

from workbench.engine import export
from workbench.engine.generate import Generation, TextStream
from workbench.engine.inspection import Inspection, inspect
from workbench.engine.model_runner import ModelRunner
from workbench.engine.prefill import DEFAULT_BATCH_SIZE
from workbench.engine.sampling_params import SamplingParams
from workbench.engine.tracing import Event, trace


class Engine(ModelRunner):
    """Runs a model. docs/api.md describes the arguments.

    `context` is the number of cells in the KV cache, which all sequences share. `max_model_len` is the most tokens that
    one sequence may have. `overrides` replaces operations with your own functions, such as {"swiglu": mine}.
    """

    def generate(
        self,
        prompt: str | ArrayLike,
        max_tokens: int = 128,
        temperature: float = 0.0,
        *,
        mode: str = "batched",
        batch_size: int = DEFAULT_BATCH_SIZE,
        seq: int = 0,
        reuse: bool = False,
        keep: int | None = None,
        prompt_cache: str | os.PathLike[str] | None = None,
        **sampling: Any,
    ) -> TextStream:
        """Stream the text that follows `prompt`. The prompt replaces what the sequence `seq` held.

        `sampling` takes every option of `wb.SamplingParams`: top_k, top_p, min_p, seed, stop, logprobs, json_schema,
        regex, repetition_penalty, presence_penalty, frequency_penalty, logits_processors, draft and guesses.

        With `reuse`, cells that already hold the start of the prompt are kept. `prompt_cache` names a file that does
        the same between runs. With `keep`, a full context rolls over: its first `keep` tokens stay, as does a BOS
        token, and the older half of the rest is dropped. Without it, a full context ends the answer, with a warning.

        The result also has the answer's `text`, `tokens`, `finish_reason`, `logprobs` and `top_logprobs`.
        """
        params = SamplingParams(max_tokens, temperature, **sampling)
        options: dict[str, Any] = {"seq": seq, "reuse": reuse, "keep": keep, "prompt_cache": prompt_cache}
        return TextStream(Generation(self, prompt, params, mode=mode, batch_size=batch_size, **options))

    def export(self, seq: int = 0) -> bytes:
        """Return a sequence's tokens, positions, keys and values, for `restore` in this or another process."""
        return export.export(self, seq)

    def restore(self, data: bytes, seq: int = 0) -> None:
        """Replace a sequence with one from `export`. Data that is damaged or another model's is refused."""
        export.restore(self, export.read(self, data), seq)

    def inspect(self, prompt: str | ArrayLike) -> Inspection:
        """Run `prompt` from position 0, and keep what each layer computed. The engine's cache is left alone."""
        return inspect(self, prompt)

    def trace(self, path: str | os.PathLike[str] | None = None) -> contextlib.AbstractContextManager[list[Event]]:
        """Time every operation of the steps in a `with` block. `path` gets them in Chrome's trace format."""
        return trace(self, path)
