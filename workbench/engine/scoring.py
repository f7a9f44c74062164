"""The log-probabilities of a prompt's own tokens, with which a benchmark scores given answers.

Prefill usually asks for logits only at the prompt's last row. To score a prompt, every row needs them, as in naive
prefill; but the rows still run in batches.
"""

from typing import Any

import numpy as np

from workbench.engine import sampler
from workbench.engine.model_runner import non_finite_logits
from workbench.engine.sequence import Logprobs, Sequence


def score_prompt(sequence: Sequence, rows: int, outputs: list[Any]) -> list[Logprobs]:
    """Score the prompt tokens that this step's `rows` predict, and take their logits from the front of `outputs`."""
    found = []
    for position in sequence.positions_to_score(rows):
        if not np.isfinite(logits := outputs.pop(0)).all():
            raise non_finite_logits()
        found.append(sampler.logprobs_of(logits, sequence.prompt[position + 1], sequence.params.logprobs or 0))
    return found
