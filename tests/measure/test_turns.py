import itertools

import pytest

import workbench as wb
from workbench.measure import machine, turns
from workbench.measure.turns import Arm, time_arms


@pytest.fixture
def spend(monkeypatch):
    """Makes functions that take so many seconds of a clock that otherwise stands still, and that note their calls."""
    now = [0.0]
    monkeypatch.setattr(turns.time, "perf_counter", lambda: now[0])

    def spend(name, seconds):
        return lambda: (spend.calls.append(name), now.__setitem__(0, now[0] + seconds))

    spend.calls = []
    return spend


def test_arms_take_turns_and_only_their_runs_are_timed(spend):
    said = []
    arms = [
        Arm("a", spend("a", 2), 10, "tok/s"),
        Arm("b", spend("b", 1), 10, "tok/s", before=spend("-", 99), warm_up=spend("w", 0.5), warm_up_share=0.5),
    ]
    rows = time_arms(arms, 3, say=said.append)
    assert "".join(spend.calls) == "a-w" + "a-b" + "-ba" + "a-b"
    assert [row.samples for row in rows] == [[5.0] * 3, [10.0] * 3]
    assert "about 9 s" in said[0]


@pytest.mark.parametrize(
    ("unit", "metric", "value"), [("s", "time", 0.5), ("µs", "time", 5e5), ("cats/s", "throughput", 2)]
)
def test_a_row_has_its_true_unit(spend, unit, metric, value):
    (row,) = time_arms([Arm("a", spend("a", 2), 4, unit)], 1)
    assert (row.unit, row.metric, row.samples) == (unit, metric, [value])


def test_a_unit_that_no_clock_gives_is_refused():
    with pytest.raises(wb.WorkbenchError, match="record"):
        Arm("a", print, unit="MB")


@pytest.mark.parametrize(("cores", "others", "disturbed"), [(2, 0.0, False), (2, 1e6, True), (10**8, 1e6, False)])
def test_other_work_disturbs_only_when_it_takes_needed_cores(monkeypatch, cores, others, disturbed):
    seconds = itertools.count(0, others)
    monkeypatch.setattr(machine, "others_seconds", lambda _: (cores, next(seconds)))
    assert time_arms([Arm("a", lambda: sum(range(999)), conditions={"threads": 2})], 1)[0].disturbed is disturbed


def test_a_short_measurement_notices_a_busy_machine_too(monkeypatch):
    monkeypatch.setattr(machine, "others_seconds", lambda _: (1, turns.time.perf_counter()))  # one core, all the time
    assert time_arms([Arm("a", lambda: None)], 1)[0].disturbed
