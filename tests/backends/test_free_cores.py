"""An engine leaves alone the cores that other programs use. How much that gains is for scripts/busy_machine.py."""

import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

import workbench as wb
from tests.support import MOST_THREADS, tokens
from workbench import lab
from workbench.backends.numba import free_cores
from workbench.backends.numba.free_cores import FEW_ROWS, FreeCores


@pytest.fixture(autouse=True)
def no_measurement_is_open():
    free_cores._holds.clear()  # a watch of an earlier test may not have been collected yet


@pytest.mark.parametrize(
    ("cores", "threads", "taken", "rows", "expected"),
    [
        (2, 2, 0.0, 1, 2),
        (2, 2, 0.3, 1, 2),
        (2, 2, 0.7, 1, 1),
        (2, 2, 2.0, 1, 1),
        (2, 2, -2.0, 1, 2),  # a sandbox whose counters stand still
        (2, 2, 1.0, FEW_ROWS + 1, 2),
        (8, 8, 2.0, 1, 6),
        (16, 8, 2.0, 1, 8),
    ],
)
def test_threads_follow_the_load_down_and_up_again(monkeypatch, cores, threads, taken, rows, expected):
    machine = SimpleNamespace(now=0.0, others=0.0)
    monkeypatch.setattr(free_cores, "time", SimpleNamespace(perf_counter=lambda: machine.now))
    monkeypatch.setattr(free_cores, "others_seconds", lambda **_: (cores, machine.others))
    watch = FreeCores()
    assert watch.threads_for(rows, threads) == threads
    machine.now, machine.others = 1.0, taken
    assert watch.threads_for(rows, threads) == expected
    machine.now = 2.0
    assert watch.threads_for(rows, threads) == threads


def test_another_process_is_counted():
    spin = "import time\nwhile time.process_time() < 0.5: pass"
    before = free_cores.others_seconds()[1]
    subprocess.run([sys.executable, "-c", spin], check=True)
    assert free_cores.others_seconds()[1] - before > 0.3


def test_an_engine_on_a_full_machine_uses_one_thread_for_the_same_logits(model, monkeypatch):
    expected = wb.Engine(model, threads=MOST_THREADS).prefill(tokens(40))
    monkeypatch.setattr(free_cores, "WINDOW_SECONDS", 0)
    monkeypatch.setattr(free_cores, "others_seconds", lambda **_: (2, 2 * time.perf_counter()))
    engine = wb.Engine(model, threads=MOST_THREADS)
    assert np.array_equal(engine.prefill(tokens(40)), expected)
    assert (engine._backend.ops.threads, engine.threads) == (1, MOST_THREADS)


@pytest.mark.parametrize("timing", ["measure", "take_turns", "LoadWatch"])
def test_a_measurement_on_a_full_machine_runs_on_the_threads_that_its_row_names(model, monkeypatch, timing):
    monkeypatch.setattr(free_cores, "WINDOW_SECONDS", 0)
    monkeypatch.setattr(free_cores, "others_seconds", lambda **_: (2, 2 * time.perf_counter()))
    engine = wb.Engine(model, threads=MOST_THREADS)
    used = []

    def step():
        engine.decode(0)
        used.append(engine._backend.ops.threads)

    if timing == "measure":
        lab.measure({"step": step}, 1)
    elif timing == "take_turns":
        lab.take_turns([step], 1)
    else:
        watch = lab.LoadWatch()
        step()
        watch.disturbed()
    step()
    assert used[-2:] == [lab.conditions(engine)["threads"], 1]


@pytest.mark.parametrize(("busy_cores", "disturbed"), [(range(2, 64), False), ([1], True)])
def test_a_pinned_process_is_disturbed_only_by_work_on_its_own_cores(monkeypatch, busy_cores, disturbed):
    def cpu_times(percpu):
        return [SimpleNamespace(user=time.perf_counter() * (core in busy_cores), system=0) for core in range(64)]

    monkeypatch.setattr(free_cores.psutil, "cpu_times", cpu_times)
    monkeypatch.setattr(free_cores.psutil.Process, "cpu_affinity", lambda _: [0, 1], raising=False)
    cores = FreeCores()
    assert lab.LoadWatch(2).disturbed() is disturbed
    assert cores.threads_for(1, 2) == (1 if disturbed else 2)
