"""A step's inputs as one array of integers, so that a single copy moves them to the device.

Here the step's sequences are also shared out between the two ways to attend: see `ViewShape`.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from workbench.backends.buckets import bucket
from workbench.backends.protocol import Batch, Draw, Ints
from workbench.cache.pools import SlotIds
from workbench.cache.views import SequenceView, View

FEWEST_CELLS = 256  # shorter lists share one bucket: attention over so few costs less than another graph
FEW_ROWS = 8  # up to so many, a kernel that takes each row alone is used: decode, or a check of guesses


class Group(NamedTuple):
    """Sequences of about the same sizes, which one call of torch's attention takes. The sizes are the largest."""

    sequences: int
    rows: int
    cells: int

    def padded(self) -> "Group":
        return Group(bucket(self.sequences), bucket(self.rows), bucket(self.cells, FEWEST_CELLS))


class ViewShape(NamedTuple):
    """The sizes of attention in one group of layers."""

    visible: int  # the slots in the lists of the paged rows
    paged: int  # rows whose attention reads their slots where they lie
    groups: tuple[Group, ...]  # the other rows: their sequences' keys and values are gathered first

    def padded(self) -> "ViewShape":
        groups = tuple(group.padded() for group in self.groups)
        return ViewShape(bucket(self.visible, FEWEST_CELLS), bucket(self.paged), groups)

    @property
    def lists(self) -> list[Group]:
        """The paged rows count as one more group, with a single list."""
        return [Group(1, self.paged, self.visible), *self.groups]


class Shape(NamedTuple):
    """All that a step's kernels depend on, other than the contents of its inputs."""

    rows: int
    wanted: int
    ngram_heads: int
    sampled: bool
    views: tuple[ViewShape, ...]  # one for each group of layers

    def padded(self) -> "Shape":
        views = tuple(view.padded() for view in self.views)
        return self._replace(rows=bucket(self.rows), wanted=bucket(self.wanted), views=views)

    @property
    def field_sizes(self) -> list[int]:
        """The length of each field of `Inputs`, in their order in the flat array."""
        draws = len(Draw._fields) * self.wanted * self.sampled
        sizes = [self.rows, self.rows, self.wanted, self.rows * self.ngram_heads, draws]
        for view in self.views:
            sizes.append(self.rows)
            for sequences, rows, cells in view.lists:
                sizes += [3 * sequences * rows, sequences * cells]
        return sizes


class Lists(NamedTuple):
    """Rows of the step, each of which attends to cells[start:stop]. A group has a line for each sequence."""

    rows: torch.Tensor
    starts: torch.Tensor
    stops: torch.Tensor
    cells: torch.Tensor


class ViewInputs(NamedTuple):
    """A `View` on the device."""

    written: torch.Tensor
    paged: Lists
    groups: list[Lists]

    @classmethod
    def take(cls, fields: Iterator[torch.Tensor], shape: ViewShape) -> "ViewInputs":
        written = next(fields)
        paged = Lists._make([*next(fields).view(3, shape.paged), next(fields)])
        groups = [
            Lists._make([*next(fields).view(3, group.sequences, -1), next(fields).view(group.sequences, -1)])
            for group in shape.groups
        ]
        return cls(written, paged, groups)


class Inputs(NamedTuple):
    """A `Batch` on the device. Even positions and lengths are tensors: a graph would freeze a Python number."""

    tokens: torch.Tensor
    positions: torch.Tensor
    wanted: torch.Tensor
    ngram_rows: torch.Tensor
    draws: torch.Tensor  # the bits of a float64 for each field of each `Draw`
    views: list[ViewInputs]

    @classmethod
    def split(cls, flat: torch.Tensor, shape: Shape) -> "Inputs":
        tokens, positions, wanted, ngram_rows, draws, *rest = flat.split(shape.field_sizes)
        fields = iter(rest)
        return cls(
            tokens, positions, wanted, ngram_rows, draws, [ViewInputs.take(fields, view) for view in shape.views]
        )


