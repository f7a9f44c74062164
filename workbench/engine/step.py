"""A step: the tokens that one forward pass works on. vLLM's model runner gets the same, as flat input arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from workbench.cache.cells import MAX_POSITION, MAX_SEQS, Cells
from workbench.cache.views import CheckedStep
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
    greedy: bool = False  # return each wanted row's best token in place of its logits, which then stay on the device


def check(step: Step, vocab_size: int, cells: Cells) -> CheckedStep:
    """Refuse a step that the kernels could not survive. They check no bounds themselves."""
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
        given = positions[rows]
        start = cells.index[seq].next_position
        if given[0] < start or (given[1:] <= given[:-1]).any():
            raise WorkbenchError(
                f"The positions of sequence {seq} must rise from {start} on, but they are {given.tolist()!r:.60}. "
                "Continue at engine.length(seq), or call engine.reset() first."
            )
    return CheckedStep(tokens, positions, np.flatnonzero(wants), rows_of)
