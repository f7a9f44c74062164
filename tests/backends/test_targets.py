"""Every instruction set that this machine can run, and the choice among them."""

import json
import shutil
import sys

import numpy as np
import pytest

import workbench as wb
from tests.support import python
from workbench.backends.numba import select_isa, targets
from workbench.backends.numba.targets import TARGETS, host_features

# What the compiler is told, so that it emits just what such a CPU has.
CPUS = {
    "avx512": {},
    "neon": {},
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"},
    "portable": {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
}


@pytest.mark.parametrize("name", CPUS)
def test_kernels_and_bit_identity_on_each_target(name):
    if not TARGETS[name].needs <= host_features():
        pytest.skip(f"this CPU cannot run the {name} kernels")
    environment = CPUS[name] | {"WORKBENCH_KERNELS": ""}
    assert f"kernels    {name}\n" in python("-m", "workbench", "info", **environment).stdout
    files = ["tests/backends/test_kernels.py", "tests/engine/test_prefill.py"]
    assert " passed" in python("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, **environment).stdout


@pytest.mark.parametrize("name", [name for name in TARGETS if not TARGETS[name].needs <= host_features()])
def test_the_vector_and_tile_sizes_of_targets_that_this_cpu_lacks(name):
    assert " passed" in python("-m", "tests.backends.stand_in", name).stdout


def test_the_environment_overrides_the_choice():
    assert "kernels    portable\n" in python("-m", "workbench", "info", WORKBENCH_KERNELS="portable").stdout


def test_an_impossible_override_is_refused(monkeypatch):
    monkeypatch.setenv("WORKBENCH_KERNELS", "sse9")
    with pytest.raises(wb.WorkbenchError, match="avx512, avx2"):
        targets.candidates()
    monkeypatch.setenv("WORKBENCH_KERNELS", "avx512")
    monkeypatch.setattr(targets, "host_features", lambda: {"avx2", "fma", "f16c"})
    with pytest.raises(wb.WorkbenchError, match="avx512vnni"):
        targets.candidates()


@pytest.fixture
def suspect(tmp_path, monkeypatch):
    """A cache with the portable kernels' real outputs, and a choice that tries avx2 first."""
    select_isa.active_target()
    portable = select_isa.outputs_file(select_isa.PORTABLE)
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(select_isa, "candidates", lambda: [TARGETS["avx2"], select_isa.PORTABLE])
    for target in select_isa.candidates():
        select_isa.outputs_file(target).parent.mkdir(parents=True)
        shutil.copy(portable, select_isa.outputs_file(target))
    return select_isa.outputs_file(TARGETS["avx2"])


@pytest.mark.parametrize("error", [1.0, np.nan])
def test_a_mismatch_falls_back_aloud(suspect, error):
    assert select_isa._choose().name == "avx2"
    outputs = dict(np.load(suspect))
    outputs["q8_0 matmul"][3, 5] += error
    np.savez(suspect, **outputs)
    with pytest.warns(UserWarning, match="avx2 ones failed their check: their q8_0 matmul"):
        assert select_isa._choose().name == "portable"


def test_a_crash_while_compiling_falls_back_aloud(suspect, tmp_path, monkeypatch, capsys):
    suspect.unlink()
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(132)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.warns(UserWarning, match="exit status 132"):
        assert select_isa._choose().name == "portable"
    assert "Compiling the avx2 kernels" in capsys.readouterr().err


X86 = "x86_64-unknown-linux-gnu"


@pytest.mark.skipif(sys.platform != "linux", reason="loads, but never runs, machine code in Linux's format")
@pytest.mark.parametrize(
    ("name", "triple", "cpu", "multiply_add", "dot"),
    [
        ("avx512", X86, "icelake-server", "vfmadd", "vpdpbusd"),
        ("avx2", X86, "haswell", "vfmadd", "vpmaddwd"),
        ("neon", "aarch64-unknown-linux-gnu", "neoverse-n1", "fmla", "sdot"),
    ],
)
def test_hot_loops_compile_to_whole_tiles_of_the_intended_instructions(name, triple, cpu, multiply_add, dot):
    done = python("-m", "tests.backends.assembly", name, triple, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="")
    counts, target = json.loads(done.stdout), TARGETS[name]
    assert counts["float"][multiply_add] >= np.prod(target.float_tile)
    assert counts["q8"][dot] >= np.prod(target.q8_tile)
    assert min(counts[loop][multiply_add] for loop in ("score", "accumulate_values")) >= 4 * target.attention_width
