"""`engine.cache`: the cells, with one pool of keys and values for each group of layers.

A step uses the cache in two calls. `prepare` picks free cells for the step's rows and tells attention which slots to
read, but no sequence changes yet. The forward pass then writes K and V to those free slots. `commit` finally adds the
rows to their sequences. So a step that fails needs no undoing, and a rejected draft token is simply never committed.

| word | meaning | in vLLM |
|---|---|---|
| row | one token of a step | a scheduled token |
| cell | the record of one cached token; `cells.py` allocates them | a block, of one token |
| index | a sequence's cells in position order | the block table |
| place | a cell's rank in an index; its position, unless cells were evicted | |
| exact | said of cells that hold just what a fresh prefill would, so that a prefix can be reused | |
| group, pool | layers that need the same memory, and that memory. Llama has one of each. | a KV cache group |
| slot | where a cell's K and V lie in a pool; the cell's own number, unless the pool has a window | a slot |
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from workbench.cache.cells import EMPTY, MAX_SEQS, Cells
from workbench.cache.index import NO_CELLS, CellIds, SequenceIndex, common_length
from workbench.cache.pools import Pool, Store
from workbench.cache.recompute import recompute_windows
from workbench.cache.uninterruptible import uninterruptible
from workbench.cache.views import CheckedStep, Ints, Prepared, SequenceView, View
from workbench.cache.windows import WindowPool, gives_slots_away
from workbench.errors import WorkbenchError, whole_number
from workbench.model.model import Model


class KVCache(Cells):
    """`stores` are the backend's tensors, one for each of the model's groups of layers."""

    def __init__(self, size: int, lookup: str | None, model: Model, stores: Sequence[Store]) -> None:
        super().__init__(size, lookup)
        self.pools = [
            WindowPool(group, store, self) if gives_slots_away(model.config, group) else Pool(group, store)
            for group, store in zip(model.config.groups, stores, strict=True)
        ]
        self.window_pools = [pool for pool in self.pools if isinstance(pool, WindowPool)]
        self.last_token = model.config.vocab_size - 1
        self.recomputed = 0  # tokens that have run again, to `refill` what a pool had given away
        self.max_sequences = MAX_SEQS  # that can be under way at once
        self._has_late_layers = bool(model.config.shared_kv_layers)  # which run only the rows that want logits
        self._bos = model.tokenizer.bos

    @property
    def nbytes(self) -> int:
        """The memory that is allocated for keys and values, in all pools."""
        return sum(pool.nbytes for pool in self.pools)

    # A step

    def refill(self, positions: Mapping[int, int], execute: Callable[[Prepared], object]) -> None:
        """Recompute what a pool has given away, but these sequences need at these positions. Llama never has to."""
        for seq, position in positions.items() if self.window_pools else ():
            self.recomputed += recompute_windows(self, seq, position, execute)

    def prepare(self, step: CheckedStep) -> Prepared:
        """Choose cells for the step's rows, and list the slots that each row writes and reads."""
        self.revision += 1  # a step that was prepared earlier would use the same free cells
        free_cells = self.next_cells(len(step.tokens))  # only the commit takes them
        views = []
        for pool in self.pools:
            slots = _by_sequence(step, pool.find_slots(free_cells))  # without a window, a cell's slot is its number
            views.append(View.of([self._view(pool, step, seq, slots[seq]) for seq in step.rows_of]))
        if self._has_late_layers and len(step.wanted):
            views += [view.only(step.wanted) for view in views]
        return Prepared(step, _by_sequence(step, free_cells), views, self.revision)

    def _view(self, pool: Pool, step: CheckedStep, seq: int, new_slots: CellIds) -> SequenceView:
        """List what one sequence's rows may see in one group of layers. Without a window, that is all its cells."""
        index = self.index[seq]
        rows = step.rows_of[seq]
        window = pool.group.window
        skipped = index.window_start(step.positions.item(rows[0]), window)
        past = index.cells[skipped:]
        positions = functools.partial(self._positions_of, past, step.positions[rows])
        starts = positions().searchsorted(step.positions[rows] - window + 1) if window else np.zeros_like(rows)
        return SequenceView(rows, pool.slots_of(past), new_slots, starts, skipped, positions)

    def _positions_of(self, cells: CellIds, later_positions: Ints) -> Ints:
        return np.concatenate([self.positions[cells], later_positions])

    def commit(self, prepared: Prepared, accepted: Mapping[int, int] | None = None) -> None:
        """Add a prepared step's rows to their sequences: for each sequence its first `accepted[seq]` rows, or all.

        `append` takes cells from the top of the free stack, which is where `prepare` saw them. They are the same cells,
        because an unchanged `revision` means an unchanged stack.
        """
        if prepared.revision != self.revision:
            raise WorkbenchError(
                "The cache changed in the middle of a step. A logits processor or an override must not use the engine "
                "that calls it. Change the cache between steps, or use a second engine."
            )
        step = prepared.step
        kept = {seq: len(rows) if accepted is None else accepted[seq] for seq, rows in step.rows_of.items()}
        if sum(kept.values()) < len(step.tokens):
            self._put_on_top(prepared, kept)
        free_before = self.free
        counts_before = {seq: self.index[seq].count for seq in kept}
        try:
            for number, (seq, count) in enumerate(kept.items()):
                if count:
                    rows = step.rows_of[seq][:count]
                    cells = self.append(seq, step.positions[rows], step.tokens[rows])
                    _extend_exact(self.index[seq], count)
                    for pool, view in zip(self.pools, prepared.views, strict=False):
                        pool.assign(cells, view.sequences[number].new[:count])
        except BaseException:  # Ctrl-C
            self._undo_appends(free_before, counts_before)
            raise

    def _put_on_top(self, prepared: Prepared, kept: dict[int, int]) -> None:
        """`append` takes cells from the top of the stack. Move the cells of rows that are not kept out of its way."""
        order = [cells[: kept[seq]] for seq, cells in prepared.cells.items()]
        order += [cells[kept[seq] :] for seq, cells in prepared.cells.items()]
        self.stack[self.free - len(prepared.step.tokens) : self.free] = np.concatenate(order)[::-1]

    def _undo_appends(self, free: int, counts: dict[int, int]) -> None:
        """Go back, even from the middle of an append. That works because a taken cell's number stays on the stack."""
        taken = self.stack[self.free : free]
        self.positions[taken] = EMPTY
        self.owners[taken] = 0
        self.free = free
        for pool in self.pools:
            pool.release(taken)
        for seq, count in counts.items():
            self.index[seq].splice(count, self.index[seq].count, NO_CELLS)

    # Whole sequences

    def can_fit(self, tokens: int) -> bool:
        """Return whether this many more tokens fit. A window's pool grows as needed, so only the cells count."""
        return tokens <= self.free

    def expect_prompt(self, seq: int, tokens: Sequence[int]) -> None:
        """Note that the sequence's next steps will prefill these tokens. Only recurrent layers plan for that."""

    def check_can_roll_over(self) -> None:
        """Raise an error if this model's cells cannot be shifted."""

    def release(self, seq: int) -> None:
        """Empty a sequence."""
        self.seq_rm(seq)

    def reusable(self, seq: int, tokens: Sequence[int] | Ints) -> int:
        """Return how many of `tokens`, from the first on, the sequence holds just as a fresh prefill would."""
        index = self.index[seq]
        return common_length(self.tokens[index.cells[: min(index.exact, len(tokens))]], tokens)

    @uninterruptible
    def truncate(self, seq: int, length: int) -> int:
        """Keep only the sequence's first `length` tokens. Returns how many it could keep; the caller runs the rest."""
        index = self.index[seq]
        length = min(length, index.exact)
        self._checkpoint(seq, length)
        self.remove(seq, length, index.count)
        return length

    @uninterruptible
    def fork(self, source: int, target: int, length: int) -> int:
        """Make `target` the first `length` tokens of `source`, sharing their cells. Returns how many it could share."""
        self.release(target)
        length = min(length, self.index[source].exact)
        self.seq_cp(source, target, 0, length)
        return self.truncate(target, length)

    @uninterruptible
    def roll_over(self, seq: int, keep: int) -> None:
        """Make room: keep the first `keep` positions, drop the older half of the rest, and close the gap."""
        self.check_can_roll_over()
        cells = self.of(seq)
        keep = whole_number("keep", keep, 0)
        if keep == 0 and len(cells) and self.tokens[cells[0]] == self._bos:
            keep = int(self.positions[cells[0]]) + 1  # many models write nonsense without their BOS token
        index = self.index[seq]
        start = index.place_of(keep)
        stop = (start + index.count + 1) // 2  # cells are counted, because evictions may have left gaps
        if start < stop:
            self.need(int(self.shared(cells[stop:], seq).sum()), cells[start:stop], seq)  # before anything is dropped
            self.remove(seq, start, stop)
            if start < index.count:
                self.seq_add(seq, keep, -1, keep - index.position_at(start))


def _by_sequence(step: CheckedStep, numbers: CellIds) -> dict[int, CellIds]:
    """Deal out cells or slots, so that each sequence gets neighbouring ones."""
    dealt = {}
    start = 0
    for seq, rows in step.rows_of.items():
        dealt[seq] = numbers[start : start + len(rows)]
        start += len(rows)
    return dealt


def _extend_exact(index: SequenceIndex, added: int) -> None:
    """Freshly computed cells are exact if all cells before them are, and no position was left out."""
    if index.exact == index.count - added and index.next_position == index.count:
        index.exact = index.count
