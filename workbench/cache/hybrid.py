"""`engine.cache` of a model with recurrent layers: the KV cache of its attention layers, and a pool of states.

A state cannot be rewound. To go on from the middle of a sequence, the cache starts at the nearest earlier state that it
has kept, a *checkpoint*, and runs the tokens in between again. So it matters where the checkpoints are. By default a
prompt gets them where a later request is likely to part from it:

- at its end, and one token before, because a repeated prompt must run its last token again;
- before its last few control tokens, which is where a chat's messages start;
- 16, 32, 64, ... tokens before its end, so that going back any distance recomputes at most as much again.

An answer gets one every 256 tokens. Wherever a state had to be recomputed, that becomes a checkpoint too.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import numpy as np

from workbench.cache.cells import EMPTY, MAX_SEQS, checked_seq
from workbench.cache.index import CellIds
from workbench.cache.kv_cache import KVCache
from workbench.cache.pools import Store
from workbench.cache.recompute import STEP_ROWS, cached_view
from workbench.cache.states import (
    FALLBACK,
    MESSAGE_START,
    NONE,
    PASSING,
    PROMPT_END,
    SLOTS_PER_SEQUENCE,
    StatePool,
    StateStore,
)
from workbench.cache.uninterruptible import uninterruptible
from workbench.cache.views import CheckedStep, Prepared, StateView, View
from workbench.errors import WorkbenchError
from workbench.model.model import Model

NEAREST_GAP = 16
MESSAGES = 3  # so many last messages of a chat get a checkpoint
ANSWER_INTERVAL = 256
DRAFT_ROWS = 8  # in a step with at most so many rows of a sequence, any row with logits may be the last one accepted


def checkpoint_lengths(length: int, message_starts: Sequence[int], every: int | None) -> dict[int, int]:
    """Return after how many tokens a prompt of `length` tokens gets its checkpoints, and the weight of each."""
    at_the_end = {length - 1: MESSAGE_START, length: PROMPT_END}
    if every is not None:
        return dict.fromkeys(range(every, length, every) if every else (), FALLBACK) | at_the_end
    # One message ends a few tokens before the next starts. A checkpoint at the first of them serves both.
    starts = [start for before, start in zip([0, *message_starts], message_starts, strict=False) if start - before > 8]
    gaps = (NEAREST_GAP << doubling for doubling in range(length.bit_length()))
    fallbacks = {length - gap: FALLBACK for gap in gaps if gap < length}
    return fallbacks | dict.fromkeys(starts[-MESSAGES:], MESSAGE_START) | at_the_end


class HybridCache(KVCache):
    """`slots` is the size that was asked for. `states` has fewer if there are fewer cells, since each needs a cell."""

    def __init__(
        self,
        size: int,
        lookup: str | None,
        model: Model,
        stores: Sequence[Store],
        states: StateStore,
        slots: int,
        checkpoint_every: int | None,
    ) -> None:
        super().__init__(size, lookup, model, stores)
        self.states = StatePool(states, model.config.state_bytes)
        self.max_sequences = min(MAX_SEQS, slots // SLOTS_PER_SEQUENCE)
        self._name = model.name
        self._is_control = model.tokenizer.is_control
        self._every = checkpoint_every
        self._planned: dict[int, tuple[int, dict[int, int]]] = {}  # by sequence: its prompt's length, and its plan
        self._under_way: set[int] = set()  # sequences that have had a step. A cached prompt is only a fork.

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.states.nbytes

    def checkpoints(self, seq: int) -> list[int]:
        """Return the lengths of the sequence at which the cache has a state, so that a rewind to there is free."""
        with self.lock:
            return list((np.flatnonzero(np.isin(self.stamps[self.of(seq)], self.states.stamps)) + 1).tolist())

    def expect_prompt(self, seq: int, tokens: Sequence[int]) -> None:
        count = self.index[seq].count
        starts = [count + place for place, token in enumerate(tokens) if self._is_control(token)]
        self._planned[seq] = (count + len(tokens), checkpoint_lengths(count + len(tokens), starts, self._every))

    def _weight_at(self, seq: int, length: int) -> int:
        """Return the weight of the sequence's state after `length` tokens. It is PASSING, or 0, between checkpoints."""
        end, planned = self._planned.get(seq, (0, {}))
        if length <= end:
            return planned.get(length, PASSING)
        interval = ANSWER_INTERVAL if self._every is None else self._every
        return FALLBACK if interval and length % interval == 0 else PASSING

    def _last_stamp(self, seq: int) -> int:
        cells = self.of(seq)
        return self.stamps.item(cells[-1]) if len(cells) else NONE - 1  # no slot has that stamp

    def _take_slots(self, needed: int, wanted: int, read: list[int]) -> list[int]:
        latest = list(map(self._last_stamp, self._under_way.union(self._planned)))
        slots = self.states.take(needed, wanted, read, latest)
        if len(slots) < needed:
            raise WorkbenchError(
                f"A step of {needed} sequences needs two recurrent states for each, and this engine has room for "
                f"{self.states.store.slots}. Put fewer sequences in a step, or make the engine with more state_slots."
            )
        return slots

    # A step

    def prepare(self, step: CheckedStep) -> Prepared:
        """Each sequence writes its state after its last row; and if there is room, after its checkpoints and drafts."""
        wants_logits = np.zeros(len(step.tokens), bool)
        wants_logits[step.wanted] = True
        optional: dict[int, float] = {}  # for each row whose state is worth a slot: how much
        for seq, rows in step.rows_of.items():
            count = self.index[seq].count
            if step.positions[rows[-1]] != count + len(rows) - 1:
                self._refuse("leave a gap in a sequence's positions")
            for length, row in enumerate(rows[:-1].tolist(), count + 1):
                if weight := self._weight_at(seq, length):
                    optional[row] = weight
                elif wants_logits[row] and len(rows) <= DRAFT_ROWS:  # the first draft token is most often the wrong one
                    optional[row] = 1 / (length - count + 1)
        read = list(map(self._last_stamp, step.rows_of))
        slots = self._take_slots(len(read), len(optional), read)
        targets = np.full(len(step.tokens), NONE, np.int64)
        by_worth = sorted(optional, key=lambda row: (optional[row], row), reverse=True)
        targets[([rows[-1] for rows in step.rows_of.values()] + by_worth)[: len(slots)]] = slots
        sources = [self.states.slot_of(stamp) for stamp in read]
        return super().prepare(step)._replace(states=StateView(list(step.rows_of.values()), sources, targets))

    def commit(self, prepared: Prepared, accepted: Mapping[int, int] | None = None) -> None:
        counts = {seq: self.index[seq].count for seq in prepared.step.rows_of}
        super().commit(prepared, accepted)
        assert prepared.states
        for (seq, rows), source in zip(prepared.step.rows_of.items(), prepared.states.sources, strict=True):
            if seq not in self._under_way and source != NONE:
                self.states.touch(source, self.states.weights[source] + PROMPT_END)
            self._under_way.add(seq)
            added = self.of(seq)[counts[seq] :]
            slots = prepared.states.targets[rows[: len(added)]]
            for place in np.flatnonzero(slots != NONE).tolist():
                weight = self._weight_at(seq, counts[seq] + place + 1)
                self.states.assign(slots[place], self.stamps[added[place]], weight)

    def refill(self, positions: Mapping[int, int], execute: Callable[[Prepared], object]) -> None:
        read = list(map(self._last_stamp, positions))
        for seq, stamp in zip(positions, read, strict=True):
            if self.index[seq].count and self.states.slot_of(stamp) == NONE:
                self._recompute_state(seq, read, execute)

    def _recompute_state(self, seq: int, spared: list[int], execute: Callable[[Prepared], object]) -> None:
        """Run the sequence's tokens again from its last checkpoint. The attention layers read what they still hold."""
        cells = self.of(seq)
        positions = np.arange(len(cells), dtype=np.int64)
        for low in range(max(self.checkpoints(seq), default=0), len(cells), STEP_ROWS):
            high = min(low + STEP_ROWS, len(cells))
            rows = np.arange(high - low)
            source = self.stamps.item(cells[low - 1]) if low else NONE - 1
            targets = np.full(len(rows), NONE, np.int64)
            (targets[-1],) = self._take_slots(1, 0, [source, *spared])
            views = []
            for pool in self.pools:
                starts = (positions[low:high] - (pool.group.window or high) + 1).clip(min=0)
                views.append(View.of([cached_view(cells, starts, positions, low)], writes=False))
            step = CheckedStep(
                self.tokens[cells[low:high]].astype(np.int64), positions[low:high], rows[:0], {seq: rows}
            )
            execute(Prepared(step, {}, views, NONE, StateView([rows], [self.states.slot_of(source)], targets)))
            self.states.assign(targets[-1], self.stamps[cells[high - 1]], FALLBACK if high == len(cells) else PASSING)
            self.recomputed += len(rows)

    def put_states(self, cells: CellIds, states: np.ndarray) -> None:
        """Give these cells these states, as checkpoints. If there is no room for all, the last cells get theirs."""
        slots = self._take_slots(min(1, len(cells)), max(0, len(cells) - 1), [])
        first = len(cells) - len(slots)
        self.states.store.load(np.array(slots, np.int64), states[first:])
        for slot, cell in zip(slots, cells[first:], strict=True):
            self.states.assign(slot, self.stamps[cell], PROMPT_END)

    # The sequence operations. Only a sequence's end can be cut off, and only its start can be shared.

    def _leave(self, seq: int, cells: CellIds) -> None:
        super()._leave(seq, cells)
        self.states.forget(self.stamps[cells[self.positions[cells] == EMPTY]])
        if len(cells) == self.index[seq].count:
            self._under_way.discard(seq)
            self._planned.pop(seq, None)

    def _refuse(self, what: str) -> NoReturn:
        raise WorkbenchError(
            f"{self._name} has recurrent layers, whose state sums up all tokens in their order, so it cannot {what}. "
            "You can cut off a sequence's end, or fork its start into an empty sequence, or prefill again."
        )

    @uninterruptible
    def seq_rm(self, seq: int, p0: int = 0, p1: int = -1) -> None:
        for one in list(self.index) if checked_seq(seq, -1) == -1 else [int(seq)]:
            start, stop = self.places(one, p0, p1)
            if start < stop < self.index[one].count:
                self._refuse("remove tokens before a sequence's end (seq_rm)")
        super().seq_rm(seq, p0, p1)

    @uninterruptible
    def seq_cp(self, src: int, dst: int, p0: int = 0, p1: int = -1) -> None:
        start, stop = self.places(checked_seq(src), p0, p1)
        held = self.of(dst)
        common = min(len(held), stop)
        if start < stop and (start > len(held) or not np.array_equal(held[:common], self.of(src)[:common])):
            self._refuse("share cells without all that came before them (seq_cp)")
        super().seq_cp(src, dst, p0, p1)
        self.index[dst].exact = max(self.index[dst].exact, min(self.index[src].exact, stop) * (start < stop))
        if (slot := self.states.slot_of(self._last_stamp(dst))) != NONE:
            self.states.touch(slot, max(self.states.weights[slot], PROMPT_END))

    def seq_add(self, seq: int, p0: int, p1: int, delta: int) -> None:
        if delta != 0:
            self._refuse("shift positions (seq_add)")

    def add(self, seq: int, pos: int, token: int) -> None:
        self._refuse("take a cell that no step has computed (add)")

    def check_can_roll_over(self) -> None:
        self._refuse("roll over (keep=, roll_over)")
