"""How a step's attention is cut up for the threads. No choice made here changes a bit of the result."""

import itertools
from typing import NamedTuple

import numpy as np

from workbench.cache.index import ALIGNMENT
from workbench.cache.views import Ints, View
from workbench.model.layers import Group

KEYS = ALIGNMENT  # cells per tile
SEGMENT = 4 * KEYS  # cells per segment
QUERIES = 96  # about so many share one pass over K and V
FEW_ROWS = 8  # a block of fewer rows may be split along the cache
PIECES_PER_THREAD = 8  # enough to keep all threads busy to the end


class Plan(NamedTuple):
    """A block is neighbouring rows of one sequence. A part is a block with all the cells that it sees, or with one
    segment of them. Each row of each part has a slot for its partial results."""

    blocks: Ints  # (blocks, 4): first row, rows, first slot, parts
    parts: Ints  # (parts, 6): first row, rows, first slot; start, stop and an edge between segments, in `visible`
    slots: int


def most_block_rows(group: Group) -> int:
    return max(1, min(KEYS, QUERIES * group.kv_heads // group.heads))


def _blocks(view: View, most: int) -> list[tuple[int, int]]:
    """Cut the rows wherever the sequence changes, and after `most` rows. Returns each block's first and stop row."""
    owners = np.empty(len(view.spans), np.int64)
    for number, sequence in enumerate(view.sequences):
        owners[sequence.rows] = number
    cuts = [0]
    for row, (before, owner) in enumerate(itertools.pairwise(owners.tolist()), 1):
        if owner != before or row - cuts[-1] == most:
            cuts.append(row)
    return list(itertools.pairwise([*cuts, len(owners)]))


def plan_attention(view: View, group: Group, threads: int) -> Plan:
    wanted_parts = -(-PIECES_PER_THREAD * threads // group.kv_heads) if threads > 1 else 1  # a piece for each head
    row_blocks = _blocks(view, min(most_block_rows(group), max(FEW_ROWS, 2 * len(view.spans) // wanted_parts)))
    blocks = []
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
        blocks.append((first, rows, slots, len(cuts) + 1))
        for part_start, part_stop in itertools.pairwise([start, *cuts, stop]):
            parts.append((first, rows, slots, part_start, part_stop, edge))
            slots += rows
    parts.sort(key=lambda part: part[1] * (part[3] - part[4]))  # the largest first, so that the last ones are short
    return Plan(np.array(blocks, np.int64), np.array(parts, np.int64), slots)
