"""How well a model predicts a text, and how far two engines' predictions lie apart."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from workbench.backends.protocol import Floats, Ints
from workbench.engine.engine import Engine
from workbench.engine.model_runner import checked_engine, non_finite_logits
from workbench.engine.step import Step
from workbench.errors import WorkbenchError, whole_number, whole_numbers

STEP_ROWS = 128  # bounds the memory for logits
NEAR_TIE = 0.01  # of the logits' range


def _passages(engine: Engine, ids: list[int], chunk: int | None) -> tuple[list[list[int]], int]:
    """The passages that each start on an empty cache, and the first row of each whose prediction counts."""
    least = 2 if chunk is None else whole_number("chunk", chunk, 4)
    if len(ids) < least:
        raise WorkbenchError(f"Perplexity needs at least {least} tokens, and this text has {len(ids)}.")
    if chunk is None:
        return [ids], 0
    tokenizer = engine.model.tokenizer
    bos = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos]  # if the model wants one
    starts = range(0, len(ids) - chunk + 1, chunk)
    return [bos + ids[start + len(bos) : start + chunk] for start in starts], chunk // 2


def _predictions(engine: Engine, text: str | ArrayLike, chunk: int | None) -> Iterator[tuple[Floats, Ints]]:
    """A step at a time: log-probabilities (rows, vocabulary), and the token that really followed each row."""
    checked_engine(engine)
    ids = engine.token_ids(engine.model.tokenizer.encode(text) if isinstance(text, str) else text)
    passages, first_scored = _passages(engine, ids, chunk)
    scratch = engine.scratch_for(len(passages[0]))
    for passage in map(np.array, passages):
        scratch.reset()
        for start in range(0, len(passage) - 1, STEP_ROWS):
            rows = np.arange(start, min(start + STEP_ROWS, len(passage) - 1))
            scored = rows >= first_scored
            logits = scratch.step(Step(passage[rows], rows, 0 * rows, scored))
            if not np.isfinite(logits).all():
                raise non_finite_logits()
            logits -= logits.max(axis=1, keepdims=True)
            yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)), passage[rows[scored] + 1]


def _losses(log_probabilities: Floats, following: Ints) -> list[float]:
    return (-log_probabilities[np.arange(len(following)), following]).tolist()


def _perplexity(losses: list[float]) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(math.fsum(losses) / len(losses)))


def perplexity(engine: Engine, ids: str | ArrayLike, *, chunk: int | None = None) -> float:
    """exp of the mean loss of each token but the first, given all before it. The engine's cache is left alone.

    With `chunk`, it follows llama-perplexity: whole chunks of so many tokens, of which the second halves count.
    """
    return _perplexity([loss for step in _predictions(engine, ids, chunk) for loss in _losses(*step)])


class Divergence(NamedTuple):
    kl: float  # the mean KL divergence from the base's probabilities, in nats
    same_best: float  # the share of positions at which both choose the same token
    perplexity: float
    base_perplexity: float


def divergence(engine: Engine, base: Engine, ids: ArrayLike, *, chunk: int | None = None) -> Divergence:
    """How far `engine` lies from `base`, over the positions that `perplexity` counts."""
    kl: list[float] = []
    same: list[bool] = []
    losses: list[float] = []
    base_losses: list[float] = []
    for (q, following), (p, _) in zip(_predictions(engine, ids, chunk), _predictions(base, ids, chunk), strict=True):
        if p.shape != q.shape:
            raise WorkbenchError("The two models have different vocabularies. Compare two forms of one model.")
        kl += (np.exp(p) * (p - q)).sum(axis=1, dtype=np.float64).tolist()
        same += (p.argmax(axis=1) == q.argmax(axis=1)).tolist()
        losses += _losses(q, following)
        base_losses += _losses(p, following)
    return Divergence(float(np.mean(kl)), float(np.mean(same)), _perplexity(losses), _perplexity(base_losses))


def same_answer(engine: Engine, prompt: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two greedy answers to `prompt` are the same.

    On torch, rounding depends on a step's shape. So there they may also part where their tokens all but tie for best.
    """
    checked_engine(engine)
    last_id = engine.model.config.vocab_size - 1
    prompt, first, second = (whole_numbers("Token ids", ids, 0, last_id).tolist() for ids in (prompt, first, second))
    if first == second or engine.backend != "torch":
        return first == second
    pairs = list(itertools.zip_longest(first, second))
    place = next(place for place, (one, other) in enumerate(pairs) if one != other)
    before = [*prompt, *first[:place]]
    logits = engine.scratch_for(len(before)).prefill(before)
    ending = logits[sorted(engine.model.tokenizer.end_tokens)].max(
        initial=-np.inf
    )  # an answer does not hold its end token
    lower = min(ending if token is None else logits[token] for token in pairs[place])
    return bool(logits.max() - lower <= NEAR_TIE * np.ptp(logits))
