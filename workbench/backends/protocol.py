"""What a backend must offer. The forward pass is written in these operations and knows nothing else."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from workbench.cache.index import CellIds
from workbench.model.config import Config
from workbench.model.weights import Weights

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
ALIGNMENT = 64  # a window drops cells from a list only so many at a time, so that tile edges stay where they were
NON_FINITE = -1  # stands for the best token when the logits hold NaN or inf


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
    skipped: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # cells that a window cut off the list
    # For a backend that samples: each wanted row's temperature, top_k, top_p and random number. Empty: the best token.
    draws: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, 4)))
    others: tuple["Batch", ...] = ()  # the same rows with other lists, for layers that have another window

    @property
    def views(self) -> tuple["Batch", ...]:
        """One for each of the config's `distinct_windows`."""
        return (self, *self.others)


class Operations(ABC):
    """One step's operations. Activations are (rows, values) in the backend's own form.

    Every operation returns new activations and leaves its arguments as they were, so any two can be combined.
    A row of `qkv` holds all query heads, then all key heads, then all value heads.
    """

    config: Config

    @abstractmethod
    def embed(self, table: Any) -> Any:
        """Each token's row of the embedding table, times the config's input_scale."""

    @abstractmethod
    def embed_ngrams(self, table: Any) -> Any:
        """Each token's rows of the n-gram table, side by side."""

    @abstractmethod
    def norm(self, x: Any, weight: Any) -> Any:
        """weight * x / sqrt(mean(x²) + eps), row by row."""

    @abstractmethod
    def matmul(self, x: Any, matrix: Any) -> Any:
        """x @ matrix.T, plus its bias if it has one."""

    @abstractmethod
    def add(self, x: Any, y: Any, scale: float = 1.0) -> Any:
        """x + scale * y."""

    @abstractmethod
    def norm_heads(self, qkv: Any, weight: Any) -> Any:
        """`norm` for each query head and each key head."""

    @abstractmethod
    def rope(self, layer: int, qkv: Any) -> Any:
        """Rotate each query head and each key head by its row's position, at this layer's frequencies."""

    @abstractmethod
    def store_kv(self, layer: int, qkv: Any) -> None:
        """Write each row's keys and values to its cell."""

    @abstractmethod
    def attend(self, layer: int, qkv: Any) -> Any:
        """For each query head: softmax(q·k) over the cells that its row may see, times their values."""

    @abstractmethod
    def swiglu(self, gate_up: Any) -> Any:
        """silu(first half) * second half. Where the family says so, gelu takes silu's place."""

    @abstractmethod
    def experts_add(self, x: Any, scores: Any, gate_up: Any, down: Any, residual: Any) -> Any:
        """Each row goes through its best experts by `scores`. Their results are averaged by the softmax of those
        scores, and added to the residual. An expert's weights are read once, for all its rows."""

    @abstractmethod
    def wanted_rows(self, x: Any) -> Any:
        """The rows that want logits, or None if none does."""

    @abstractmethod
    def from_numpy(self, values: Floats) -> Any: ...

    @abstractmethod
    def to_numpy(self, x: Any) -> Floats:
        """A copy, which is the caller's to keep."""

    def then(self, callback: Callable[[], None]) -> None:
        """Call it once the operations so far have been started. A backend that holds them back does so later."""
        callback()

    # The fusions. This is what each means; a backend may do it in one kernel instead.

    def norm_matmul(self, x: Any, weight: Any, matrix: Any) -> Any:
        return self.matmul(self.norm(x, weight), matrix)

    def matmul_add(self, x: Any, matrix: Any, residual: Any, post_norm: Any = None) -> Any:
        return self.norm_add(self.matmul(x, matrix), post_norm, residual)

    def swiglu_matmul_add(self, gate_up: Any, matrix: Any, residual: Any, post_norm: Any = None) -> Any:
        return self.matmul_add(self.swiglu(gate_up), matrix, residual, post_norm)

    def norm_add(self, x: Any, weight: Any, residual: Any) -> Any:
        """Without a weight, there is no norm."""
        return self.add(residual, x if weight is None else self.norm(x, weight), self.config.residual_scale)


Forward = Callable[[Operations, Weights[Any]], Any]


@dataclass
class GraphCounts:
    captures: int = 0
    replays: int = 0
    capture_seconds: float = 0.0
    steps: int = 0  # with a graph or without

    def clock(self) -> float:
        """Seconds on a clock that stands still while a graph is captured."""
        return time.perf_counter() - self.capture_seconds


class KVStore(Protocol):
    """The keys and values of one engine's cells, in all layers."""

    kv_type: str  # a key of KV_FORMATS

    def read(self, layer: int, cells: CellIds) -> tuple[Floats, Floats]:
        """Copies of the keys and of the values, each (cells, kv_heads, head_size)."""

    def zero(self, cells: CellIds) -> None: ...

    def copy(self, sources: CellIds, targets: CellIds) -> None:
        """The two may overlap."""

    def rotate_keys(self, cells: CellIds, delta: int) -> None:
        """Turn stored keys on by `delta` positions."""


class Backend(ABC):
    """Holds one engine's KV store and scratch space."""

    kv: KVStore
    weights: Weights[Any]
    threads: int
    counts: GraphCounts
    device = "cpu"
    cuda_graphs = False
    samples = False  # whether it takes a batch's `draws`
    kernel_path: str | None = None  # these two only where they can vary: see `Kernels.path`
    precision: str | None = None  # of what enters a matmul
    replay = False  # whether small steps on the CPU are recorded, and then run in one launch

    @abstractmethod
    def run(self, forward: Forward, batch: Batch, greedy: bool, eager: bool = False) -> Any:
        """Returns the caller's own logits (wanted rows, vocabulary), or if `greedy` each of those rows' best token.

        With `eager`, `forward` is really called, and not replayed from a recording.
        """

    def wait(self) -> None:  # noqa: B027  (a CPU has no queue)
        """Return once the device has done all that it was asked to."""


def best_tokens(logits: Floats) -> Ints:
    """(rows, vocabulary) to (rows,)."""
    return np.where(np.isfinite(logits).all(axis=1), logits.argmax(axis=1), NON_FINITE)
