"""A draft model's guesses. Its engine is told nothing of what happens to a sequence: before each step, it compares
the text with the tokens in its own cells. So it follows wrong guesses, preemption and a rollover alike."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.backends.protocol import Floats, Ints
from workbench.cache.pool import MAX_SEQS
from workbench.engine.model_runner import ModelRunner
from workbench.engine.sampling_params import SamplingParams
from workbench.engine.step import Step

Texts = dict[int, list[int]]  # by sequence
USUAL_LAG = 2  # tokens without a cell: the newest, and the last guess if it was right


class Guess(NamedTuple):
    token: int
    probabilities: NDArray[np.float64]  # that it was drawn with; empty if it is simply the best
    random: np.random.Generator  # what is left of its place's random numbers


def draw_guess(logits: Floats, params: SamplingParams, random: np.random.Generator) -> Guess:
    if params.temperature == 0:
        return Guess(params.sample(logits, random), np.empty(0), random)
    probabilities = params.probabilities(logits)
    return Guess(int(random.choice(len(logits), p=probabilities)), probabilities, random)


def _common(drafter: ModelRunner, seq: int, ids: Ints) -> int:
    """How many of the sequence's cells hold the start of `ids`. The last id must always run, for its logits."""
    held = drafter.cache.tokens[drafter.cache.of(seq)][: len(ids) - 1]
    differs = held != ids[: len(held)]
    return int(differs.argmax()) if differs.any() else len(held)


def _make_room(runner: ModelRunner, drafter: ModelRunner, cells: int, spared: Container[int]) -> bool:
    """Drop other sequences, first those that the large model no longer has. Whether so many cells are then free."""
    if drafter.cache.free < cells:
        for other in sorted(range(MAX_SEQS), key=lambda seq: runner.length(seq) - drafter.length(seq)):
            if other not in spared and drafter.cache.free < cells:
                drafter.cache.seq_rm(other)
    return drafter.cache.free >= cells


def _read_prompt(runner: ModelRunner, drafter: ModelRunner, seq: int, ids: Ints, spared: Container[int]) -> None:
    """All but the last id, if there is room. It shares prefixes wherever the large model could, or it might not fit."""
    source = max([seq, *drafter.cache.index], key=lambda other: _common(drafter, other, ids))
    if source != seq:
        drafter.cache.seq_rm(seq)
        drafter.cache.seq_cp(source, seq, 0, _common(drafter, source, ids))
    missing = ids[drafter.length(seq) : -1]
    if len(missing) and _make_room(runner, drafter, len(missing), spared):
        drafter.prefill(missing, seq=seq)


def next_logits(runner: ModelRunner, drafter: ModelRunner, texts: Texts) -> dict[int, Floats]:
    """The draft's logits for the token after each text, over the large model's vocabulary."""
    last_id = drafter.model.config.vocab_size - 1  # no text needs those beyond it
    all_ids = {seq: np.minimum(text, last_id) for seq, text in texts.items()}
    for seq, ids in all_ids.items():
        drafter.cache.seq_rm(seq, _common(drafter, seq, ids), -1)
    for seq, ids in all_ids.items():
        if len(ids) - drafter.length(seq) > USUAL_LAG:
            _read_prompt(runner, drafter, seq, ids, texts)
    rows = [
        (int(ids[position]), position, seq, position == len(ids) - 1)
        for seq, ids in all_ids.items()
        for position in range(drafter.length(seq), len(ids))
    ]
    if not _make_room(runner, drafter, len(rows), texts) and len(texts) > 1:  # one alone always fits
        return {seq: next_logits(runner, drafter, {seq: text})[seq] for seq, text in texts.items()}
    vocab_size = runner.model.config.vocab_size
    tokens, positions, seqs, want_logits = zip(*rows, strict=True)
    logits = drafter.step(Step(tokens, positions, seqs, want_logits))[:, :vocab_size]
    if lacking := vocab_size - logits.shape[1]:
        logits = np.pad(logits, ((0, 0), (0, lacking)), constant_values=logits.min() - 100)
    return dict(zip(texts, logits, strict=True))
