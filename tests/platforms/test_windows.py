"""What only Windows shows. `scripts/wine.sh` runs this file on Windows Python under Wine."""

import csv
import io
import json
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import workbench as wb
from tests.support import KEEP_A_ROW, ROOT, notebook, python
from workbench.bench import peer_race as bench
from workbench.bench.peers import Setup
from workbench.cli import main
from workbench.files import write_text
from workbench.results.format import read_file
from workbench.results.tables import write_csv

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows: run scripts/wine.sh")
MODELS = ROOT / "tests/stored/e5f113d/models"


def workbench(*arguments):
    """The bytes that `workbench … > file` would leave."""
    return subprocess.run([sys.executable, "-m", "workbench", *arguments], capture_output=True, check=True).stdout


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("name", ["converted.gguf", "synthetic.gguf"])
def test_tokens_and_logits_are_those_of_linux(name, backend):
    expected = json.loads((MODELS / "expected.json").read_bytes())[name]
    model = wb.load(MODELS / name, "f32")
    assert model.tokenizer.encode(expected["text"]) == expected["ids"]
    assert np.abs(wb.Engine(model, backend).prefill(expected["ids"])[:16] - expected["first_logits"]).max() < 5e-3


def test_the_default_model_is_fetched_converted_and_chats():
    assert b"Paris" in workbench("generate", "--chat", "-p", "What is the capital of France?", "-n", "16")


def test_info_describes_the_machine():
    assert b"Windows" in workbench("info")


def test_redirected_output_keeps_its_characters():
    assert "田中×" in workbench("sweep", "0", "--grid", "model=田中×.gguf", "--dry-run").decode()


def test_the_help_names_the_key_that_ends_input():
    assert b"Ctrl-Z" in workbench("generate", "--help")


def test_bench_writes_csv_with_single_line_ends():
    out = workbench("bench", "-m", "synth:tiny", "-p", "2-8*2", "-n", "0", "-r", "1", "-o", "csv")
    assert out.count(b"\r") == out.count(b"\r\n") == 4
    assert [row["n_prompt"] for row in csv.DictReader(io.StringIO(out.decode()))] == ["2", "4", "8"]


def busy(pid):
    return sum(psutil.Process(pid).cpu_times()[:2]) > 0.2  # a launcher only waits


def test_bench_watches_its_worker_and_not_the_launcher(monkeypatch):
    watched = []
    watch = bench.LoadWatch
    monkeypatch.setattr(
        bench, "LoadWatch", lambda threads, helpers: watched.extend(map(busy, helpers)) or watch(threads, helpers)
    )
    setup = Setup("workbench", str(MODELS / "synthetic.gguf"), 8, 1, 8)
    list(bench.bench(setup, [bench.Test(4, 0, 0)], [], 1))
    assert watched == [True]


def test_a_file_that_a_scanner_holds_for_a_moment_is_replaced(tmp_path):
    write_text(path := tmp_path / "a.json", "old")
    threading.Timer(0.2, path.open().close).start()
    write_text(path, "new")
    assert path.read_text() == "new"


def test_a_table_that_is_open_in_excel_stops_nothing(tmp_path, capsys):
    write_csv(path := tmp_path / "a.csv", ["unit"], [{"unit": "old"}])
    with path.open():
        write_csv(path, ["unit"], [{"unit": "µs"}])
    assert (tmp_path / "a.new.csv").read_bytes() == b"\xef\xbb\xbfunit\r\n\xc2\xb5s\r\n"
    assert "a.new.csv" in capsys.readouterr().err
    write_csv(path, ["unit"], [{"unit": "new"}])
    assert [file.name for file in tmp_path.iterdir()] == ["a.csv"]


def test_check_expands_wildcards_and_survives_a_killed_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    imports = "from workbench.course.exercises import check"
    notebook("ann.ipynb", imports, "check('answer_time', 2.5)")
    endless = "def top_p(*_):\n    while True: pass\ncheck('top_p', top_p)"
    notebook("bob.ipynb", imports, endless, "check('answer_time', 2.5)")
    assert main(["check", "*.ipynb", "--timeout", "40"]) == 0
    marks = list(csv.DictReader((tmp_path / "check.csv").read_text("utf-8-sig").splitlines()))
    assert [mark["notebook"] for mark in marks if mark["status"] == "passed"] == ["ann.ipynb", "bob.ipynb"]
    assert [mark["notebook"] for mark in marks if "limit" in mark["problem"]] == ["bob.ipynb"]


def test_other_capitals_do_not_hide_an_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    assert main(["run", notebook("mine/Mine.ipynb", "pass"), "-o", "."]) == 1
    assert [path.name for path in tmp_path.rglob("*.ipynb")] == ["Mine.ipynb"]


def test_a_sweep_and_a_comparison(tmp_path):
    toy = notebook(tmp_path / "toy.ipynb", KEEP_A_ROW, parameters="size = 1\noutput_dir = ''")
    assert main(["sweep", toy, "--grid", "size=1,2", "-o", str(tmp_path / "sweep")]) == 0
    assert main(["compare", str(tmp_path / "sweep/points/*"), "-o", str(tmp_path / "compared")]) == 0
    assert (tmp_path / "compared/comparison.csv").read_text("utf-8-sig").count("kept-arm") >= 2


@pytest.mark.parametrize("name", ["00_start", "02_gpu_split", "03_cpu_batching", "playground"])
def test_a_lesson_runs_on_the_default_model(tmp_path, name):
    python("-m", "workbench", "run", name, "--quick", "-o", tmp_path)
    results = read_file(tmp_path / name / f"{name}.json")
    assert results.takeaway and results.machine["system"].startswith("Windows")
