"""One request, from its arrival to its last token."""

import functools

import numpy as np
from numpy.typing import NDArray

from workbench.engine.decoding import Sequence
from workbench.engine.sampling_params import SamplingParams
from workbench.tokenizer.tokenizer import Tokenizer


class Request(Sequence):
    """`state` is "waiting", "running", "done" or "cancelled". `tokens` are the generated ones."""

    def __init__(self, prompt: list[int], params: SamplingParams, tokenizer: Tokenizer) -> None:
        super().__init__(prompt, params)
        self.state = "waiting"
        self._tokenizer = tokenizer

    def __repr__(self) -> str:
        return f"Request(max_tokens={self.max_tokens}, state={self.state!r}, tokens={self.tokens})"

    @property
    def max_tokens(self) -> int:
        return self.params.max_tokens

    @property
    def text(self) -> str:
        return "".join(self._tokenizer.stream(self.tokens))

    @functools.cached_property
    def _ids(self) -> NDArray[np.int32]:
        """The prompt, in the form that is quick to compare."""
        return np.array(self.prompt, np.int32)

    @property
    def _cached(self) -> int:
        """Its tokens that are in the cache."""
        return len(self.prompt) + len(self.tokens) - self.pending

    @property
    def _cells_to_come(self) -> int:
        """At most. The last token is never fed back."""
        return len(self.prompt) + self.max_tokens - 1 - self._cached
