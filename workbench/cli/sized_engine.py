"""The engine of `generate`, whose KV cache is as large as the prompts and answers need."""

import math
import warnings
from argparse import Namespace

from workbench.engine.engine import Engine
from workbench.engine.model_runner import DEFAULT_CONTEXT, LongContextWarning
from workbench.files import announce
from workbench.hardware import memory_bytes
from workbench.model.config import ROPE_FACTORS
from workbench.model.model import Model
from workbench.model.rope import uses_long_factors


def _rounded_up(cells: int) -> int:
    return -(-cells // DEFAULT_CONTEXT) * DEFAULT_CONTEXT


def _affordable_cells(engine: Engine) -> float:
    """Return the cells that fill half of the memory which the weights leave. Sliding windows do not grow with them."""
    spare = memory_bytes() - engine.model.nbytes
    if engine.device != "cpu":
        from workbench.backends.torch.devices import free_bytes, resolve_device  # torch takes seconds to import

        spare = free_bytes(resolve_device(engine.device))
    cell_bytes = sum(group.slot_bytes(engine.kv_type) for group in engine.model.config.groups if not group.window)
    return spare // 2 // cell_bytes if cell_bytes else math.inf


class SizedEngine:
    """`-c` or `--max-model-len` fixes the size of the cache. Otherwise it starts at the engine's default, and grows.

    To grow, `engine` is replaced with a larger one. It never grows beyond the length that the model was trained on.
    """

    def __init__(self, model: Model, arguments: Namespace) -> None:
        self._model = model
        self._arguments = arguments
        self._is_fixed = arguments.context is not None or arguments.max_model_len is not None
        self._trained = model.config.context
        self.engine = self._new_engine(arguments.context)
        if self.engine.max_model_len > self._trained:
            announce(
                f"warning: The text may grow to {self.engine.max_model_len:,} tokens, which exceeds the "
                f"{self._trained:,} that {model.name} was trained on. To rule that out, add "
                f"--max-model-len {self._trained}."
            )

    def _new_engine(self, cells: int | None) -> Engine:
        names = ("max_model_len", "threads", "device", "cuda_graphs", "kv_type")
        settings = {name: getattr(self._arguments, name) for name in names}
        with warnings.catch_warnings(action="ignore", category=LongContextWarning):
            engine = Engine(self._model, self._arguments.backend, cells, **settings)
        engine.decode(0)  # loads the kernels outside the clock
        engine.reset()
        return engine

    @property
    def longest_prompt(self) -> int:
        """The most tokens that a prompt may have. Under max_model_len, one token of answer must fit after it."""
        return int(min(self.engine.context, self.engine.length_limit - 1)) if self._is_fixed else self._trained

    @property
    def limit(self) -> str:
        """What limits a prompt's length, and how to raise that. The caller ends the sentence with another remedy."""
        if not self._is_fixed:
            return f"The model was trained on {self._trained:,} tokens. Go beyond that with -c"
        if self.engine.length_limit <= self.engine.context:
            return f"--max-model-len is {self.engine.max_model_len:,}. Raise it"
        return f"The KV cache has {self.engine.context:,} cells. Raise -c"

    @property
    def answer_limit(self) -> str:
        """The same for an answer that has filled the cache, which may be smaller than `limit` to spare memory."""
        if self._is_fixed or self.engine.context == self._trained:
            return self.limit
        return f"To spare memory, the KV cache got only {self.engine.context:,} cells. Ask for more with -c"

    def make_room(self, prompt_tokens: int, max_tokens: int) -> None:
        """Grow the cache, if it may, until the prompt and its answer fit. The cached tokens move along."""
        cells = self._cells_for(prompt_tokens, max_tokens)
        if self._is_fixed or cells <= self.engine.context:
            return
        cached = self.engine.export() if self.engine.length() else None
        had_long_factors = self._has_long_factors
        del self.engine  # so that the two caches never take memory at the same time
        self.engine = self._new_engine(cells)
        if self._has_long_factors != had_long_factors:  # the cached keys are of no use then
            original = self._model.config.original_context
            announce(
                f"The prompt and -n exceed {original:,} tokens, so the model uses its long RoPE factors. "
                f"To keep the short ones, add --max-model-len {original}."
            )
        elif cached:
            self.engine.restore(cached)

    def _cells_for(self, prompt_tokens: int, max_tokens: int) -> int:
        if self._arguments.keep is not None:  # the answer rolls over, so only a long prompt needs a larger cache
            if prompt_tokens <= self.engine.context:
                return self.engine.context
            max_tokens = min(max_tokens, DEFAULT_CONTEXT)
        wanted = _rounded_up(prompt_tokens + max_tokens - 1)  # the answer's last token needs no cell
        affordable = max(_rounded_up(prompt_tokens), _affordable_cells(self.engine))
        return int(min(wanted, affordable, self._trained))

    @property
    def _has_long_factors(self) -> bool:
        model = self._model
        return ROPE_FACTORS[2] in model.tensors and uses_long_factors(model.config, self.engine.max_model_len)
