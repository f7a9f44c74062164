"""Numba as a guest in someone's process and on someone's disk."""

import shutil

import numba
import pytest

import workbench as wb
from tests.support import MOST_THREADS, ROOT, python

CONCURRENT = """
import numba, numpy as np, workbench as wb
from concurrent.futures import ThreadPoolExecutor
model = wb.load("synth:tiny")
work = lambda _: wb.Engine(model).prefill(range(300), "split")
with ThreadPoolExecutor(4) as pool:
    assert all(np.array_equal(logits, work(0)) for logits in list(pool.map(work, range(8))))
print(numba.threading_layer())
"""
BESIDE_TORCH = """
import time, numba, torch, workbench as wb
torch.set_num_threads(1)
assert torch.get_num_threads() == 1
engine = wb.Engine(wb.load("synth:tiny"))
engine.prefill(range(99))
assert torch.get_num_threads() == 1
torch.set_num_threads(3)
torch.ones(300, 300) @ torch.ones(300, 300)
engine.prefill(range(99))
assert (torch.get_num_threads(), numba.get_num_threads()) == (3, numba.config.NUMBA_NUM_THREADS)

# Idle threads of either would spin, and take cores from the other's benchmark.
time.sleep(0.5)
before = time.process_time()
time.sleep(0.5)
assert time.process_time() - before < 0.1
"""


def test_engines_in_several_threads_survive_the_workqueue_layer():
    assert python("-c", CONCURRENT, NUMBA_THREADING_LAYER="workqueue").stdout == "workqueue\n"


def test_torch_and_numba_leave_each_other_alone():
    assert python("-c", BESIDE_TORCH).returncode == 0


def test_an_engine_restores_numbas_thread_count(model):
    numba.set_num_threads(MOST_THREADS)
    wb.Engine(model, threads=1).decode(1)
    assert numba.get_num_threads() == MOST_THREADS


@pytest.mark.slow
def test_engines_share_one_copy_of_the_weights():
    model = wb.load()
    a, b = (wb.Engine(model, context=1)._backend.weights for _ in range(2))
    assert a is b and a.output is a.embedding
    assert a.output.arrays[0].nbytes == model.weights.output.nbytes


def test_importing_is_light():
    heavy = {"torch", "matplotlib", "pandas", "IPython", "jupyter_client"}
    code = f"import sys, workbench; print({heavy} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"


def test_a_read_only_install_runs_from_the_users_cache(engine, tmp_path):
    shutil.copytree(ROOT / "workbench", tmp_path / "workbench", ignore=shutil.ignore_patterns("__pycache__"))
    before = set(tmp_path.rglob("*"))
    done = python(
        "-B", "-m", "workbench", "generate", "-m", "synth:tiny", "-p", "a", "-n", "2", cwd=tmp_path, NUMBA_DEBUG_CACHE=1
    )
    assert set(tmp_path.rglob("*")) == before
    assert "data loaded" in done.stdout and "data saved" not in done.stdout


@pytest.mark.slow
def test_machine_code_is_never_stale_or_foreign(tmp_path):
    (tmp_path / "inner.py").write_text("from workbench.jit import inlined\nvalue = inlined(lambda: 1)\n")
    (tmp_path / "outer.py").write_text(
        "from workbench.jit import cached\nfrom inner import value\n"
        "@cached('test')\ndef f(): return value()\nprint(f(), len(f.stats.cache_hits))\n"
    )

    def run(**environment):
        return python("-B", "outer.py", cwd=tmp_path, WORKBENCH_CACHE=tmp_path / "cache", **environment).stdout

    assert [run(), run()] == ["1 0\n", "1 1\n"]
    assert run(NUMBA_CPU_NAME="generic") == "1 0\n"
    (tmp_path / "inner.py").write_text("from workbench.jit import inlined\nvalue = inlined(lambda: 2)\n")
    assert run() == "2 0\n"


QUOTA = """
import builtins, io, os, psutil, sys
quota, affinity = sys.argv[1], int(sys.argv[2])
opened, real_exists = open, os.path.exists
builtins.open = lambda name, *a, **k: io.StringIO(quota) if name == "/sys/fs/cgroup/cpu.max" else opened(name, *a, **k)
os.path.exists = lambda name: name == "/sys/fs/cgroup/cpu.max" or real_exists(name)
os.cpu_count = lambda: 64
os.sched_getaffinity = lambda _: range(affinity)
psutil.cpu_count = lambda logical: 32
from workbench.hardware import default_threads
print(default_threads())
"""


@pytest.mark.parametrize(
    ("quota", "affinity", "threads"),
    [("max 100000", 64, 32), ("max 100000", 6, 6), ("200000 100000", 64, 2), ("50000 100000", 64, 1)],
)
def test_default_threads_follow_a_containers_quota_and_affinity(quota, affinity, threads):
    assert int(python("-c", QUOTA, quota, affinity).stdout) == threads


IMPORT_ALL = """
import importlib, pkgutil, workbench
for module in pkgutil.walk_packages(workbench.__path__, "workbench."):
    if not module.name.endswith(("__main__", "chat_renderer")):
        importlib.import_module(module.name)
"""


@pytest.mark.slow
def test_no_import_compiles(tmp_path):
    done = python("-c", IMPORT_ALL, WORKBENCH_CACHE=tmp_path)
    assert "Compiling" not in done.stderr and not list(tmp_path.iterdir())


FALL_BACK = """
import workbench as wb
from workbench.backends.numba import matmul, operations, packing, select_isa
select_isa._choose = lambda sets: select_isa.PORTABLE
logits = wb.Engine(wb.load("synth:tiny", "q8_0")).prefill(range(70))
print(matmul.TARGET.name, packing.LANES, logits.tobytes().hex())
"""


@pytest.mark.slow
def test_kernels_that_were_imported_before_a_fallback_follow_it(engine):
    assert python("-c", FALL_BACK).stdout == python("-c", FALL_BACK, WORKBENCH_KERNELS="portable").stdout
