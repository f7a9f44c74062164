"""A step's inputs as one array of integers, so that a single copy moves them to the device."""

from typing import NamedTuple

import numpy as np
import torch

from workbench.backends.buckets import bucket
from workbench.backends.protocol import Batch, Ints

FEWEST_CELLS = 256  # shorter lists share one bucket: attention over so few costs less than another graph


class Shape(NamedTuple):
    """All that a step's kernels depend on, other than the contents of its inputs."""

    rows: int
    wanted: int
    visible: int
    ngram_heads: int

    @classmethod
    def of(cls, batch: Batch) -> "Shape":
        return cls(len(batch.tokens), len(batch.wanted), len(batch.visible), batch.ngram_rows.shape[1])

    def padded(self) -> "Shape":
        return Shape(bucket(self.rows), bucket(self.wanted), bucket(self.visible, FEWEST_CELLS), self.ngram_heads)

    @property
    def field_sizes(self) -> list[int]:
        return [self.rows] * 5 + [self.wanted, self.visible, self.rows * self.ngram_heads]


class Inputs(NamedTuple):
    """A `Batch` on the device. Even positions and lengths are tensors: a graph would freeze a Python number."""

    tokens: torch.Tensor
    positions: torch.Tensor
    cells: torch.Tensor
    starts: torch.Tensor
    stops: torch.Tensor
    wanted: torch.Tensor
    visible: torch.Tensor
    ngram_rows: torch.Tensor

    @classmethod
    def split(cls, flat: torch.Tensor, shape: Shape) -> "Inputs":
        return cls(*flat.split(shape.field_sizes))


def flatten(batch: Batch, shape: Shape, context: int) -> Ints:
    """The fields of `Inputs`, one after another, padded to `shape`.

    Two cells lie past the context. Padding rows write to the first, which nothing reads. Padding in the list of cells
    names the second, which stays 0: it is masked, but a mask times a stale NaN would be NaN.
    """
    fields = [
        batch.tokens,
        batch.positions,
        batch.cells,
        *batch.spans.T,
        batch.wanted,
        batch.visible,
        batch.ngram_rows.ravel(),
    ]
    sizes = shape.field_sizes
    flat = np.repeat(np.array([0, 0, context, 0, 1, 0, context + 1, 0], np.int64), sizes)
    start = 0
    for field, size in zip(fields, sizes, strict=True):
        flat[start : start + len(field)] = field
        start += size
    return flat
