"""Routing in a mixture of experts: each row chooses its own, and then the rows are sorted by expert.

That happens in kernels, so that a recorded step follows the routing of the tokens that it is replayed for. A row's
choice, and the order in which its experts' results are added, depend on that row alone.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from workbench.backends.numba.matmul import BAND_ROWS
from workbench.backends.numba.simd import LANES, fma, load, splat, store
from workbench.backends.numba.tasks import rows_of, task
from workbench.backends.protocol import Floats, Ints


class Routes(NamedTuple):
    """A place is one row's visit to one expert. There are rows × used of them, in the order of the experts."""

    chosen: Ints  # (rows, used): the experts, best first
    shares: Floats  # (rows, used)
    places: Ints  # (rows, used)
    picks: Ints  # (places,): each one's row
    bands: Ints  # as `matmul` takes them. There are as many as any routing could need, and the rest are empty.
    next_place: Ints  # (experts,): scratch

    @classmethod
    def empty(cls, rows: int, experts: int, used: int) -> "Routes":
        places = rows * used
        return cls(
            chosen=np.empty((rows, used), np.int64),
            shares=np.empty((rows, used), np.float32),
            places=np.empty((rows, used), np.int64),
            picks=np.empty(places, np.int64),
            bands=np.empty((min(experts, places) + places // BAND_ROWS, 3), np.int64),
            next_place=np.empty(experts, np.int64),
        )


@task
def choose(piece: int, _thread: int, scores: Any, experts: int, scales: Any, chosen: Any, shares: Any) -> None:
    """Each row's best experts, by insertion, and the softmax of their scores, times any `scales`."""
    rows, used = chosen.shape
    for row in rows_of(piece, rows):
        total = 0.0
        for expert in range(experts):
            total += 0 * scores[row, expert]  # NaN if any score is broken, which must reach the logits
            rank = min(expert, used)
            while rank and scores[row, expert] > scores[row, chosen[row, rank - 1]]:
                if rank < used:
                    chosen[row, rank] = chosen[row, rank - 1]
                rank -= 1
            if rank < used:
                chosen[row, rank] = expert
        for rank in range(used):
            shares[row, rank] = math.exp(scores[row, chosen[row, rank]] - scores[row, chosen[row, 0]])
            total += shares[row, rank]
        for rank in range(used):
            shares[row, rank] *= 1 / total
            if len(scales):
                shares[row, rank] *= scales[0, chosen[row, rank]]


@task
def group(_piece: int, _thread: int, chosen: Any, places: Any, picks: Any, bands: Any, next_place: Any) -> None:
    """A counting sort, in one piece."""
    rows, used = chosen.shape
    for expert in range(len(next_place)):
        next_place[expert] = 0
    for row in range(rows):
        for rank in range(used):
            next_place[chosen[row, rank]] += 1
    start = 0
    band = 0
    for expert in range(len(next_place)):
        stop = start + next_place[expert]
        next_place[expert] = start
        for first in range(start, stop, BAND_ROWS):
            bands[band, 0] = first
            bands[band, 1] = min(first + BAND_ROWS, stop)
            bands[band, 2] = expert
            band += 1
        start = stop
    for unused in range(band, len(bands)):
        bands[unused, 0] = bands[unused, 1] = bands[unused, 2] = 0
    for row in range(rows):
        for rank in range(used):
            place = next_place[chosen[row, rank]]
            next_place[chosen[row, rank]] += 1
            places[row, rank] = place
            picks[place] = row


@task
def combine(piece: int, _thread: int, results: Any, places: Any, shares: Any, added: Any, width: int, out: Any) -> None:
    """residual + scale × the sum of each row's results times their shares."""
    residual, scale = added
    rows, used = places.shape
    for row in rows_of(piece, rows):
        for i in range(0, width, LANES):
            total = splat(0.0)
            for rank in range(used):
                total = fma(load(results, places[row, rank], i), splat(shares[row, rank]), total)
            store(out, row, i, fma(total, splat(scale), load(residual, row, i)))
