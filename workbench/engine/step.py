"""A step: what one forward pass works on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from workbench.backends.protocol import ALIGNMENT, Batch, Ints
from workbench.cache.cells import Cells
from workbench.cache.pool import MAX_POSITION, MAX_SEQS
from workbench.engine.sampling_params import Draw
from workbench.errors import WorkbenchError, truth_value, whole_numbers


@dataclass(frozen=True)
class Step:
    """Flat lists with one entry per row. A row is one token of one sequence.

    Decode is one row. Batched prefill is many rows of one sequence. Within a sequence, positions must rise.
    """

    tokens: ArrayLike
    positions: ArrayLike
    seqs: ArrayLike
    want_logits: ArrayLike
    greedy: bool = False  # give each wanted row's best token in place of its logits, which then stay on the device


@dataclass(frozen=True)
class SampledStep(Step):
    """For a backend that samples on its device. It is `greedy` in that only tokens come back."""

    draws: Sequence[Draw] = ()  # one for each wanted row


@dataclass(frozen=True)
class CheckedStep:
    """A step that fits the model and the cache."""

    tokens: Ints
    positions: Ints
    wanted: Ints
    rows_of: dict[int, Ints]  # by sequence


def check(step: Step, vocab_size: int, cells: Cells) -> CheckedStep:
    """Refuse whatever the kernels could not survive, before anything changes."""
    if not isinstance(step, Step):
        raise WorkbenchError(f"step takes a Step(tokens, positions, seqs, want_logits), not {type(step).__name__}.")
    truth_value("greedy", step.greedy)
    tokens = whole_numbers("Token ids", step.tokens, 0, vocab_size - 1)
    positions = whole_numbers("Positions", step.positions, 0, MAX_POSITION)
    seqs = whole_numbers("Sequence ids", step.seqs, 0, MAX_SEQS - 1)
    wants = np.asarray(step.want_logits, object)
    if wants.ndim != 1 or not all(isinstance(want, int | np.bool_ | np.integer) and want in (0, 1) for want in wants):
        raise WorkbenchError(f"want_logits must be a flat list of True or False, not {step.want_logits!r:.60}.")
    if not 0 < len(tokens) == len(positions) == len(seqs) == len(wants):
        raise WorkbenchError(
            f"A step needs at least one row, and one entry per row in each list. This one has {len(tokens)} tokens, "
            f"{len(positions)} positions, {len(seqs)} seqs and {len(wants)} want_logits."
        )
    rows_of = {seq: np.flatnonzero(seqs == seq) for seq in dict.fromkeys(seqs.tolist())}
    for seq, rows in rows_of.items():
        own = positions[rows]
        start = cells.next_position(seq)
        if own[0] < start or (own[1:] <= own[:-1]).any():
            raise WorkbenchError(
                f"The positions of sequence {seq} must rise from {start} on, but they are {own.tolist()!r:.60}. "
                "Continue at engine.length(seq), or call engine.reset() first."
            )
    cells.need(len(tokens))
    return CheckedStep(tokens, positions, np.flatnonzero(wants), rows_of)


def place(step: CheckedStep, cells: Cells, windows: Sequence[int] = (0,)) -> Batch:
    """Give each row a cell. The batch has a view of the cache for each window."""
    written = np.empty_like(step.tokens)
    for seq, rows in step.rows_of.items():
        positions = step.positions[rows]
        index = cells.index[seq]
        written[rows] = cells.append(seq, positions, step.tokens[rows])
        if index.exact == positions[0] == index.count - len(rows) and positions[-1] == index.count - 1:
            index.exact = index.count
    first, *others = (_view(step, cells, written, window) for window in windows)
    return replace(first, others=tuple(others)) if others else first


def _view(step: CheckedStep, cells: Cells, written: Ints, window: int) -> Batch:
    """List the cells that each row may see: its sequence's, from its window's start to its own."""
    origins = np.empty_like(step.tokens)
    cut_off = np.empty_like(step.tokens)
    spans = np.empty((len(step.tokens), 2), np.int64)
    lists = []
    origin = 0
    for seq, rows in step.rows_of.items():
        index = cells.index[seq]
        starts = np.array([index.place_of(p - window + 1) for p in step.positions[rows].tolist()] if window else [0])
        stops = np.arange(index.count - len(rows), index.count) + 1  # the causal mask
        skipped = starts[0] // ALIGNMENT * ALIGNMENT
        lists.append(index.cells[skipped:])
        origins[rows] = origin
        cut_off[rows] = skipped
        spans[rows, 0] = origin + starts - skipped
        spans[rows, 1] = origin + stops - skipped
        origin += len(lists[-1])
    return Batch(
        step.tokens, step.positions, written, step.wanted, np.concatenate(lists), spans, origins, skipped=cut_off
    )
