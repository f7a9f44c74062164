"""The one decode loop's body. `generate`, the scheduler and the playground all call `advance` until they are done."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from workbench.engine.drafting import Guess, draw_guess, next_logits
from workbench.engine.model_runner import ModelRunner
from workbench.engine.prefill import MODES
from workbench.engine.sampling_params import Draw, SamplingParams
from workbench.engine.speculation import accept, accept_or_resample, guess
from workbench.engine.step import SampledStep, Step
from workbench.errors import WorkbenchError
from workbench.model.model import Model


class Sequence:
    """One prompt and the tokens that are generated after it."""

    def __init__(self, prompt: list[int], params: SamplingParams, mode: str = "batched") -> None:
        self.prompt = prompt
        self.limit = params.max_tokens  # the most tokens that it gets
        self.ignores_end = False  # whether it goes on after an end token, as load tests want
        self.params = params
        self.mode = mode
        self.seq = -1  # its number in the cache
        self.uncached = prompt  # its tokens that have no cell yet: the rest of the prompt, or the newest token
        self.tokens: list[int] = []  # the generated ones, without an end token
        self.finished = params.max_tokens == 0
        self.checks: list[tuple[int, int]] = []  # for each decode step: (guesses, right ones)
        self.random = np.random.default_rng(params.seed)
        self._uniforms: list[float] = []  # where a device samples: the random number of each token
        self.drafter: ModelRunner | None = None  # holding it keeps it alive

    @property
    def decoding(self) -> bool:
        """Not while the cells of earlier tokens are computed again, after a preemption."""
        return bool(self.tokens) and len(self.uncached) == 1

    @property
    def pending(self) -> int:
        """The rows that it could use now."""
        return len(self.uncached)

    def sample(self, logits: Any) -> int:
        return self.params.sample(logits, self.random)

    def uniform(self, ahead: int) -> float:
        """For a token to come. The place of a wrong guess keeps its number, so guessing does not change the text."""
        place = len(self.tokens) + ahead
        self._uniforms += self.random.random(max(0, place + 1 - len(self._uniforms))).tolist()
        return self._uniforms[place]

    @functools.cached_property
    def _entropy(self) -> int:
        return int(self.random.integers(2**63))

    def random_for(self, ahead: int) -> np.random.Generator:
        """The same for a draft model, with which a token takes several numbers."""
        return np.random.default_rng(np.random.SeedSequence(self._entropy, spawn_key=[len(self.tokens) + ahead]))


def advance(runner: ModelRunner, plan: Iterable[tuple[Sequence, int]], spare_rows: int) -> list[int]:
    """Run one step, in which each sequence gets so many rows. Guesses may take `spare_rows` more.

    Returns the rows that each really had. If the step fails, neither the cache nor a sequence has changed.
    """
    shares = []
    for sequence, rows in plan:
        shares.append(_Share(runner, sequence, rows, spare_rows))
        spare_rows -= shares[-1].room
    _ask_draft_models(runner, shares)
    step = _joined(runner, shares)
    answers = iter(runner.step(step))
    try:
        chosen = [share.choose(answers, step.greedy) for share in shares]
    except WorkbenchError:  # some logits are not finite
        for share in shares:
            runner.cache.seq_rm(share.sequence.seq, share.start, -1)
        raise
    for share, tokens in zip(shares, chosen, strict=True):
        share.commit(tokens)
    return [share.known + len(share.guesses) for share in shares]


def _ask_draft_models(runner: ModelRunner, shares: list["_Share"]) -> None:
    """One guess after another, each for all sequences at once."""
    for drafter in dict.fromkeys(share.drafter for share in shares if share.drafter):
        while asking := [share for share in shares if share.drafter is drafter and len(share.guesses) < share.room]:
            texts = {share.sequence.seq: share.text + share.guesses for share in asking}
            logits = next_logits(runner, drafter, texts)
            for share in asking:
                share.drawn.append(share.guess_from(logits[share.sequence.seq]))
                share.guesses.append(share.drawn[-1].token)


def _joined(runner: ModelRunner, shares: list["_Share"]) -> Step:
    """Wherever the backend can choose the tokens, the logits stay on its device."""
    steps = [share.step() for share in shares]
    names = ("tokens", "positions", "seqs", "want_logits")
    columns: Any = {name: [value for step in steps for value in getattr(step, name)] for name in names}
    if all(share.sequence.params.temperature == 0 for share in shares):
        return Step(**columns, greedy=True)
    if not runner._backend.samples or any(share.resamples for share in shares):
        return Step(**columns)
    vocab_size = runner.model.config.vocab_size
    draws: list[Draw] = [
        share.sequence.params.draw(share.sequence.uniform(ahead), vocab_size)
        for share in shares
        for ahead in range(share.wanted)
    ]
    return SampledStep(**columns, greedy=True, draws=draws)


class _Share:
    """One sequence's part in a step: a piece of its prompt, or its newest token and some guesses."""

    def __init__(self, runner: ModelRunner, sequence: Sequence, rows: int, spare_rows: int) -> None:
        params = sequence.params
        self.sequence = sequence
        self.start = runner.length(sequence.seq)
        self.drafter = runner.drafter(params.draft) if isinstance(params.draft, Model) else None
        sequence.drafter = self.drafter
        self.resamples = bool(self.drafter and params.temperature)
        self.room = 0  # for guesses
        self.guesses: list[int] = []
        self.drawn: list[Guess] = []  # a draft model's, with their probabilities
        self._runner = runner
        self._cache = runner.cache
        self._ends = frozenset() if sequence.ignores_end else runner.model.tokenizer.end_tokens
        self._prompt_step = None
        self.known = 1
        self.text: list[int] = []  # where it guesses: all its tokens so far; after a rollover, those that are left
        if params.draft and sequence.tokens:
            self.text = self._cache.tokens[self._cache.of(sequence.seq)].tolist() + sequence.uncached
        if not sequence.decoding:
            self._prompt_step = next(MODES[sequence.mode](sequence.uncached, self.start, sequence.seq, rows))
            self.known = np.size(self._prompt_step.tokens)
        elif params.draft:
            self.room = max(0, min(spare_rows, sequence.limit - len(sequence.tokens) - 1, params.most_guesses))
        if self.room and not self.drafter:
            self.guesses = guess(self.text, self.room)
            self.room = len(self.guesses)

    @property
    def wanted(self) -> int:
        """Its rows that get logits."""
        return int(np.sum(self._prompt_step.want_logits)) if self._prompt_step else 1 + len(self.guesses)

    def step(self) -> Step:
        if self._prompt_step:
            return self._prompt_step
        tokens = self.sequence.uncached + self.guesses
        rows = len(tokens)
        return Step(tokens, range(self.start, self.start + rows), [self.sequence.seq] * rows, [True] * rows)

    def guess_from(self, logits: Any) -> Guess:
        """The next after those that it has."""
        return draw_guess(logits, self.sequence.params, self.sequence.random_for(len(self.guesses)))

    def choose(self, answers: Iterable[Any], are_tokens: bool) -> list[int]:
        """Take its own rows' answers. They give one token, and one more for each guess that was right."""
        own = list(itertools.islice(answers, self.wanted))
        if self.known < self.sequence.pending:  # the prompt goes on
            return []
        if are_tokens:
            return accept(own, self.guesses, int, self._ends)
        return accept(enumerate(own), self.guesses, lambda row: self._sample(*row), self._ends)

    def _sample(self, ahead: int, logits: Any) -> int:
        sequence = self.sequence
        params = sequence.params
        if self.drafter and self.resamples and sequence.tokens:
            if ahead == len(self.drawn):  # the last row gets a guess too, so no token depends on where steps end
                texts = {sequence.seq: self.text + self.guesses}
                draft_logits = next_logits(self._runner, self.drafter, texts)
                self.drawn.append(self.guess_from(draft_logits[sequence.seq]))
            guessed, q, random = self.drawn[ahead]
            return accept_or_resample(params.probabilities(logits), q, guessed, random)
        if self._runner._backend.samples:  # another sequence has brought this step's logits to the host
            return params.token_at(logits, sequence.uniform(ahead))
        return sequence.sample(logits)

    def commit(self, tokens: list[int]) -> None:
        sequence = self.sequence
        if not tokens:
            sequence.uncached = sequence.uncached[self.known :]
            return
        right = len(tokens) - 1
        if right < len(self.guesses):
            self._cache.seq_rm(sequence.seq, self.start + 1 + right, -1)
        if sequence.decoding:
            sequence.checks.append((len(self.guesses), right))
        sequence.uncached = tokens[-1:]
        sequence.tokens += [token for token in tokens if token not in self._ends]
        sequence.finished = tokens[-1] in self._ends or len(sequence.tokens) == sequence.limit
        if sequence.finished:
            sequence.drafter = None
