"""Stale or damaged machine code is never run, and a cache that cannot be written stops nothing."""

import os
import shutil

import grimp
import pytest

import workbench as wb
from tests.support import ROOT, python
from workbench import jit
from workbench.backends.numba import select_isa
from workbench.files import cache_folder

FOLDER = "from workbench.jit import fingerprint; print(fingerprint('workbench/backends/numba/select_isa.py'))"
SMALL = "from workbench.jit import cached\n@cached('test')\ndef f(): return 7\nprint(f(), len(f.stats.cache_hits))\n"


@pytest.fixture
def source(tmp_path):
    shutil.copytree(ROOT / "workbench", tmp_path / "workbench", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


def test_the_fingerprint_covers_all_that_compiled_code_can_import():
    graph = grimp.build_graph("workbench", cache_dir=None)
    compiling = graph.find_modules_that_directly_import("workbench.jit")
    reachable = compiling.union(*map(graph.find_upstream_modules, compiling))
    covered = {".".join(path.relative_to(ROOT).with_suffix("").parts) for path in jit.kernel_sources()}
    assert "workbench.backends.protocol" in reachable
    assert reachable <= {name.removesuffix(".__init__") for name in covered}


@pytest.mark.parametrize(("file", "constant"), [("cache/index.py", "ALIGNMENT"), ("model/tensors.py", "Q8_BLOCK")])
def test_a_changed_constant_gets_new_machine_code(source, file, constant):
    before = python("-B", "-c", FOLDER, cwd=source).stdout
    path = source / "workbench" / file
    path.write_text(path.read_text().replace(f"\n{constant} = ", f"\n{constant} = 2 * "))
    assert python("-B", "-c", FOLDER, cwd=source).stdout != before


def test_an_edit_after_the_import_asks_for_a_restart(source):
    edit = "open('workbench/backends/protocol.py', 'a').write('#')"
    code = f"import workbench as wb; {edit}; wb.Engine(wb.load('synth:tiny'))"
    assert "Restart Python" in python("-B", "-c", code, cwd=source, check=False).stderr


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {"emptied": lambda path: os.truncate(path, 0), "cut": lambda path: os.truncate(path, 999), "bit": flip_a_bit}


@pytest.mark.slow
def test_damaged_machine_code_is_compiled_again(tmp_path):
    (tmp_path / "small.py").write_text(SMALL)

    def run():
        return python("-B", "small.py", cwd=tmp_path, WORKBENCH_CACHE=tmp_path / "cache").stdout

    run()
    (file,) = tmp_path.rglob("*.nbc")
    for damage in DAMAGE.values():
        damage(file)
        assert run() == "7 0\n"
    assert run() == "7 1\n"


@pytest.mark.slow
def test_only_what_a_model_needs_is_compiled(monkeypatch):
    asked = []
    select_isa.active_target()
    build = select_isa._build
    monkeypatch.setattr(select_isa, "_build", lambda target, sets: asked.append(sets) or build(target, sets))
    wb.Engine(wb.load("synth:tiny", "q4_0"), kv_type="q8_0")
    assert asked == [["attention-q8_0", "matmul-q4_0", "matmul-q8_0", "rows"]]


READ_ONLY = """
import workbench as wb
from workbench import files
files._can_write_in = lambda folder: False  # file modes would not stop root
"""


@pytest.mark.slow
def test_a_read_only_cache_serves_what_it_has_and_the_rest_is_compiled_aside(tmp_path):
    path = wb.Engine(wb.load("synth:tiny", "f32")).model.path
    shutil.copytree(
        cache_folder() / "kernels", tmp_path / "cache/kernels", ignore=shutil.ignore_patterns("matmul-f32.*")
    )
    (tmp_path / "sitecustomize.py").write_text(READ_ONLY)
    before = set((tmp_path / "cache").rglob("*"))
    command = ["-B", "-m", "workbench", "generate", "-m", path, "-p", "a", "-n", "2"]
    done = python(*command, WORKBENCH_CACHE=tmp_path / "cache", PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}")
    assert "kernels (matmul-f32)" in done.stderr and "decode: 1 tokens" in done.stderr
    assert set((tmp_path / "cache").rglob("*")) == before


def test_a_damaged_model_in_the_cache_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    whole = (path := wb.load("synth:tiny").path).read_bytes()
    os.truncate(path, len(whole) // 2)
    assert wb.load("synth:tiny").path.read_bytes() == whole


@pytest.mark.slow
def test_without_a_writable_cache_everything_runs_and_nothing_stays(tmp_path):
    (tmp_path / "file").touch()  # nobody, not even root, can make a folder under a file
    (scratch := tmp_path / "scratch").mkdir()
    environment = {"WORKBENCH_CACHE": tmp_path / "file/cache", "TMPDIR": scratch, "WORKBENCH_KERNELS": "portable"}
    done = python("-m", "workbench", "generate", "-m", "synth:tiny", "-p", "a", "-n", "2", **environment)
    assert "(attention-f16, matmul-f16, rows)" in done.stderr
    assert done.stderr.count("Cannot write to the cache folder") == 1 and "decode: 1 tokens" in done.stderr
    assert not list(scratch.iterdir())
