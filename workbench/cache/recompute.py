"""Refill cells whose slots a sliding-window pool has given away, when a rewind or a fork needs them again.

The cells still know their tokens, so the model simply runs over them again. It need not start at position 0. A token's
K and V depend on one window of earlier tokens for each sliding-window layer before it, and the other layers read what
their own pools still hold. Starting that many windows back therefore gives the very same bits.

The tokens on the way need slots only while they are inside the window, so they take turns in a small ring of slots.
"""

from collections.abc import Callable

import numpy as np

from workbench.cache.cells import Cells
from workbench.cache.index import ALIGNMENT
from workbench.cache.pools import SlotIds
from workbench.cache.views import CheckedStep, Ints, Prepared, SequenceView, View
from workbench.cache.windows import WindowPool

STEP_ROWS = 256


def recompute_windows(cache: Cells, seq: int, position: int, execute: Callable[[Prepared], object]) -> int:
    """Refill the missing cells that a row of `seq` at `position` would see. Returns how many tokens have run."""
    window_pools = [pool for pool in cache.pools if isinstance(pool, WindowPool)]
    index = cache.index[seq]
    missing: dict[WindowPool, Ints] = {}  # places in the sequence
    for window_pool in window_pools:
        start = index.window_start(position, window_pool.group.window)
        missing[window_pool] = start + window_pool.missing(index, start).nonzero()[0]
    if not any(map(len, missing.values())):
        return 0

    all_missing = np.concatenate(list(missing.values()))
    reach = sum(len(pool.group.layers) * (pool.group.window - 1) for pool in window_pools)
    first = index.window_start(index.position_at(all_missing.min()), reach + 1)
    stop = int(all_missing.max()) + 1
    cells = index.cells[:stop]
    positions = cache.positions[cells].astype(np.int64)
    places = np.arange(first, stop)

    slots: list[SlotIds] = []  # for each pool, by place
    starts: list[Ints] = []  # for each pool, by row: the first place that the row sees
    for pool in cache.pools:
        if isinstance(pool, WindowPool):
            starts.append(positions.searchsorted(positions[first:] - pool.group.window + 1).clip(min=first))
            ring = pool.free_slots(min(len(places), int((places - starts[-1]).max()) + ALIGNMENT + STEP_ROWS))
            slots.append(ring[np.arange(stop) % len(ring)])
        else:
            starts.append(np.zeros_like(places))
            slots.append(cells)

    for low in range(first, stop, STEP_ROWS):
        high = min(low + STEP_ROWS, stop)
        views = [
            View.of([cached_view(by_place, by_row[low - first : high - first], positions, low)], writes=pool in missing)
            for pool, by_place, by_row in zip(cache.pools, slots, starts, strict=True)
        ]
        tokens = cache.tokens[cells[low:high]].astype(np.int64)
        step = CheckedStep(tokens, positions[low:high], np.empty(0, np.int64), {seq: np.arange(high - low)})
        execute(Prepared(step, {}, views, revision=-1))  # it is never committed

    for window_pool, refilled in missing.items():  # the ring now holds the last tokens that ran
        window_pool.refill(cells[refilled], slots[cache.pools.index(window_pool)][refilled], refilled >= index.exact)
    return stop - first


def cached_view(slots: SlotIds, starts: Ints, positions: Ints, low: int) -> SequenceView:
    """List what the rows from the place `low` on may see. `slots` and `positions` are by place."""
    skipped = int(starts[0]) // ALIGNMENT * ALIGNMENT
    high = low + len(starts)
    rows = np.arange(len(starts))
    return SequenceView(
        rows, slots[skipped:low], slots[low:high], starts - skipped, skipped, positions[skipped:high].copy
    )
