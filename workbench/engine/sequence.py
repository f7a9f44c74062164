"""One prompt and the answer that grows after it: the state that the decode loop works on.

`Generation` and the scheduler's `Request` are both a `Sequence`. vLLM's `Request` holds the same state.
"""

import functools
from collections import Counter
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.engine.grammar import Grammar
from workbench.engine.model_runner import ModelRunner
from workbench.engine.sampling_params import SamplingParams
from workbench.model.model import Model
from workbench.tokenizer.detokenizer import Detokenizer


class Purpose(IntEnum):
    """What a random number is for. Each output position has one number for each purpose."""

    SAMPLE = 0
    DRAFT = 1  # to sample a draft model's token
    ACCEPT = 2  # to decide whether that token is accepted


class Logprobs(NamedTuple):
    """Log-probabilities at one output position, as the model gave them."""

    chosen: float
    top: dict[int, float]  # by token, the likeliest first


class Sequence:
    """A simulated sequence has no `model`, and so no text."""

    def __init__(self, prompt: list[int], params: SamplingParams, model: Model | None) -> None:
        self.prompt = prompt
        self.params = params
        self.seq = -1  # its sequence id in the KV cache, from 0 to 255, for as long as it has cells there
        self.computed = 0  # how many of its tokens have been through the model. This is vLLM's num_computed_tokens.
        self.shift = 0  # a token's position minus its index. It is 0 until the sequence's cells are shifted.

        # The answer
        self.tokens: list[int] = []  # the generated ones, without an end token. These are vLLM's output_token_ids.
        self.logprobs: list[float] | None = None if params.logprobs is None else []
        self.top_logprobs: list[dict[int, float]] | None = None if params.logprobs is None else []
        self.detokenizer = Detokenizer(model.tokenizer, params.stop) if model else None
        self.checks: list[tuple[int, int]] = []  # for each decode step: (draft tokens, accepted draft tokens)
        self.prompt_logprobs: list[Logprobs] | None = None  # from its second token on, if the prompt is scored

        # Its end
        self.limit = params.max_tokens  # the most tokens in the answer. A load test may lower it.
        self.end_tokens = model.tokenizer.end_tokens if model else frozenset()
        self.finish_reason = None if params.max_tokens else "length"  # or "stop", "abort" or "error"
        self.end_token: int | None = None  # the one that ended the answer, if any did
        self.end_logprobs: Logprobs | None = None
        self.error: Exception | None = None  # what went wrong, if the reason is "error"

        # For the sampler
        self.repetition_penalty = params.repetition_penalty or (model.repetition_penalty if model else 1.0)
        self.has_penalties = bool(self.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)
        self.answer_counts: Counter[int] = Counter()  # how often each token is in the answer
        self.grammar = Grammar(model.tokenizer, params) if model and params.has_grammar else None
        self.draft_engine: ModelRunner | None = None  # see `speculation.py`

    @property
    def pending(self) -> int:
        """How many of its tokens have yet to go through the model: the rest of the prompt, or the newest token."""
        return len(self.prompt) + len(self.tokens) - self.computed

    @property
    def decoding(self) -> bool:
        """Whether only its newest token is pending. After a preemption, a sequence is in prefill again."""
        return bool(self.tokens) and self.pending == 1

    @property
    def position(self) -> int:
        """The position of its first pending token."""
        return self.computed + self.shift

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def text(self) -> str:
        """The answer so far. An ending that may still turn into a stop string is left out."""
        return "".join(self.detokenizer.pieces) if self.detokenizer else ""

    @property
    def needs_logits(self) -> bool:
        """Whether it has options that only the host's sampler can apply."""
        params = self.params
        wants_logprobs = params.logprobs is not None or self.prompt_logprobs is not None
        return bool(self.has_penalties or params.logits_processors or self.grammar or wants_logprobs)

    @functools.cached_property
    def distinct_prompt_tokens(self) -> NDArray[np.int64]:
        return np.unique(self.prompt)

    def pending_tokens(self, most: int) -> list[int]:
        """Return the first `most` of its pending tokens."""
        of_prompt = self.prompt[self.computed : self.computed + most]
        start = max(0, self.computed - len(self.prompt))
        return of_prompt + self.tokens[start : start + most - len(of_prompt)]

    def next_rows(self, most: int) -> tuple[list[int], list[bool]]:
        """Return up to `most` pending tokens for a step, and whether each wants logits. The very last one does."""
        tokens = self.pending_tokens(most)
        want_logits = [False] * (len(tokens) - 1) + [len(tokens) == self.pending]
        for position in self.positions_to_score(len(tokens)):
            want_logits[position - self.computed] = True
        return tokens, want_logits

    def positions_to_score(self, rows: int) -> range:
        """Return those of its next `rows` rows whose logits `scoring.py` needs. Usually there are none."""
        if self.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs), min(self.computed + rows, len(self.prompt) - 1))

    def uniform(self, ahead: int, purpose: Purpose = Purpose.SAMPLE) -> float:
        """Return a random number in [0, 1) for the output position that lies `ahead` of the next one.

        The number depends only on the seed, the position and the purpose, and asking for it uses nothing up. So neither
        a rejected draft token, nor a preemption, nor Ctrl-C, nor other requests in the step can change a seed's text.
        """
        stream = np.random.PCG64(self._seed)
        stream.advance((int(purpose) << 64) + len(self.tokens) + ahead)
        return np.random.Generator(stream).random()

    @functools.cached_property
    def _seed(self) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.params.seed)

    def extend_answer(self, tokens: list[int], logprobs: list[Logprobs] | None = None) -> int:
        """Add sampled tokens to the answer, and finish if it is time to. Returns how many came after the end."""
        for number, token in enumerate(tokens):
            if self.finished:
                return len(tokens) - number
            if token in self.end_tokens:
                self.end_token = token
                self.end_logprobs = logprobs[number] if logprobs else None
                self.finish("stop")
                continue
            self.tokens.append(token)
            self.answer_counts[token] += 1
            if logprobs and self.logprobs is not None and self.top_logprobs is not None:
                self.logprobs.append(logprobs[number].chosen)
                self.top_logprobs.append(logprobs[number].top)
            if self.detokenizer and self.detokenizer.add(token):  # the text now has a stop string
                self.finish("stop")
            elif len(self.tokens) == self.limit:
                self.finish("length" if self.limit == self.params.max_tokens else "stop")
        return 0

    def finish(self, reason: str, error: Exception | None = None) -> None:
        if self.detokenizer:
            self.detokenizer.flush()
        self.draft_engine = None
        self.grammar = None
        self.error = error
        self.finish_reason = reason
