"""Speculative decoding: propose the next few tokens cheaply, and check them all in one step, as in prefill.

Draft tokens come from one of three sources: `guess` looks them up in the text so far (vLLM's n-gram method), a grammar
forces them, or a small draft model generates them. The decode loop calls `propose` before the forward pass, and
`accept` after it. The API's name for a draft token is "guess".
"""

import warnings
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from workbench.backends.protocol import Floats, Ints
from workbench.cache.cells import MAX_SEQS
from workbench.engine import sampler
from workbench.engine.model_runner import LongContextWarning, ModelRunner
from workbench.engine.sampler import Probabilities
from workbench.engine.sampling_params import MOST_GUESSES
from workbench.engine.sequence import Purpose, Sequence
from workbench.engine.step import Step
from workbench.errors import WorkbenchError
from workbench.model.model import Model

LONGEST_MATCH = 4
SHORTEST_MATCH = 2
MODEL_GUESSES = 3  # the default for a draft model, each of whose tokens costs one of its steps
USUAL_LAG = 2  # tokens that a draft model has not seen: the newest, and its own last draft token if that was accepted


def guess(tokens: ArrayLike, limit: int) -> list[int]:
    """Return what followed the latest earlier occurrence of the text's last few tokens. A longer match is preferred."""
    text = np.array(tokens)
    for n in range(min(LONGEST_MATCH, len(text) - 1), SHORTEST_MATCH - 1, -1):
        matches = np.flatnonzero((np.lib.stride_tricks.sliding_window_view(text[:-1], n) == text[-n:]).all(axis=1))
        if len(matches):
            return text[matches[-1] + n :][: max(0, min(limit, MOST_GUESSES))].tolist()
    return []


def accept(rows: Iterable[Any], guesses: list[int], choose: Callable[[Any], int], ends: frozenset[int]) -> list[int]:
    """Choose a token from each row, and stop after the first one that differs from the draft token in its place.

    Every token is chosen just as it would be without a draft, so sampling keeps its distribution.
    """
    tokens = []
    for row, guessed in zip(rows, [*guesses, None], strict=True):
        tokens.append(token := choose(row))
        if token != guessed or token in ends:
            break
    return tokens


def accept_or_resample(p: Probabilities, q: Probabilities, guessed: int, coin: float, uniform: float) -> int:
    """Accept the draft token with probability min(1, p/q). Otherwise sample from max(p − q, 0), normalised.

    `p` has the large model's probabilities, and `q` those that the draft token was sampled with. The result is
    distributed as `p`. `coin` and `uniform` are random numbers in [0, 1).
    """
    if coin * q[guessed] < p[guessed]:
        return guessed
    left_over = np.maximum(p - q, 0)
    return sampler.draw(left_over, uniform) if left_over.any() else guessed


class Draft:
    """One sequence's draft tokens in one step. Without speculation, it stays empty."""

    def __init__(self, runner: ModelRunner, sequence: Sequence) -> None:
        self.runner = runner
        self.sequence = sequence
        self.tokens: list[int] = []
        self.error: Exception | None = None  # a failure of the draft model, which ends this sequence
        # A draft model's sampled tokens need rejection sampling. All other draft tokens are simply compared.
        self.resamples = bool(sequence.draft_engine and sequence.params.temperature and sequence.tokens)
        self._probabilities: list[Probabilities] = []  # that each token was sampled with, if it `resamples`

    def text(self) -> list[int]:
        """Return the tokens that the large model will have seen before the next draft token."""
        cache = self.runner.cache
        cached: list[int] = cache.tokens[cache.of(self.sequence.seq)].tolist()
        return cached + self.sequence.pending_tokens(self.sequence.pending) + self.tokens

    def from_logits(self, logits: Floats) -> int:
        """Choose the next draft token from a draft model's logits. A reader's logits processors never see those."""
        sequence = self.sequence
        scores = sampler.processed(logits, sequence, self.tokens, run_processors=False)
        if not self.resamples:
            return int(scores.argmax())
        self._probabilities.append(sampler.probabilities(scores, sequence.params))
        return sampler.draw(self._probabilities[-1], sequence.uniform(len(self.tokens), Purpose.DRAFT))

    def resample(self, scores: Floats, ahead: int) -> int:
        """Choose the token in the place of draft token number `ahead`. `scores` are the large model's."""
        sequence = self.sequence
        if ahead < len(self.tokens):
            guessed = self.tokens[ahead]
        else:  # the step's last token is drafted too, so that the text does not depend on where steps end
            (logits,) = _draft_logits([self])
            guessed = self.from_logits(logits)
        p = sampler.probabilities(scores, sequence.params)
        coin = sequence.uniform(ahead, Purpose.ACCEPT)
        return accept_or_resample(p, self._probabilities[ahead], guessed, coin, sequence.uniform(ahead))


def propose(drafts: list[Draft], spare_rows: int) -> None:
    """Fill in the draft tokens of the sequences that are decoding. Together they take at most `spare_rows` rows."""
    wanted: dict[Draft, int] = {}  # from a draft model
    for draft in drafts:
        sequence = draft.sequence
        source = sequence.params.draft
        if source is None or not sequence.decoding:
            continue
        usual = MODEL_GUESSES if sequence.draft_engine else MOST_GUESSES
        most = max(0, min(sequence.params.guesses or usual, spare_rows, sequence.limit - len(sequence.tokens) - 1))
        if sequence.draft_engine:
            wanted[draft] = most
        elif most:
            draft.tokens = sequence.grammar.forced(sequence.tokens)[:most] if sequence.grammar else []
            if source == "lookup" and not draft.tokens:
                draft.tokens = guess(draft.text(), most)
        spare_rows -= wanted.get(draft, len(draft.tokens))

    for engine in dict.fromkeys(draft.sequence.draft_engine for draft in wanted):
        # Each step of a draft model adds one token to all its sequences.
        while asking := [d for d, most in wanted.items() if d.sequence.draft_engine is engine and len(d.tokens) < most]:
            for draft, logits in zip(asking, _draft_logits(asking), strict=True):
                try:
                    draft.tokens.append(draft.from_logits(logits))
                except WorkbenchError as error:
                    draft.error = error
                if draft.error or draft.tokens[-1] in draft.sequence.end_tokens:
                    del wanted[draft]


