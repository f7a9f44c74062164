"""What a backend must offer. The forward pass is written in these operations and knows nothing else."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.cache.pools import SlotIds, Store
from workbench.cache.states import StateStore
from workbench.cache.views import StateView, View
from workbench.hardware import memory_bytes
from workbench.model.config import Config
from workbench.model.weights import Weights

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]
NON_FINITE = -1  # stands for the chosen token when the logits hold NaN or inf


class Draw(NamedTuple):
    """All that a device needs to sample one token."""

    temperature: float  # above 0
    top_k: int  # from 1 to the vocabulary's size
    top_p: float
    min_p: float
    uniform: float  # a random number from 0 to below 1


@dataclass(frozen=True)
class Batch:
    """A prepared step, as a backend gets it."""

    tokens: Ints  # (rows,)
    positions: Ints  # (rows,)
    wanted: Ints  # the rows that get logits
    views: Sequence[View]  # the slots that each row writes and reads. An attention layer's is `config.view_of(layer)`.
    ngram_rows: Ints = field(default_factory=lambda: np.empty((0, 0), np.int64))  # (rows, heads), if there is a table
    draws: Sequence[Draw] = ()  # one for each wanted row, if the backend is to sample and not to take the best token
    states: StateView | None = None  # if the model has recurrent layers

    def positions_in(self, layer: int, config: Config) -> Ints:
        """Return the positions of the rows that a layer runs. One that stores nothing runs only the wanted rows."""
        return self.positions if layer < config.kv_layers else self.positions[self.wanted]


class Operations(ABC):
    """One step's operations. Activations are (rows, values) in the backend's own form.

    Every operation returns new activations and leaves its arguments as they were, so any two can be combined.
    A row of `qkv` holds all query heads, then all key heads, then all value heads.
    """

    config: Config

    @abstractmethod
    def embed(self, table: Any, scale: float) -> Any:
        """Each token's row of an embedding table, times `scale`."""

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
    def norm_heads(self, layer: int, qkv: Any, weight: Any) -> Any:
        """`norm` for each query head and each key head."""

    @abstractmethod
    def rope(self, layer: int, qkv: Any) -> Any:
        """Rotate each query head and each key head by its row's position, at this layer's frequencies."""

    @abstractmethod
    def store_kv(self, layer: int, qkv: Any) -> None:
        """Write each row's keys and values to its slot."""

    @abstractmethod
    def read_kv(self, layer: int, slots: SlotIds) -> tuple[Any, Any]:
        """Return copies of these slots' keys and values, each (slots, kv_heads, size), in the backend's `Arrays`."""

    @abstractmethod
    def attend(self, layer: int, qkv: Any, chosen: Any = None) -> Any:
        """For each query head: softmax(q·k) over the slots that its row may see, times their values.

        With `chosen`, which `choose_blocks` has returned, a row sees only the slots that were chosen for it.
        """

    @abstractmethod
    def swiglu(self, gate_up: Any) -> Any:
        """silu(first half) * second half. Where the family says so, gelu takes silu's place."""

    @abstractmethod
    def experts_add(self, x: Any, scores: Any, gate_up: Any, down: Any, residual: Any, scales: Any = None) -> Any:
        """Each row goes through its best experts by `scores`. Their results are averaged by the softmax of those
        scores, and added to the residual. An expert's weights are read once, for all its rows.
        `scales`, a vector, multiplies each expert's result."""

    @abstractmethod
    def wanted_rows(self, x: Any) -> Any:
        """The rows that want logits, or None if none does."""

    @abstractmethod
    def from_numpy(self, values: Floats) -> Any: ...

    @abstractmethod
    def to_numpy(self, x: Any) -> Floats:
        """Return a copy, which is the caller's to keep."""

    def from_array(self, values: Any) -> Any:
        """Like `from_numpy`, for the backend's `Arrays`."""
        return self.from_numpy(values)

    def to_array(self, x: Any) -> Any:
        """Like `to_numpy`, for the backend's `Arrays`."""
        return self.to_numpy(x)

    def enter(self, layer: int, x: Any) -> Any:
        """Return `x`, which is about to enter this layer, or to leave the last one. `trace` and `inspect` watch it."""
        return x

    def then(self, callback: Callable[[], None]) -> None:
        """Call `callback` once the operations so far have been started. A backend that queues them calls it later."""
        callback()

    # Only the layers in `engine/layers/` and Ministral 3 need the following. `reference_layers.py` has the maths.
    # An `activation` is "none", "sigmoid", "silu" or "gelu". A *part* is one of several equal stretches of a row.

    @abstractmethod
    def columns(self, x: Any, start: int, stop: int) -> Any:
        """x[:, start:stop]."""

    @abstractmethod
    def scaled(self, x: Any, factor: float) -> Any:
        """x * factor."""

    @abstractmethod
    def gated(self, x: Any, gates: Any, activation: str = "none") -> Any:
        """x * activation(gates)."""

    @abstractmethod
    def repeated(self, x: Any, count: int) -> Any:
        """Each row `count` times, side by side."""

    @abstractmethod
    def spread(self, x: Any, gates: Any) -> Any:
        """Each row once for each of its gates, side by side, times the sigmoid of that gate."""

    @abstractmethod
    def mean_of_parts(self, x: Any, count: int) -> Any:
        """The mean of each row's `count` parts."""

    @abstractmethod
    def match_parts(self, keys: Any, queries: Any, count: int) -> Any:
        """For each of `count` parts: the signed square root of key·query / sqrt(size)."""

    @abstractmethod
    def norm_parts(self, x: Any, weight: Any, size: int) -> Any:
        """`norm` for each part of `size` values. `weight` is as wide as a whole row."""

    @abstractmethod
    def capped(self, x: Any, cap: float) -> Any:
        """cap * tanh(x / cap)."""

    @abstractmethod
    def grow_queries(self, layer: int, qkv: Any) -> Any:
        """Multiply each row's queries by its `query_factors`."""

    @abstractmethod
    def convolve(self, layer: int, name: str, x: Any, taps: Any, activation: str = "none", spacing: int = 1) -> Any:
        """A causal convolution of each channel over tokens that are `spacing` apart. The state `name` has the past."""

    @abstractmethod
    def delta_rule(self, layer: int, qkv: Any, beta_alpha: Any, decay: Any, bias: Any) -> Any:
        """The gated delta rule, for each sequence's rows in order. Returns what each row's queries read."""

    @abstractmethod
    def choose_blocks(self, layer: int, q: Any, k: Any, key_norm: Any) -> Any:
        """Store the indexer's keys, and choose the blocks that each row attends to. The result is for `attend`."""

    @abstractmethod
    def chosen_masks(self, layer: int, chosen: Any) -> list[Mask]:
        """Return that choice as a NumPy mask (rows, slots) for each sequence of the layer's view."""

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


