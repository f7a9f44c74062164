"""Why a step may need the tokens before its own: they choose its rows in the n-gram table."""

import numpy as np

from workbench.backends.protocol import Ints
from workbench.cache.cells import Cells
from workbench.engine.step import CheckedStep


def previous_tokens(step: CheckedStep, cells: Cells, n: int) -> Ints:
    """(rows, n), oldest first, for a step whose cells are placed.

    Rows at consecutive positions share one lookup. So prefill spreads its cost, and decode pays it for every token.
    """
    previous = np.empty((len(step.tokens), n), np.int64)
    for seq, rows in step.rows_of.items():
        for run in np.split(rows, np.flatnonzero(np.diff(step.positions[rows]) != 1) + 1):
            found = np.array(cells.prev_tokens(seq, step.positions[run[-1]], n + len(run) - 1))
            previous[run] = found[np.arange(len(run))[:, None] + np.arange(n)]
    return previous
