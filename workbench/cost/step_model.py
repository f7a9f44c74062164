"""A model of one step's time. `calibrate` fits its rates to an engine, and `estimate` takes them from a device."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.cache.windows import SLACK
from workbench.cost.work import Cost
from workbench.errors import WorkbenchError, whole_number
from workbench.model.config import Config
from workbench.serving.scheduler import DEFAULT_BUDGET

Share = tuple[int, int, int]  # one sequence's part in a step: (rows, tokens in its cache, rows that get logits)


class StepSize(NamedTuple):
    """All about a step that its time depends on."""

    sequences: int
    rows: int
    logit_rows: int
    cells: float  # that attention reads, in the mean layer
    scores: float  # pairs of a row and a cell that it sees, likewise

    @classmethod
    def of(cls, shares: Iterable[Share], window: int = 0) -> "StepSize":
        sequences = all_rows = logit_rows = cells = scores = 0
        for rows, depth, wanted in shares:
            sequences += 1
            all_rows += rows
            logit_rows += wanted
            cells += depth + rows
            scores += rows * depth + rows * (rows + 1) // 2
            if window and (last := depth + rows - window) > 0:  # the last row has so many cells outside its window
                first = max(0, last - rows + 1)
                cells -= first
                scores -= (first + last) * (last - first + 1) // 2
        return cls(sequences, all_rows, logit_rows, cells, scores)


class Rates(NamedTuple):
    """The numbers that are fitted."""

    fixed: float  # seconds for any step
    per_sequence: float  # seconds
    bandwidth: float  # bytes of weights a second
    flop_rate: float  # of the matrices
    exposed: float  # the share of the shorter of those two that does not hide behind the longer
    cache_bandwidth: float  # bytes of K and V a second
    attention_rate: float  # FLOPs a second


class Parts(NamedTuple):
    """A step's seconds by what they go to."""

    fixed: float
    weights: float
    arithmetic: float
    attention: float


@dataclass(frozen=True)
class StepModel:
    """`name` says what it stands for. `error` is its median error on what it was not fitted to, as a share."""

    name: str
    config: Config = field(repr=False)
    cost: Cost = field(repr=False)
    kv_type: str
    rates: Rates
    error: float = math.nan
    cells: int | None = None  # that the engine has, or that fit on the device if every layer keeps every token
    budget: int = DEFAULT_BUDGET  # the token budget that a simulation has by default

    @cached_property
    def cell_bytes(self) -> int:
        return self.config.kv_bytes_per_token(self.kv_type)

    @cached_property
    def score_flops(self) -> int:
        """In all layers and heads: a query times a key, and a weight times a value."""
        return 4 * self.config.layers * self.config.heads * self.config.head_size

    @cached_property
    def _layers_by_window(self) -> dict[int, int]:
        return Counter(self.config.windows)

    def cache_bytes(self, lengths: Sequence[int]) -> NDArray[np.float64]:
        """Return the bytes of K and V that our engine keeps for a sequence of each of these lengths."""
        kept = sum(
            layers * np.minimum(lengths, window + SLACK if window else math.inf)
            for window, layers in self._layers_by_window.items()
        )
        return np.multiply(kept, self.cell_bytes) / self.config.layers

    def size_of(self, shares: Sequence[Share]) -> StepSize:
        cells = scores = 0.0
        for window, layers in self._layers_by_window.items():
            size = StepSize.of(shares, window)
            cells += size.cells * layers / self.config.layers
            scores += size.scores * layers / self.config.layers
        return StepSize(size.sequences, size.rows, size.logit_rows, cells, scores)

    def parts_of(self, size: StepSize) -> Parts:
        cost = self.cost
        rates = self.rates
        fixed = rates.fixed + size.sequences * rates.per_sequence
        weight_bytes = cost.layer_bytes_for(size.rows) + (cost.output_bytes if size.logit_rows else 0)
        flops = 2 * (size.rows * cost.layer_weights + size.logit_rows * cost.output_weights)
        reading = weight_bytes / rates.bandwidth
        computing = flops / rates.flop_rate
        if reading > computing:  # the two overlap, but only in part
            computing *= rates.exposed
        else:
            reading *= rates.exposed
        cache = size.cells * self.cell_bytes / rates.cache_bandwidth
        scores = size.scores * self.score_flops / rates.attention_rate
        return Parts(fixed, reading, computing, cache + scores)

    def seconds_of(self, shares: Iterable[Share]) -> float:
        """Any step: a (rows, depth, rows that get logits) for each of its sequences."""
        return sum(self.parts_of(self.size_of(_checked(shares))))

    def decode_seconds(self, depths: Sequence[int], steps: int) -> NDArray[np.float64]:
        """The seconds of each of several decode steps in a row, by sequences that start at these depths."""
        lengths = np.add.outer(np.arange(1, steps + 1), depths)
        cells = sum(
            (np.minimum(lengths, window) if window else lengths).sum(axis=1) * layers / self.config.layers
            for window, layers in self._layers_by_window.items()
        )
        count = len(depths)
        without_attention = sum(self.parts_of(StepSize(count, count, count, 0, 0)))
        return without_attention + np.multiply(cells, self.parts_of(StepSize(count, count, count, 1, 1)).attention)

    def parts(self, rows: int = 1, depth: int = 0, sequences: int = 1) -> Parts:
        """Each sequence has so many rows after `depth` tokens, and logits for its last."""
        share = (whole_number("rows", rows, 1), whole_number("depth", depth, 0), 1)
        one = self.size_of([share])
        count = whole_number("sequences", sequences, 1)
        return self.parts_of(StepSize._make(count * number for number in one))

    def seconds(self, rows: int = 1, depth: int = 0, sequences: int = 1) -> float:
        return sum(self.parts(rows, depth, sequences))

    def prefill_seconds(self, tokens: int, batch_size: int = 512, depth: int = 0) -> float:
        """A whole prompt, with logits for its last token."""
        return sum(self.seconds_of([share]) for share in prompt_steps(tokens, batch_size, depth))


def _checked(shares: Iterable[Share]) -> list[Share]:
    try:
        return [
            (
                whole_number("rows", rows, 1),
                whole_number("depth", depth, 0),
                whole_number("logit rows", wanted, 0, rows),
            )
            for rows, depth, wanted in shares
        ]
    except (TypeError, ValueError):
        raise WorkbenchError(f"A step is a list of (rows, depth, rows with logits), not {shares!r:.60}.") from None


def prompt_steps(tokens: int, batch_size: int, depth: int = 0) -> list[Share]:
    end = whole_number("depth", depth, 0) + whole_number("tokens", tokens, 1)
    starts = range(depth, end, whole_number("batch_size", batch_size, 1))
    return [(min(batch_size, end - start), start, int(start == starts[-1])) for start in starts]
