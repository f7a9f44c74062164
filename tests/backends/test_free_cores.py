"""An engine leaves alone the cores that other programs use. How much that gains is for scripts/busy_machine.py."""

import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

import workbench as wb
from tests.support import MOST_THREADS, tokens
from workbench.backends.numba import free_cores
from workbench.backends.numba.free_cores import FEW_ROWS, FreeCores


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
    monkeypatch.setattr(free_cores, "_others_seconds", lambda: (cores, machine.others))
    watch = FreeCores()
    assert watch.threads_for(rows, threads) == threads
    machine.now, machine.others = 1.0, taken
    assert watch.threads_for(rows, threads) == expected
    machine.now = 2.0
    assert watch.threads_for(rows, threads) == threads


def test_another_process_is_counted():
    spin = "import time\nwhile time.process_time() < 0.5: pass"
    before = free_cores._others_seconds()[1]
    subprocess.run([sys.executable, "-c", spin], check=True)
    assert free_cores._others_seconds()[1] - before > 0.3


def test_an_engine_on_a_full_machine_uses_one_thread_for_the_same_logits(model, monkeypatch):
    expected = wb.Engine(model, threads=MOST_THREADS).prefill(tokens(40))
    monkeypatch.setattr(free_cores, "WINDOW_SECONDS", 0)
    monkeypatch.setattr(free_cores, "_others_seconds", lambda: (2, 2 * time.perf_counter()))
    engine = wb.Engine(model, threads=MOST_THREADS)
    assert np.array_equal(engine.prefill(tokens(40)), expected)
    assert (engine._backend.ops.threads, engine.threads) == (1, MOST_THREADS)
