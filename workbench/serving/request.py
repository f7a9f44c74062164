"""One request, from its arrival to its last token."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.engine.decoding import Sequence
from workbench.engine.sampling_params import SamplingParams
from workbench.tokenizer.tokenizer import Tokenizer


class Timed:
    """When a request came, and when each of its tokens did, in seconds. The definitions are `vllm bench serve`'s."""

    arrival: float
    token_times: "list[float] | NDArray[np.float64]"

    @property
    def ttft(self) -> float | None:
        """The time to its first token, queueing included."""
        return float(self.token_times[0] - self.arrival) if len(self.token_times) else None

    @property
    def latency(self) -> float | None:
        """The time to its last token."""
        return float(self.token_times[-1] - self.arrival) if len(self.token_times) else None

    @property
    def tpot(self) -> float | None:
        """The mean time for each token after the first."""
        times = self.token_times
        return float(times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else None

    @property
    def itl(self) -> list[float]:
        """Every gap between two of its tokens."""
        return [float(later - earlier) for earlier, later in itertools.pairwise(self.token_times)]


class Output(NamedTuple):
    """What one step added to a request."""

    request: "Request"
    tokens: list[int]
    text: str
    finish_reason: str | None


class Request(Sequence, Timed):
    """`state` is "waiting", "running", "done" or "cancelled". `tokens` are the generated ones."""

    token_times: list[float]

    def __init__(
        self, prompt: list[int], params: SamplingParams, tokenizer: Tokenizer | None, arrival: float = 0.0
    ) -> None:
        super().__init__(prompt, params)
        self.state = "waiting"
        self.arrival = arrival
        self.token_times = []
        self.preemptions = 0
        self._number = 0  # its place among its scheduler's requests
        self._streamed: tuple[int, int, str | None] = (0, 0, None)  # tokens, characters and finish reason
        self._tokenizer = tokenizer

    def __repr__(self) -> str:
        return f"Request(max_tokens={self.max_tokens}, state={self.state!r}, tokens={self.tokens})"

    @property
    def max_tokens(self) -> int:
        return self.params.max_tokens

    @property
    def finish_reason(self) -> str | None:
        """In vLLM's words: "stop" at an end token, "length" at `max_tokens`, "abort" if it was cancelled."""
        if self.state == "done":
            return "length" if len(self.tokens) == self.max_tokens else "stop"
        return "abort" if self.state == "cancelled" else None

    @property
    def text(self) -> str:
        """A simulated request has none."""
        return "".join(self._tokenizer.stream(self.tokens)) if self._tokenizer else ""

    def _news(self) -> Output | None:
        """What has not been streamed yet, if anything."""
        count, length, reason = self._streamed
        if (count, reason) == (len(self.tokens), self.finish_reason):
            return None
        text = self.text
        self._streamed = (len(self.tokens), len(text), self.finish_reason)
        return Output(self, self.tokens[count:], text[length:], self.finish_reason)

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
        return len(self.uncached) + self.params.max_tokens - 1 - len(self.tokens)