class Arrays:
    """The kind of array that a reader's own functions get from a backend. This class is NumPy's."""

    name = "numpy"

    def memory_bytes(self) -> int:
        return memory_bytes()

    def constant(self, values: Floats) -> Any:
        """Return an array for weights, which all engines of a model share."""
        values.flags.writeable = False
        return values

    def argument(self, value: Any) -> Any:
        """Return `value` as a reader's function may have it: an array in one piece, which nothing else depends on."""
        return value.copy() if isinstance(value, np.ndarray) and value.flags.writeable else value

    def floats(self, values: Any) -> Any:
        return np.asarray(values, np.float32)

    def to_numpy(self, array: Any) -> Floats:
        return np.asarray(array)


def query_factors(config: Config, positions: Ints) -> Floats:
    """Return (rows, 1): Ministral 3 sharpens its attention a little with each multiple of its original length."""
    factors = 1 + config.query_growth * np.log1p(positions // config.original_context)
    return np.asarray(factors[:, None], np.float32)


def kv_bytes(config: Config, slots: Sequence[int], kv_type: str) -> int:
    """Return the memory of stores with these numbers of slots, one for each group of layers."""
    return sum(count * group.slot_bytes(kv_type) for group, count in zip(config.groups, slots, strict=True))


class Backend(ABC):
    """Holds one engine's keys and values and its scratch space, and runs forward passes."""

    stores: Sequence[Store]  # one for each group of layers
    states: StateStore  # it has no slots unless the model has recurrent layers
    arrays = Arrays()
    weights: Weights[Any]
    threads: int
    counts: GraphCounts
    device = "cpu"
    cuda_graphs = False
    samples_on_device = False  # whether it takes a batch's `draws`
    kernel_path: str | None = None  # these two only where they can vary: see `Kernels.path`
    precision: str | None = None  # of what enters a matmul
    replay = False  # whether small steps on the CPU are recorded, and then run in one launch

    @abstractmethod
    def run(self, forward: Forward, batch: Batch, as_tokens: bool, eager: bool = False) -> Any:
        """Run `forward` on the batch. Returns logits (wanted rows, vocabulary), which are the caller's to keep.

        With `as_tokens`, it returns a token for each wanted row instead: the best one, or as `batch.draws` says.
        With `eager`, `forward` is really called, and not replayed from a recording.
        """

    def wait(self) -> None:  # noqa: B027  (a CPU has no queue)
        """Return once the device has done all that it was asked to."""

    def at_next_launch(self, function: Callable[[], None]) -> None:
        """Call `function` just before the next kernel launch, during which other threads can have the GIL.

        This default calls it at once. It suits a backend that returns to Python after every operation.
        """
        function()


def best_tokens(logits: Floats) -> Ints:
    """Turn logits (rows, vocabulary) into each row's best token (rows,)."""
    tokens = np.empty(len(logits), np.int64)
    for number, row in enumerate(logits):  # row by row, because argmax would first copy rows that have padding
        best = row.argmax()  # this finds NaN too
        tokens[number] = best if np.isfinite(row[best]) and np.isfinite(row.min()) else NON_FINITE
    return tokens