class _Share(NamedTuple):
    """Some rows of a step, and the list of slots that they attend to."""

    spans: Ints  # (3, rows): each row's place in the step, its start and its stop
    cells: SlotIds

    @classmethod
    def of(cls, sequence: SequenceView) -> "_Share":
        return cls(np.vstack([sequence.rows, sequence.starts, sequence.stops]), sequence.slots)


def _joined(shares: list[_Share]) -> _Share:
    """Their lists one after another."""
    spans = [np.empty((3, 0), np.int64)]
    origin = 0
    for share in shares:
        spans.append(share.spans + np.array([[0], [origin], [origin]]))
        origin += len(share.cells)
    return _Share(np.hstack(spans), np.concatenate([np.empty(0, np.int32), *(share.cells for share in shares)]))


class ViewPlan:
    """A view's sequences by how they attend. Those with at most `paged_rows` rows are paged, and the rest grouped."""

    def __init__(self, view: View, paged_rows: int) -> None:
        self._written = view.written
        paged: list[_Share] = []
        by_bucket: dict[Group, list[_Share]] = defaultdict(list)
        for share in map(_Share.of, view.sequences):
            size = Group(1, share.spans.shape[1], len(share.cells))
            (paged if size.rows <= paged_rows else by_bucket[size.padded()]).append(share)
        self._paged = _joined(paged)
        self._groups = [by_bucket[key] for key in sorted(by_bucket)]
        groups = tuple(
            Group(len(shares), max(s.spans.shape[1] for s in shares), max(len(s.cells) for s in shares))
            for shares in self._groups
        )
        self.shape = ViewShape(len(self._paged.cells), self._paged.spans.shape[1], groups)

    def write(self, fields: Iterator[Ints], shape: ViewShape, slots: int) -> None:
        """Fill the next fields with those of `ViewInputs`, for a store of `slots` slots.

        Two spare slots follow those. A row without a slot, such as padding, writes to the first, which nothing reads.
        Padding in a list names the second, which stays 0: it is masked, but a mask times a stale NaN would be NaN.
        """
        _write_padded(next(fields), self._written, slots)
        for size, shares in zip(shape.lists, [[self._paged], *self._groups], strict=True):
            spans = next(fields).reshape(3, size.sequences, size.rows)
            cells = next(fields).reshape(size.sequences, size.cells)
            _write_lists(spans, cells, shares, slots + 1)


class Plan:
    """How a batch goes to the device."""

    def __init__(self, batch: Batch, paged_rows: int) -> None:
        self._batch = batch
        self._views = [ViewPlan(view, paged_rows) for view in batch.views]
        views = tuple(view.shape for view in self._views)
        self.shape = Shape(len(batch.tokens), len(batch.wanted), batch.ngram_rows.shape[1], bool(batch.draws), views)

    def write(self, flat: Ints, shape: Shape, slots: Sequence[int]) -> None:
        """Fill `flat` with the fields of `Inputs`, padded to `shape`. `slots` has the size of each group's store."""
        batch = self._batch
        draws = np.resize(np.array(batch.draws, np.float64), (shape.wanted * shape.sampled, len(Draw._fields)))
        fields = iter(np.split(flat, np.cumsum(shape.field_sizes)))
        for values in (batch.tokens, batch.positions, batch.wanted, batch.ngram_rows, draws.view(np.int64)):
            _write_padded(next(fields), values, 0)
        for view, view_shape, count in zip(self._views, shape.views, itertools.cycle(slots)):
            view.write(fields, view_shape, count)


def _write_padded(field: Ints, values: Ints, padding: int) -> None:
    field[: values.size] = values.ravel()
    field[values.size :] = padding


def _write_lists(spans: Ints, cells: Ints, shares: list[_Share], blank_cell: int) -> None:
    """Padding repeats the last row or sequence, whose result is then simply written again."""
    for line in range(len(cells)):
        share = shares[min(line, len(shares) - 1)]
        rows = share.spans.shape[1]
        spans[:, line, :rows] = share.spans
        spans[:, line, rows:] = share.spans[:, -1:]
        cells[line, : len(share.cells)] = share.cells
        cells[line, len(share.cells) :] = blank_cell
