"""One request, from its arrival to its last token."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.engine.export import Exported
from workbench.engine.model_runner import NonFiniteLogits
from workbench.engine.sampling_params import SamplingParams
from workbench.engine.sequence import Logprobs, Sequence
from workbench.model.model import Model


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
    """What a request has gained since `Scheduler.stream` last reported on it. vLLM calls this a RequestOutput."""

    request: "Request"
    tokens: list[int]
    text: str
    finish_reason: str | None


class Handover(NamedTuple):
    """What another scheduler needs to go on with a request, besides its prompt and its options."""

    data: bytes | Exported  # its sequence. Only bytes are checked against the engine that takes them.
    tokens: list[int]  # its answer so far
    logprobs: list[Logprobs]


class Request(Sequence, Timed):
    """A sequence in a scheduler. Its `state` is "waiting", "running", "done" or "cancelled"."""

    token_times: list[float]

    def __init__(self, prompt: list[int], params: SamplingParams, model: Model | None) -> None:
        super().__init__(prompt, params, model)
        self.state = "waiting"
        self.priority: float = 0  # lower goes first
        self.arrival = 0.0
        self.token_times = []
        self.admitted: float | None = None  # the second at which it first started
        self.cached_tokens = 0  # of its prompt, that it then found in the cache
        self.preemptions = 0
        self._handed_over: Exported | None = None  # its sequence, from another scheduler, until it starts
        self._number = 0  # how many requests its scheduler had before it
        self._shares_prefix = False  # whether it has cells that another request computed
        self._doubts_prefix = False  # whether those have failed it, so that it must compute its own
        self._streamed: tuple[int, int, str | None] = (0, 0, None)  # tokens, pieces of text, and finish reason

    def __repr__(self) -> str:
        return f"Request(max_tokens={self.max_tokens}, state={self.state!r}, tokens={self.tokens})"

    @property
    def max_tokens(self) -> int:
        return self.params.max_tokens

    @property
    def answer_tokens(self) -> int:
        """In a load test, the length at which the answer will end. Otherwise this is max_tokens."""
        return self.limit

    def finish(self, reason: str, error: Exception | None = None) -> None:
        """One token's NaN spoils its whole chunk, so NaN in a shared prefix may be another request's fault."""
        if isinstance(error, NonFiniteLogits) and self._shares_prefix:
            self._doubts_prefix = True
        else:
            super().finish(reason, error)

    def take_output(self) -> Output | None:
        """Return what has not been streamed yet, if anything, and count it as streamed."""
        token_count, piece_count, reason = self._streamed
        if (token_count, reason) == (len(self.tokens), self.finish_reason):
            return None
        pieces = self.detokenizer.pieces if self.detokenizer else []
        self._streamed = (len(self.tokens), len(pieces), self.finish_reason)
        return Output(self, self.tokens[token_count:], "".join(pieces[piece_count:]), self.finish_reason)

    @functools.cached_property
    def _prompt_array(self) -> NDArray[np.int32]:
        """The prompt, in a form that is quick to compare with others."""
        return np.array(self.prompt, np.int32)

    @property
    def _shareable(self) -> NDArray[np.int32]:
        """The start of the prompt that may come from the cache. Rows that need logits have to run again."""
        if self._doubts_prefix or self._handed_over:
            return self._prompt_array[:0]
        return self._prompt_array[: -1 if self.prompt_logprobs is None else len(self.prompt_logprobs)]

    @property
    def _most_cells_to_come(self) -> int:
        """The most cells that it may still take. The answer's last token needs none, because it is never fed back."""
        return len(self.prompt) + self.params.max_tokens - 1 - self.computed
