"""How a step's attention is cut up for the threads. No choice made here changes a bit of the result."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.cache.index import ALIGNMENT
from workbench.cache.views import Ints, View
from workbench.model.config import Config
from workbench.model.layers import Group

KEYS = ALIGNMENT  # cells per tile
SEGMENT = 4 * KEYS  # cells per segment
QUERIES = 192  # about so many share one pass over K and V
FEW_ROWS = 8  # a block of fewer rows may be split along the cache
PIECES_PER_THREAD = 8  # enough to keep all threads busy to the end
# One part of a split block has at most so many segments. A longer part reads memory faster, but balances threads worse.
MOST_SEGMENTS = 4
NO_SLOT = -1  # A block that is not split needs no slots, because its one part writes the output directly.


class Plan(NamedTuple):
    """A block is neighbouring rows of one sequence. A part is a block with all the cells that it sees, or with a
    few segments of them. If a block is split, each of its rows has a slot for each segment's partial results."""

    split_blocks: Ints  # (blocks, 4): first row, rows, first slot, segments
    parts: Ints  # (parts, 6): first row, rows, first slot; start, stop and an edge between segments, in `visible`
    slots: int
    spans: Ints  # (rows, 2): what each row sees of `visible`


def most_block_rows(group: Group) -> int:
    return max(1, min(KEYS, QUERIES * group.kv_heads // group.heads))


def _blocks(view: View, most: int) -> list[tuple[int, int]]:
    """Cut the rows wherever the sequence changes, and after `most` rows. Returns each block's first and stop row."""
    owners = view.owners
    cuts = [0]
    for row, (before, owner) in enumerate(itertools.pairwise(owners.tolist()), 1):
        if owner != before or row - cuts[-1] == most:
            cuts.append(row)
    return list(itertools.pairwise([*cuts, len(owners)]))


def list_room(config: Config) -> int:
    """Return how far apart the rows' lists of chosen slots lie in sparse attention."""
    return -(-(config.sparse_budget + config.sparse_block) // KEYS) * KEYS


def plan_step(views: Sequence[View], config: Config, threads: int) -> list[Plan]:
    """Return a plan for each of a batch's views."""
    if not config.sparse_budget:
        return [plan_attention(view, group, threads) for view, group in zip(views, itertools.cycle(config.groups))]
    # Each row attends to a list of its own. A kernel will fill those lists, but their lengths are known already.
    view, indexer_view = views
    whole, unfinished = np.divmod(view.spans[:, 1] - view.spans[:, 0], config.sparse_block)
    rows = np.arange(len(whole))
    starts = rows * list_room(config)
    spans = np.column_stack(
        [starts, starts + np.minimum(whole * config.sparse_block, config.sparse_budget) + unfinished]
    )
    no_attention = Plan(np.empty((0, 4), np.int64), np.empty((0, 6), np.int64), 0, indexer_view.spans)
    return [
        plan_attention(replace(view, spans=spans, edges=starts, owners=rows), config.groups[0], threads),
        no_attention,
    ]


def plan_attention(view: View, group: Group, threads: int) -> Plan:
    wanted_parts = -(-PIECES_PER_THREAD * threads // group.kv_heads) if threads > 1 else 1  # a piece for each head
    row_blocks = _blocks(view, min(most_block_rows(group), max(FEW_ROWS, 2 * len(view.spans) // wanted_parts)))
    split_blocks = []
    parts = []
    slots = 0
    for first, stop_row in row_blocks:
        rows = stop_row - first
        edge = int(view.edges[first])
        start = int(view.spans[first, 0])
        start -= (start - edge) % KEYS
        stop = int(view.spans[stop_row - 1, 1])
        is_split = rows < FEW_ROWS and len(row_blocks) < wanted_parts
        cuts = range(start + SEGMENT - (start - edge) % SEGMENT, stop, SEGMENT) if is_split else ()
        if not cuts:
            parts.append((first, rows, NO_SLOT, start, stop, edge))
            continue
        segments = len(cuts) + 1
        split_blocks.append((first, rows, slots, segments))
        each = min(MOST_SEGMENTS, max(1, segments * len(row_blocks) // wanted_parts))
        for number, (part_start, part_stop) in enumerate(itertools.pairwise([start, *cuts[each - 1 :: each], stop])):
            parts.append((first, rows, slots + number * each * rows, part_start, part_stop, edge))
        slots += segments * rows
    parts.sort(key=lambda part: part[1] * (part[3] - part[4]))  # the largest first, so that the last ones are short
    return Plan(np.array(split_blocks, np.int64).reshape(-1, 4), np.array(parts, np.int64), slots, view.spans)
