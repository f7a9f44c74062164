"""Every instruction set that this machine can run, and the choice among them."""

import json
import sys

import numpy as np
import pytest

import workbench as wb
from tests.support import python
from workbench.backends.numba import select_isa, selfcheck, targets
from workbench.backends.numba.targets import TARGETS, host_features
from workbench.files import write_bytes

# What the compiler is told, so that it emits just what such a CPU has.
AVX2 = "+avx,+avx2,+fma,+f16c"
CPUS = {
    "avx512": {},
    "avx512bw": {
        "NUMBA_CPU_NAME": "skylake-avx512",
        "NUMBA_CPU_FEATURES": f"{AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq",
    },
    "avxvnni": {"NUMBA_CPU_NAME": "alderlake", "NUMBA_CPU_FEATURES": f"{AVX2},+avxvnni"},
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": AVX2},
    "neon": {},
    "portable": {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
}
# Each format compiles for some seconds. These have every branch of the tiles between them; the host's target runs all.
OTHER_FORMATS = ("f32", "bf16", "q4_0", "q4_1", "q4_k", "q5_0", "q5_1", "q5_k", "q3_k", "iq4_nl")
KERNEL_TESTS = ["tests/backends/test_kernels.py", "-k", " and ".join(f"not {name}" for name in OTHER_FORMATS)]


@pytest.mark.slow
@pytest.mark.parametrize("name", CPUS)
def test_kernels_and_bit_identity_on_each_target(name):
    if not TARGETS[name].needs <= host_features():
        pytest.skip(f"this CPU cannot run the {name} kernels")
    if name == select_isa.active_target().name:
        assert f"kernels    {name}\n" in python("-m", "workbench", "info").stdout  # all other tests run on it
        return
    environment = CPUS[name] | {"WORKBENCH_KERNELS": ""}
    assert f"kernels    {name}\n" in python("-m", "workbench", "info", **environment).stdout
    assert " passed" in python("-m", "pytest", "-q", "-p", "no:cacheprovider", *KERNEL_TESTS, **environment).stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TARGETS if not TARGETS[name].needs <= host_features()])
def test_the_sizes_and_layouts_of_targets_that_this_cpu_lacks(name):
    target = TARGETS[name]
    # Attention and float weights depend only on the sizes, which some other target here may share.
    alike = [other for other in TARGETS.values() if other.lanes == target.lanes]
    is_new = alike[0] is target and not any(other.needs <= host_features() for other in alike)
    tests = KERNEL_TESTS if is_new else [*KERNEL_TESTS[:2], "matmul and (q8_0 or q6_k)"]
    assert " passed" in python("-m", "tests.backends.stand_in", name, *tests).stdout


@pytest.mark.parametrize(
    ("features", "best"),
    [
        ("avx2 fma f16c avx512f avx512bw avx512vl avx512dq avx512vnni avxvnni", "avx512"),
        ("avx2 fma f16c avx512f avx512bw avx512vl avx512dq", "avx512bw"),
        ("avx2 fma f16c avxvnni", "avxvnni"),
        ("avx2 fma f16c avx512f", "avx2"),
        ("avx", "portable"),
    ],
)
def test_each_cpu_gets_its_best_target(monkeypatch, features, best):
    monkeypatch.delenv("WORKBENCH_KERNELS", raising=False)
    monkeypatch.setattr(targets, "compiler_features", lambda: set(features.split()))
    assert targets.candidates()[0].name == best


@pytest.mark.slow
def test_the_environment_overrides_the_choice():
    assert "kernels    portable\n" in python("-m", "workbench", "info", WORKBENCH_KERNELS="portable").stdout


def test_an_impossible_override_is_refused(monkeypatch):
    monkeypatch.setenv("WORKBENCH_KERNELS", "sse9")
    with pytest.raises(wb.WorkbenchError, match="avx512, avx512bw, avxvnni, avx2"):
        targets.candidates()
    monkeypatch.setenv("WORKBENCH_KERNELS", "avx512")
    monkeypatch.setattr(targets, "host_features", lambda: {"avx2", "fma", "f16c"})
    with pytest.raises(wb.WorkbenchError, match="avx512vnni"):
        targets.candidates()


@pytest.fixture
def suspect(tmp_path, monkeypatch):
    """A cache in which the portable kernels are ready, and a choice that tries avx2 first. Its child runs `code`."""
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(select_isa, "candidates", lambda: [TARGETS["avx2"], select_isa.PORTABLE])
    write_bytes(select_isa.check_mark(select_isa.PORTABLE, "rows"), b"")
    return (tmp_path / "sitecustomize.py").write_text


@pytest.mark.parametrize("error", [0, 1.0, np.nan])
def test_the_check_notices_one_wrong_value(engine, monkeypatch, error):
    def spoiled(x, weights):
        product = x @ weights.T
        product[2, 5] += error * np.abs(product).max() / 100
        return product

    monkeypatch.setattr(selfcheck.reference, "matmul", spoiled)
    assert selfcheck.agrees("matmul-q4_k") == (error == 0)


@pytest.mark.parametrize(
    ("code", "fault"),
    [("os._exit(132)", "exit status 132"), ("os.write(2, b'they differ'); os._exit(1)", "they differ")],
)
def test_a_crash_or_a_mismatch_falls_back_aloud(suspect, capsys, code, fault):
    suspect(f"import os; {code}")
    with pytest.warns(UserWarning, match=f"avx2 ones failed their check: {fault}"):
        assert select_isa._choose(["rows"]).name == "portable"
    assert "Compiling the avx2 kernels (rows)" in capsys.readouterr().err
    assert not select_isa.check_mark(TARGETS["avx2"], "rows").exists()


def test_a_set_that_fails_after_the_choice_is_an_error_with_a_way_out(engine, suspect):
    suspect("import os; os._exit(132)")
    with pytest.raises(wb.WorkbenchError, match=r"exit status 132\n.*WORKBENCH_KERNELS=portable"):
        select_isa.active_target(["matmul-q6_k"])


X86 = "x86_64-unknown-linux-gnu"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="loads, but never runs, machine code in Linux's format")
@pytest.mark.parametrize(
    ("name", "triple", "cpu", "multiply_add", "dot", "low_bit_dot"),
    [
        ("avx512", X86, "icelake-server", "vfmadd", "vpdpbusd", "vpdpbusd"),
        ("avx512bw", X86, "skylake-avx512", "vfmadd", "vpmaddwd", "vpmaddubsw"),
        ("avxvnni", X86, "alderlake", "vfmadd", "vpdpbusd", "vpdpbusd"),
        ("avx2", X86, "haswell", "vfmadd", "vpmaddwd", "vpmaddubsw"),
        ("neon", "aarch64-unknown-linux-gnu", "neoverse-n1", "fmla", "sdot", "sdot"),
    ],
)
def test_hot_loops_compile_to_whole_tiles_of_the_intended_instructions(
    name, triple, cpu, multiply_add, dot, low_bit_dot
):
    done = python("-m", "tests.backends.assembly", name, triple, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="")
    counts, target = json.loads(done.stdout), TARGETS[name]
    assert counts["float"][multiply_add] >= np.prod(target.float_tile)
    assert counts["q8_0"][dot] >= np.prod(target.integer_tile)
    assert counts["q4_k"][low_bit_dot] >= 8 * np.prod(target.integer_tile)  # a whole group of 32, with no loop
    assert counts["attention"][multiply_add] >= np.prod(target.attention_tile)