# The draft model's engine. Nobody tells it what happens to a sequence. Before each of its steps, it compares the text
# with the tokens in its own cache. So it follows rejected tokens, preemption, eviction and a rollover alike.

# For each engine, its draft engines that some sequence still holds; and the latest one, which is kept for later calls.
_in_use: weakref.WeakKeyDictionary[ModelRunner, weakref.WeakValueDictionary[Model, ModelRunner]]
_in_use = weakref.WeakKeyDictionary()
_latest: weakref.WeakKeyDictionary[ModelRunner, ModelRunner] = weakref.WeakKeyDictionary()


def draft_engine(runner: ModelRunner, model: str | Model | None) -> ModelRunner | None:
    """Return the engine on which `model` drafts for `runner`, or None if the draft's source is no model."""
    if not isinstance(model, Model):
        return None
    with runner.cache.lock:
        engines = _in_use.setdefault(runner, weakref.WeakValueDictionary())
        if (engine := engines.get(model)) is None:
            if (token := runner.model.tokenizer.first_difference(model.tokenizer)) is not None:
                raise WorkbenchError(
                    f"{model.name} cannot draft for {runner.model.name}: their vocabularies differ, from token "
                    f'{token:,} on. Take a smaller model of the same family, or draft="lookup".'
                )
            with warnings.catch_warnings(action="ignore", category=LongContextWarning):  # only its drafts would suffer
                engine = runner.resized(runner.context, model, max_model_len=runner.max_model_len, overrides=None)
            engines[model] = engine
        _latest[runner] = engine
        return engine


def _draft_logits(drafts: list[Draft]) -> list[Floats]:
    """Return the draft model's logits for the next token of each of these drafts, which all have the same engine."""
    engine = drafts[0].sequence.draft_engine
    assert engine
    return next_logits(drafts[0].runner, engine, {draft.sequence.seq: draft.text() for draft in drafts})


def next_logits(runner: ModelRunner, drafter: ModelRunner, texts: dict[int, list[int]]) -> list[Floats]:
    """Return the draft model's logits for the token after each sequence's text, over the large model's vocabulary."""
    if len(texts) > (most := drafter.cache.max_sequences):  # a hybrid has states for only so many in one step
        pairs = list(texts.items())
        parts = (dict(pairs[first : first + most]) for first in range(0, len(pairs), most))
        return [logits for part in parts for logits in next_logits(runner, drafter, part)]
    last_id = drafter.model.config.vocab_size - 1  # ids beyond it only pad the large model's table
    all_ids = {seq: np.minimum(text, last_id) for seq, text in texts.items()}
    for seq, ids in all_ids.items():  # the last token must always run, because its logits are needed
        drafter.cache.truncate(seq, drafter.cache.reusable(seq, ids[:-1]))
    for seq, ids in all_ids.items():
        if len(ids) - drafter.length(seq) > USUAL_LAG:
            _catch_up(runner, drafter, seq, ids[:-1], texts)
    rows = [
        (int(ids[position]), position, seq, position == len(ids) - 1)
        for seq, ids in all_ids.items()
        for position in range(drafter.length(seq), len(ids))
    ]
    if not _make_room(runner, drafter, len(rows), texts) and len(texts) > 1:  # one sequence alone always fits
        return [next_logits(runner, drafter, {seq: text})[0] for seq, text in texts.items()]
    vocab_size = runner.model.config.vocab_size
    tokens, positions, seqs, want_logits = zip(*rows, strict=True)
    logits = drafter.step(Step(tokens, positions, seqs, want_logits))[:, :vocab_size]
    if lacking := vocab_size - logits.shape[1]:
        logits = np.pad(logits, ((0, 0), (0, lacking)), mode="minimum")
        logits[:, -lacking:] -= 100
    return list(logits)


def _catch_up(runner: ModelRunner, drafter: ModelRunner, seq: int, ids: Ints, spared: Container[int]) -> None:
    """Prefill `ids`, if they fit. The draft model shares prefixes as the large one does, to save cells."""
    cache = drafter.cache
    source = max([seq, *cache.index], key=lambda other: cache.reusable(other, ids))
    if source != seq:
        cache.fork(source, seq, cache.reusable(source, ids))
    missing = ids[drafter.length(seq) :]
    if len(missing) and _make_room(runner, drafter, len(missing), spared):
        drafter.prefill(missing, seq=seq)


def _make_room(runner: ModelRunner, drafter: ModelRunner, tokens: int, spared: Container[int]) -> bool:
    """Release other sequences until `tokens` fit, first those that the large model no longer has. Returns success."""
    if not drafter.cache.can_fit(tokens):
        for other in sorted(range(MAX_SEQS), key=lambda seq: runner.length(seq) - drafter.length(seq)):
            if other not in spared and not drafter.cache.can_fit(tokens):
                drafter.cache.release(other)
    return drafter.cache.can_fit(tokens)
