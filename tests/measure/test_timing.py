import itertools

import pytest

from workbench.measure import machine, timing
from workbench.measure.results import Row
from workbench.measure.timing import Arm, interleave, speedups


def test_arms_take_turns_and_only_their_runs_are_timed(monkeypatch):
    now, calls, said = [0.0], [], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def spend(name, seconds):
        return lambda: (calls.append(name), now.__setitem__(0, now[0] + seconds))

    arms = [
        Arm("a", spend("a", 2), 10),
        Arm("b", spend("b", 1), 10, before=spend("-", 99), warm_up=spend("w", 0.5), warm_up_share=0.5),
    ]
    rows = interleave(arms, 3, said.append)
    assert "".join(calls) == "a-w" + "a-b" + "-ba" + "a-b"
    assert [row.samples for row in rows] == [[5.0] * 3, [10.0] * 3]
    assert "about 9 s" in said[0]


def test_a_speedup_pairs_the_samples_of_one_round():
    rows = [Row(arm=arm, metric="m", unit="u", samples=s) for arm, s in [("slow", [1, 10]), ("fast", [3, 20])]]
    assert [row.samples for row in speedups(rows, over="slow")] == [[3, 2]]


@pytest.mark.parametrize(("cores", "others", "disturbed"), [(2, 0.0, False), (2, 1e6, True), (10**8, 1e6, False)])
def test_other_work_disturbs_only_when_it_takes_needed_cores(monkeypatch, cores, others, disturbed):
    monkeypatch.setattr(machine.os, "cpu_count", lambda: cores)
    seconds = itertools.count(0, others)
    monkeypatch.setattr(machine, "_others_seconds", lambda _: next(seconds))
    assert interleave([Arm("a", lambda: sum(range(999)), 1, {"threads": 2})], 1)[0].disturbed is disturbed
