"""What a backend must offer. The forward pass is written in these operations and knows nothing else."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from workbench.cache.index import CellIds
from workbench.model.weights import Weights

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
ALIGNMENT = 64  # a window drops cells from a list only so many at a time, so that tile edges stay where they were
BROKEN = -1  # stands for the best token when the logits hold NaN or inf


@dataclass(frozen=True)
class Batch:
    """A checked step with its cells found: one entry per row, unless noted."""

    tokens: Ints
    positions: Ints
    cells: Ints  # where the row's K and V go
    wanted: Ints  # the rows that get logits
    visible: CellIds  # each sequence's cells in position order, one list after another
    spans: Ints  # (rows, 2): a row attends to visible[start:stop], which ends with its own cell
    origins: Ints  # where the row's list begins in `visible`
    ngram_rows: Ints = field(default_factory=lambda: np.empty((0, 0), np.int64))  # (rows, heads), if there is a table


class Operations(Protocol):
    """Activations are (rows, values) in the backend's own form. One is valid until the next layer makes its like."""

    def embed(self, table: Any) -> Any:
        """Each token's row of the embedding table, times the config's embedding_scale."""

    def add_ngrams(self, x: Any, table: Any) -> Any:
        """x plus each row's n-gram rows of the table, side by side."""

    def norm(self, x: Any, weight: Any) -> Any:
        """weight * x / sqrt(mean(x²) + eps), row by row."""

    def matmul(self, x: Any, matrix: Any, add: Any = None) -> Any:
        """x @ matrix.T + its bias. With `add`, which may be overwritten: add + the config's residual_scale × that."""

    def norm_heads(self, qkv: Any, weight: Any) -> Any:
        """`norm` for each head of Q and of K."""

    def store_kv(self, layer: int, qkv: Any) -> None:
        """Rotate each row's K by its position, and write K and V to the row's cell."""

    def attend(self, layer: int, qkv: Any) -> Any:
        """Rotate each row's Q, and mix the V of the cells that it may see by softmax(Q·K)."""

    def swiglu(self, gate_up: Any) -> Any:
        """silu(first half) * second half."""

    def wanted_rows(self, x: Any) -> Any:
        """The rows that want logits, or None if none does."""


Forward = Callable[[Operations, Weights[Any]], Any]


@dataclass
class GraphCounts:
    captures: int = 0
    replays: int = 0
    capture_seconds: float = 0.0

    def clock(self) -> float:
        """Seconds on a clock that stands still while a graph is captured."""
        return time.perf_counter() - self.capture_seconds


class Backend(Protocol):
    """Holds one engine's K, V and scratch space."""

    device: str
    threads: int
    cuda_graphs: bool
    counts: GraphCounts

    def run(self, forward: Forward, batch: Batch, greedy: bool) -> Any:
        """Run `forward` on `batch`. Returns the caller's own logits (wanted rows, vocabulary), or if `greedy`
        only each of those rows' best token."""

    def zero_cells(self, cells: CellIds) -> None: ...

    def copy_cells(self, sources: CellIds, targets: CellIds) -> None:
        """Copy K and V. The two may overlap."""

    def rotate_keys(self, cells: CellIds, delta: int) -> None:
        """Turn stored keys on by `delta` positions."""
