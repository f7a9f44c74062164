"""Random runs of every operation against a brute-force model that keeps no index and no cell numbers."""

import itertools
from collections import Counter
from dataclasses import dataclass, replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import workbench as wb

SIZE = 14
SEQS = [0, 63, 64, 255]
seqs, ends = st.sampled_from(SEQS), st.integers(-1, 12)
tally = Counter()


@dataclass
class Cell:
    position: int
    token: int  # rises with each add, so it is also the tie rule
    owners: set


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.real, self.cells, self.tokens = wb.Cells(SIZE), [], itertools.count()

    def within(self, seq, p0, p1):
        return [
            c for c in self.cells if (seq < 0 or seq in c.owners) and c.position >= p0 and (p1 < 0 or c.position < p1)
        ]

    @rule(seq=seqs, positions=st.lists(st.integers(0, 10), min_size=1, max_size=6))
    def add(self, seq, positions):
        for position, token in zip(positions, self.tokens, strict=False):
            if len(self.cells) == SIZE:
                with pytest.raises(wb.WorkbenchError):
                    self.real.add(seq, position, token)
            else:
                self.real.add(seq, position, token)
                self.cells.append(Cell(position, token, {seq}))

    @rule(seq=seqs | st.just(-1), p0=ends, p1=ends)
    def seq_rm(self, seq, p0, p1):
        self.real.seq_rm(seq, p0, p1)
        for cell in self.within(seq, p0, p1):
            cell.owners -= set(SEQS) if seq < 0 else {seq}

    @rule(src=seqs, dst=seqs, p0=ends, p1=ends | st.just(-1))
    def seq_cp(self, src, dst, p0, p1):
        self.real.seq_cp(src, dst, p0, p1)
        for cell in self.within(src, p0, p1):
            cell.owners.add(dst)

    @rule(seq=seqs)
    def seq_keep(self, seq):
        self.real.seq_keep(seq)
        for cell in self.cells:
            cell.owners &= {seq}

    @rule(seq=seqs, p0=ends, p1=ends | st.just(-1), delta=st.integers(-5, 5))
    def seq_add(self, seq, p0, p1, delta):
        chosen = self.within(seq, p0, p1) if delta else []
        moved = [replace(c, position=c.position + delta, owners={seq}) for c in chosen if c.position + delta >= 0]
        if len(self.cells) - sum(c.owners == {seq} for c in chosen) + len(moved) > SIZE:
            tally["refused shifts"] += 1
            with pytest.raises(wb.WorkbenchError):
                self.real.seq_add(seq, p0, p1, delta)
            return
        self.real.seq_add(seq, p0, p1, delta)
        for cell in chosen:
            cell.owners.remove(seq)
            tally["copies"] += bool(cell.owners)
        self.cells += moved

    @rule()
    def defrag(self):
        self.real.defrag()
        assert (self.real.positions[: SIZE - self.real.free] >= 0).all()

    @invariant()
    def every_lookup_agrees(self):
        self.cells = [cell for cell in self.cells if cell.owners]
        assert self.real.free == SIZE - len(self.cells)
        for seq, (pos, n) in itertools.product(SEQS, [(1, 3), (4, 1), (7, 2), (9, 0), (13, 13), (40, 2)]):
            own = [(cell.position, cell.token) for cell in self.cells if seq in cell.owners]
            expected = [max((c for c in own if c[0] <= p), default=(0, -1))[1] for p in range(pos - n, pos)]
            for lookup in ("index", "scan", "tight-scan"):
                self.real.lookup = lookup
                assert self.real.prev_tokens(seq, pos, n) == expected, lookup
            tally["lookups"] += 1


def test_all_operations_match_brute_force():
    run_state_machine_as_test(
        Machine, settings=settings(max_examples=150, stateful_step_count=50, derandomize=True, deadline=None)
    )
    assert tally["lookups"] >= 100_000 and tally["copies"] and tally["refused shifts"], tally
