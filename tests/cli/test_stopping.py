"""Ctrl-C and SIGTERM leave no process and no scratch file behind, and keep what was measured."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support import ROOT, notebook, python

pytestmark = pytest.mark.slow

ENDLESS = "open(flag, 'w').close()\nwhile True: pass"


def stop(tmp_path, command, ready, number=signal.SIGTERM, **environment):
    """Signal the command once `ready(its children)`. Returns what it printed."""
    (scratch := tmp_path / "t").mkdir()
    options = {"env": os.environ | {"TMPDIR": str(scratch)} | environment, "cwd": tmp_path, "start_new_session": True}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen([sys.executable, "-m", "workbench", *command], stdout=log, stderr=log, **options) as process,
    ):
        try:
            deadline = time.monotonic() + 240
            while not ready(children := psutil.Process(process.pid).children(recursive=True)):
                assert process.poll() is None and time.monotonic() < deadline, (tmp_path / "log").read_text()
                time.sleep(0.02)
            (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)  # a terminal signals the group
            assert process.wait(60) == 128 + number
        finally:
            process.kill()
    left = [child for child in psutil.wait_procs(children, 2)[1] if child.status() != psutil.STATUS_ZOMBIE]
    for child in left:
        child.kill()
    assert not left and not list(scratch.iterdir()) and not list(tmp_path.rglob("*.partial"))
    return (tmp_path / "log").read_text()


@pytest.mark.parametrize("command", ["run", "check", "sweep"])
def test_in_a_cell(tmp_path, command):
    cell = f"{ENDLESS}\ncheck('knee', 8)"  # marking runs only the cells of exercises
    path = notebook(tmp_path / "a.ipynb", cell, parameters=f"flag = {str(tmp_path / 'flag')!r}")
    assert stop(tmp_path, [command, path], lambda _: (tmp_path / "flag").exists()).endswith("Interrupted.\n")


def test_while_a_kernel_starts(tmp_path):
    stop(tmp_path, ["run", notebook(tmp_path / "a.ipynb", "while True: pass")], lambda children: children)


@pytest.mark.parametrize("command", ["generate -p a", "bench"])
def test_while_compiling(tmp_path, command):
    def compiling(children):
        return any("selfcheck" in " ".join(child.cmdline()) and child.cpu_times().user > 0.3 for child in children)

    stop(tmp_path, [*command.split(), "-m", "synth:tiny"], compiling, WORKBENCH_CACHE=str(tmp_path / "cache"))


def test_while_writing_a_model(tmp_path):
    stop(tmp_path, ["synth", "llama-3.2-1b", "-o", "m.gguf"], lambda _: list(tmp_path.glob("*.partial")), signal.SIGHUP)
    assert not (tmp_path / "m.gguf").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_bench_prints_what_it_has(tmp_path, number):
    def in_second_test(_):
        return "tg60000: this will take" in (tmp_path / "log").read_text()

    command = "bench -m synth:tiny -p 8 -n 60000 -t 1 -r 3"
    said = stop(tmp_path, command.split(), in_second_test, number)
    assert "| pp8 " in said and "Traceback" not in said


def test_a_lesson_runs_under_a_long_tmpdir(tmp_path):
    (long := tmp_path / ("scratch-" * 15)).mkdir()
    done = python("-m", "workbench", "run", notebook(tmp_path / "a.ipynb", "pass"), cwd=tmp_path, TMPDIR=long)
    assert "WARNING" not in done.stderr and not list(long.iterdir())


FORK = """
import multiprocessing, sys, workbench as wb
first, second = sys.argv[1:]
model = wb.load("synth:tiny", "f32")

def work(backend):
    try:
        return wb.Engine(model, backend).prefill(range(300), greedy=True)
    except wb.WorkbenchError as error:
        return str(error)

packed = wb.Engine(model) if first == "an engine" else None
expected = work(first) if first in ("numba", "torch") else None
with multiprocessing.get_context("fork").Pool(2) as pool:
    answers = set(pool.map_async(work, [second] * 4, 1).get(120))
print("right" if answers == {expected or work(second)} else answers)
"""


@pytest.mark.parametrize(
    ("first", "second", "layer", "answer"),
    [
        ("nothing", "numba", "default", "right"),
        ("an engine", "numba", "omp", "before the first engine is made"),
        ("numba", "numba", "omp", 'get_context("spawn")'),
        ("numba", "numba", "workqueue", "right"),
        ("numba", "torch", "default", "right"),
        ("torch", "numba", "default", "right"),
        ("torch", "torch", "default", "right"),
    ],
)
def test_a_forked_worker_gets_an_answer_or_an_error(first, second, layer, answer):
    assert answer in python("-c", FORK, first, second, cwd=ROOT, NUMBA_THREADING_LAYER=layer).stdout
