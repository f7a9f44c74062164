"""Old Pythons, systems without torch, and Windows' faults as far as any system can show them."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from tests.support import ROOT, python
from workbench import files
from workbench.measure.machine import describe_machine
from workbench.results.tables import write_csv


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_refuses_an_old_python_before_it_makes_anything(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "old").mkdir()
    (tmp_path / "old/sitecustomize.py").write_text("import sys; sys.version_info = (3, 9, 6)")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "old"), "MAKEFLAGS": ""}
    command = ["make", "lab", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode and "needs Python 3.11 or later, and this is 3.9" in done.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.parametrize(
    ("system", "machine", "has_wheel"),
    [
        ("linux", "x86_64", True),
        ("linux", "aarch64", True),
        ("darwin", "arm64", True),
        ("win32", "AMD64", True),
        ("darwin", "x86_64", False),
        ("win32", "ARM64", False),
    ],
)
def test_torch_is_asked_for_only_where_it_has_a_wheel(system, machine, has_wheel):
    listed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (torch,) = (requirement for requirement in listed if requirement.name == "torch")
    assert torch.marker.evaluate({"sys_platform": system, "platform_machine": machine}) == has_wheel


NO_TORCH = """
from importlib.machinery import PathFinder
find_spec = PathFinder.find_spec
PathFinder.find_spec = staticmethod(lambda name, *rest: None if name == "torch" else find_spec(name, *rest))
"""


@pytest.mark.slow
def test_without_torch_only_its_parts_fail_and_say_why(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NO_TORCH)
    flags = ["--quick", "-p", "model", "synth:tiny", "-o", tmp_path / "out"]
    said = python("-m", "workbench", "run", "1", "2", "4", "5", *flags, check=False, PYTHONPATH=tmp_path).stderr
    assert "01_cpu_split: done" in said and said.count("The torch backend needs torch") == 3
    flags = ["-m", "synth:tiny", "-p", "a", "--backend", "torch"]
    said = python("-m", "workbench", "generate", *flags, check=False, PYTHONPATH=tmp_path).stderr
    assert said.startswith("error: The torch backend needs torch")


@pytest.mark.parametrize("error", [RuntimeError, OSError])
def test_a_machine_without_performance_counters_is_described(monkeypatch, error):
    def fail():
        raise error("PdhAddEnglishCounterW failed")

    monkeypatch.setattr(psutil, "getloadavg", fail)
    assert describe_machine()["load"] is None


def test_a_table_that_cannot_be_replaced_goes_beside_itself(tmp_path, monkeypatch, capsys):
    def locked(source, target, replace=Path.replace):
        if target.name == "a.csv":
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", locked)
        patch.setattr(files, "RETRY_SECONDS", (0, 0))
        for value in (1, 2):
            write_csv(tmp_path / "a.csv", ["n"], [{"n": value}])
    assert (tmp_path / "a.new.csv").read_text("utf-8-sig") == "n\n2\n" and capsys.readouterr().err.count("Excel") == 1
    write_csv(tmp_path / "a.csv", ["n"], [])
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]
