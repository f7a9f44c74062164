"""A model of one step's time. `calibrate` fits its rates to an engine, and `estimate` takes them from a device."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.cache.cells import MAX_SEQS
from workbench.cache.windows import SLACK, gives_slots_away
from workbench.cost.scans import Scan, scans
from workbench.cost.work import Cost, Work, recurrence_work
from workbench.errors import WorkbenchError, whole_number
from workbench.model.config import Config
from workbench.serving.scheduler import DEFAULT_BUDGET

Share = tuple[int, int, int]  # one sequence's part in a step: (rows, tokens in its cache, rows that get logits)


class StepSize(NamedTuple):
    """All about a step that its time depends on."""

    sequences: int
    rows: int
    logit_rows: int
    cache_bytes: float  # of K and V that attention reads, and of recurrent states that are read and written
    attention_flops: float  # on both of those


class Rates(NamedTuple):
    """The numbers that are fitted."""

    fixed: float  # seconds for any step
    per_sequence: float  # seconds
    bandwidth: float  # bytes of weights a second
    flop_rate: float  # of the matrices
    exposed: float  # the share of the shorter of those two that does not hide behind the longer
    cache_bandwidth: float  # bytes of K and V, or of recurrent states, a second
    attention_rate: float  # FLOPs a second


class Parts(NamedTuple):
    """A step's seconds by what they go to."""

    fixed: float
    weights: float
    arithmetic: float
    attention: float  # with what stands in its place in a hybrid: the work on the recurrent states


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
    max_sequences: int = MAX_SEQS  # that the engine can have under way at once
    request_seconds: float = 0.0  # that a request to a server spends outside the steps, as in the network

    @cached_property
    def cell_bytes(self) -> int:
        return self.config.kv_bytes_per_token(self.kv_type)

    @cached_property
    def _scans(self) -> list[Scan]:
        return scans(self.config, self.kv_type)

    @cached_property
    def _recurrence(self) -> Work:
        """The bytes of one sequence, and the FLOPs of one row."""
        return recurrence_work(self.config, 1)

    def kv_bytes(self, lengths: Sequence[int]) -> NDArray[np.float64]:
        """Return the bytes of K and V that our engine keeps for a sequence of each of these lengths."""
        kept = np.zeros(len(lengths))
        for group in self.config.groups:
            most = group.window + SLACK if gives_slots_away(self.config, group) else math.inf
            kept += np.minimum(lengths, most) * group.slot_bytes(self.kv_type)
        return kept

    def size_of(self, shares: Sequence[Share]) -> StepSize:
        all_rows = logit_rows = cache_bytes = flops = 0
        for rows, depth, wanted in shares:
            all_rows += rows
            logit_rows += wanted
            for scan in self._scans:
                own_bytes, own_flops = scan.work(rows, depth, wanted)
                cache_bytes += own_bytes
                flops += own_flops
        state_bytes = len(shares) * self._recurrence.bytes
        state_flops = all_rows * self._recurrence.flops
        return StepSize(len(shares), all_rows, logit_rows, cache_bytes + state_bytes, flops + state_flops)

    def parts_of(self, size: StepSize) -> Parts:
        cost = self.cost
        rates = self.rates
        fixed = rates.fixed + size.sequences * rates.per_sequence
        weight_bytes = cost.layer_bytes_for(size.rows) + cost.output_bytes_for(size.logit_rows)
        flops = 2 * (size.rows * cost.layer_weights + size.logit_rows * cost.output_weights)
        reading = weight_bytes / rates.bandwidth
        computing = flops / rates.flop_rate
        if reading > computing:  # the two overlap, but only in part
            computing *= rates.exposed
        else:
            reading *= rates.exposed
        attention = size.cache_bytes / rates.cache_bandwidth + size.attention_flops / rates.attention_rate
        return Parts(fixed, reading, computing, attention)

    def seconds_of(self, shares: Iterable[Share]) -> float:
        """Any step: a (rows, depth, rows that get logits) for each of its sequences."""
        return sum(self.parts_of(self.size_of(_checked(shares))))

    def decode_seconds(self, depths: Sequence[int], steps: int) -> NDArray[np.float64]:
        """The seconds of each of several decode steps in a row, by sequences that start at these depths."""
        lengths = np.add.outer(np.arange(1, steps + 1), depths)
        count = len(depths)
        state = self._recurrence
        without_scans = sum(self.parts_of(StepSize(count, count, count, count * state.bytes, count * state.flops)))
        seconds = np.full(steps, without_scans)
        for scan in self._scans:
            entry_seconds = self.parts_of(StepSize(1, 1, 1, scan.entry_bytes, scan.entry_flops)).attention
            seconds += scan.seen(lengths).sum(axis=1) * (scan.layers * entry_seconds)
        return seconds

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
