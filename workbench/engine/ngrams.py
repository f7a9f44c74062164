"""Only for models such as qwen4exp: the tokens before a row choose its rows in the table of n-gram embeddings."""

import numpy as np

from workbench.cache.cells import Cells
from workbench.cache.views import CheckedStep, Ints
from workbench.model.model import Model


def previous_tokens(step: CheckedStep, cells: Cells, n: int) -> Ints:
    """Return the `n` tokens before each row, oldest first, as (rows, n).

    A sequence needs one lookup in the cache, for the tokens before its first row; the rest are in the step itself. So
    prefill spreads the lookup's cost over many tokens, and decode pays it for every token.
    """
    previous = np.empty((len(step.tokens), n), np.int64)
    for seq, rows in step.rows_of.items():
        first = step.positions.item(rows[0])
        positions = np.concatenate([np.arange(first - n, first), step.positions[rows]])
        tokens = np.concatenate([cells.prev_tokens(seq, first, n), step.tokens[rows]])
        asked = step.positions[rows, None] + np.arange(-n, 0)
        previous[rows] = tokens[positions.searchsorted(asked, "right") - 1]  # a gap repeats the token before it
    return previous


def table_rows(model: Model, step: CheckedStep, cells: Cells) -> Ints:
    """Return each row's rows in the n-gram table, as (rows, heads). Without such a table, the result is empty."""
    ngrams = model.config.ngrams
    if ngrams is None:
        return np.empty((0, 0), np.int64)
    end_token = model.config.ngram_end_token if model.config.streams else model.tokenizer.eos or 0
    return ngrams.rows(step.tokens, previous_tokens(step, cells, ngrams.size - 1), end_token)
