"""One request, from its arrival to its last token."""

import functools
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from workbench.engine.sampling import Sampler
from workbench.model.tokenizer import Tokenizer


@dataclass(eq=False)
class Request:
    """`state` is "waiting", "running", "done" or "cancelled". `tokens` are the generated ones."""

    prompt: list[int] = field(repr=False)
    max_tokens: int
    _sampler: Sampler = field(repr=False)
    _drafts: bool = field(repr=False)
    _tokenizer: Tokenizer = field(repr=False)
    state: str = "waiting"
    tokens: list[int] = field(default_factory=list)
    _seq: int = field(default=-1, repr=False)
    _cached: int = field(default=0, repr=False)  # its tokens that are in the cache

    @property
    def text(self) -> str:
        return "".join(self._tokenizer.stream(self.tokens))

    @property
    def decoding(self) -> bool:
        return bool(self.tokens)

    @property
    def pending(self) -> int:
        """The rows that it could use now: the rest of its prompt, or its newest token."""
        return len(self.prompt) + len(self.tokens) - self._cached

    @functools.cached_property
    def _ids(self) -> NDArray[np.int32]:
        """The prompt, in the form that is quick to compare."""
        return np.array(self.prompt, np.int32)

    @property
    def _cells_to_come(self) -> int:
        """At most. The last token is never fed back."""
        return len(self.prompt) + self.max_tokens - 1 - self._cached
