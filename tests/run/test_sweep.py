import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import workbench as wb
from tests.support import KEEP_A_ROW, notebook
from workbench.cli import main
from workbench.run.plan import Plan, grid_flags, points, read_plan

# Notes each start and end in `log`, and waits while a file named for its size exists.
POINT = """
import os, pathlib, time
from workbench import lab
note = lambda event: print(event, size, os.getppid(), file=open(log, "a"), flush=True)
assert "MALLOC_TRIM_THRESHOLD_" not in os.environ  # Dask sets it for its workers
note("start")
while pathlib.Path(f"{log}.{size}").exists():
    time.sleep(0.05)
run = lab.Experiment("toy", output_dir)
run.record("m", [8 / size, 9 / size], arm="a", unit="u", model=model)
run.finish("Done.")
note("end")
"""


@pytest.fixture
def toy(tmp_path):
    parameters = f"size = 1\nmodel = 'm'\nlog = {str(tmp_path / 'log')!r}\noutput_dir = ''"
    (tmp_path / "log").touch()
    return ["sweep", notebook(tmp_path / "toy.ipynb", POINT, parameters=parameters), "-o", str(tmp_path / "out")]


def events(tmp_path):
    return [line.split() for line in (tmp_path / "log").read_text().splitlines()]


def wait_for_start(tmp_path, size):
    for _ in range(2400):
        if found := [pid for event, own, pid in events(tmp_path) if (event, own) == ("start", size)]:
            return int(found[0])
        time.sleep(0.05)
    pytest.fail(f"size {size} never started")


def table(tmp_path):
    return list(csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines()))


@pytest.mark.slow
@pytest.mark.usefixtures("without_kernels")
def test_a_killed_sweep_resumes_and_a_failed_point_stops_no_other(toy, tmp_path, capsys):
    command = [*toy, "--grid", "size=1,2,0,4", "--grid", "model==1+1 <script> $x$"]
    (tmp_path / "log.2").touch()
    with subprocess.Popen([sys.executable, "-m", "workbench", *command]) as first:
        wait_for_start(tmp_path, "2")
        first.kill()
    (tmp_path / "log.2").unlink()
    assert main(command) == 1
    report = capsys.readouterr().err
    assert "1 are done already" in report and "toy (size=0, " in report and "ZeroDivisionError" in report
    assert [size for event, size, _ in events(tmp_path) if event == "start"] == ["1", "2", "2", "0", "4"]
    assert [(row["grid_size"], row["low"]) for row in table(tmp_path)] == [("1", "8.0"), ("2", "4.0"), ("4", "2.0")]
    assert table(tmp_path)[0]["grid_model"] == table(tmp_path)[0]["model"] == "'=1+1 <script> $x$"
    assert "<script>" not in (tmp_path / "out/index.html").read_text() and (tmp_path / "out/charts/01.png").exists()


@pytest.mark.slow
def test_on_dask_a_worker_may_die_and_none_runs_two_points_at_once(toy, tmp_path):
    import distributed

    (tmp_path / "log.2").touch()
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path / "dask"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster:
        command = [*toy, "--grid", "size=1,2,4", "--scheduler", cluster.scheduler_address]
        with subprocess.Popen([sys.executable, "-m", "workbench", *command]) as sweep:
            try:
                os.kill(victim := wait_for_start(tmp_path, "2"), signal.SIGKILL)
                (tmp_path / "log.2").unlink()
                assert sweep.wait(timeout=300) == 0
            finally:
                sweep.kill()
    assert [row["grid_size"] for row in table(tmp_path)] == ["1", "2", "4"]
    assert sorted(wb.read_results(tmp_path / "out")["grid_size"]) == [1, 2, 4]
    workers = {pid for event, _, pid in events(tmp_path) if event == "start"} - {str(victim)}
    for worker in workers:
        own = [event for event, _, pid in events(tmp_path) if pid == worker]
        assert own == ["start", "end"] * (len(own) // 2)
    assert [size for event, size, _ in events(tmp_path) if event == "start"].count("2") == 2


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_sweep_file(tmp_path, encoding, newline):
    text = 'lessons = ["cpu_split", 3]\nquick = true\n'
    text += "[parameters]\nprompt_lengths = [4, 8]\n[grid]\nbatch_size = [8, 32]\n"
    (tmp_path / "s.toml").write_text(text, encoding, newline=newline)
    fixed = {"quick": True, "prompt_lengths": [4, 8]}
    assert [(point.lesson, point.parameters) for point in points(read_plan(str(tmp_path / "s.toml")))] == [
        ("01_cpu_split", fixed),  # it has no batch_size, so it runs once
        ("03_cpu_batching", fixed | {"batch_size": 8}),
        ("03_cpu_batching", fixed | {"batch_size": 32}),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lesson = [3]", "cannot use lesson"),
        ("lessons = [3", "not valid TOML"),
        ("lessons = [3]\n[grid]\nbatchsize = [1]", "Did you mean"),
        ("lessons = [3]\n[grid]\nseed = []", "at least one value"),
        ("", "at least one lesson"),
    ],
)
def test_a_bad_sweep_file(tmp_path, text, cause):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(wb.WorkbenchError, match=cause):
        points(read_plan(str(tmp_path / "s.toml")))


CHANGES_ITS_MODEL = """
import os
seen = open(file).read()
os.makedirs(output_dir)
open(output_dir + "/seen.txt", "w").write(seen)
if seen == "old":
    open(file, "w").write("new model")  # as a conversion in another terminal would
"""


@pytest.mark.usefixtures("without_kernels")
def test_a_point_whose_model_changes_meanwhile_is_run_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.gguf").write_text("old")
    notebook("a.ipynb", CHANGES_ITS_MODEL, parameters="model = ''\nfile = 'm.gguf'\noutput_dir = ''")
    assert main(command := ["sweep", "a.ipynb", "--grid", "model=m.gguf"]) == 1
    assert "m.gguf changed during the sweep" in capsys.readouterr().err
    assert main(command) == 0
    assert [file.read_text() for file in tmp_path.glob("sweep/points/*/seen.txt")] == ["new model"]


@pytest.mark.parametrize("given", [True, False], ids=["by a flag", "in the notebook"])
@pytest.mark.parametrize(
    ("model", "file"),
    [("m.gguf", "m.gguf"), ("hf", "hf/config.json"), ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf")],
)
def test_a_point_is_new_when_any_file_of_its_model_is(tmp_path, monkeypatch, given, model, file):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hf").mkdir()
    for name in (model, file):
        (tmp_path / name).touch()
    plan = Plan([notebook("a.ipynb", parameters=f"model = {model!r}")], parameters={"model": model} if given else {})
    before, again = (points(plan)[0].name for _ in range(2))
    (tmp_path / file).write_text("changed")
    assert before == again != points(plan)[0].name


def test_the_names_of_points_are_those_that_stored_sweeps_have(tmp_path, monkeypatch):
    """Release 6032991 gave these. With another name, a half-finished sweep would repeat its points."""
    monkeypatch.chdir(tmp_path)
    Path("hf").mkdir()
    for name in ("m.gguf", "hf/config.json", "p.txt"):
        Path(name).write_text("content")
        os.utime(name, (1000, 1000))
    cell = {"cell_type": "code", "metadata": {"tags": ["parameters"]}, "outputs": [], "execution_count": None}
    cell["source"] = "model = 'm.gguf'\nprompt_file = ''\nsizes = [1]\nshape = (1,)"
    Path("a.ipynb").write_text(json.dumps({"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 4}))
    settings = [{}, {"model": "m.gguf"}, {"model": "hf"}, {"model": "org/id"}, {"prompt_file": "p.txt"}]
    settings += [{"model": "org/id", "prompt_file": "p.txt"}, {"sizes": "1,a,inf", "shape": "3,4"}]
    names = [points(Plan(["a.ipynb"], parameters=given))[0].name[2:] for given in settings]
    assert " ".join(names) == "45e24ec0fb e326dfa3b8 d69994f5a6 b016978c1d 818dc06897 581ba10db8 9f8316496e"


def test_a_grid_and_a_sweep_file_take_python_values(tmp_path):
    path = notebook(tmp_path / "a.ipynb", parameters="shape = (1, 2)\npairs = [[0]]\ntable = {}")
    (tmp_path / "s.toml").write_text(f"lessons = ['{path}']\n[parameters]\npairs = [[1, 2]]\ntable = {{a = ['x,y']}}")
    plan = read_plan(str(tmp_path / "s.toml"))
    plan.grid = grid_flags(["shape=(1,2),((3,),4)"])
    fixed = {"pairs": [[1, 2]], "table": {"a": ["x,y"]}}
    assert [point.parameters for point in points(plan)] == [fixed | {"shape": s} for s in [(1, 2), ((3,), 4)]]
    assert len(points(Plan([path], grid_flags(["table={1:2},{'1':2},{(1,):{2}}"])))) == 3


@pytest.mark.usefixtures("without_kernels")
def test_ctrl_c_leaves_a_report_and_a_point_that_runs_again_loses_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cell = KEEP_A_ROW + "import os\nif size == 2 and os.path.exists('stop'): raise KeyboardInterrupt"
    command = ["sweep", notebook("a.ipynb", cell, parameters="size = 1\noutput_dir = ''"), "--grid", "size=1,2"]
    Path("stop").touch()
    assert main(command) == 130
    assert str(Path("sweep/index.html")) in capsys.readouterr().err and "1 of 2" in Path("sweep/index.html").read_text()
    Path("stop").unlink()
    (point,) = Path("sweep/points").iterdir()
    (point / "kept.json").write_text("{damaged")
    (point / "notes.txt").write_text("mine")
    assert main(command) == 0 and len(wb.read_results("sweep")) == 2
    assert [path.read_text() for path in tmp_path.glob("sweep/earlier/*/points/*/notes.txt")] == ["mine"]
    table = Path("sweep/results.csv")
    table.write_bytes(table.read_bytes().partition(sorted(Path("sweep/points").iterdir())[0].name.encode())[0] + b"a")
    with pytest.raises(wb.WorkbenchError, match="cut short"):
        wb.read_results("sweep")


# A stand-in for a timing. Its first run at size 2 falls into a slow spell.
DRIFTS = """
import pathlib
from workbench import lab
starts = pathlib.Path(f"starts.{size}.{kind}")
count = len(starts.read_text()) + 1 if starts.exists() else 1
starts.write_text("x" * count)
ms = (100 if (size, kind) == (4, "b") else 140) * (1.4 if (size, count) == (2, 1) else 1)
lab.Experiment("toy", output_dir).record("time", [ms, 1.01 * ms], arm="a", unit="ms")
"""


@pytest.mark.usefixtures("without_kernels")
def test_reruns_tell_a_slow_spell_from_a_difference_and_the_winner_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    path = notebook("toy.ipynb", DRIFTS, parameters="size = 1\nkind = 'a'\noutput_dir = ''")
    command = ["sweep", path, "--grid", "kind=b", "--grid", "size=1,2,4", "--passes", "3"]
    assert main(command) == 0
    assert "time, a: the best is kind=b, size=4 (100 ms)" in capsys.readouterr().err.replace("winner", "best")
    compared = list(csv.DictReader(Path("sweep/comparison.csv").read_text().splitlines()))
    assert [(row["verdict"], row["runs"]) for row in compared] == [
        ("baseline", "3"),
        ("within noise", "3"),
        ("lower", "3"),
    ]
    assert len(wb.read_results("sweep")) == 3
    assert "<!-- size -->" in Path("sweep/charts/01.svg").read_text()  # the x axis
    assert main(["compare", "sweep"]) == 0
    assert "differences exceed the noise" in Path("comparison/index.html").read_text()
    assert main(command) == 0 and Path("starts.1.b").read_text() == "xxx"


@pytest.mark.usefixtures("without_kernels")
def test_a_notebook_that_records_nothing_gets_a_warning(tmp_path, capsys):
    assert main(["sweep", notebook(tmp_path / "a.ipynb", "pass"), "-o", str(tmp_path / "out")]) == 0
    assert "warning: a recorded nothing" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["prompt_file", "gpu_file", "other_file", "other_model", "target_model"])
def test_a_point_is_new_when_another_file_that_it_reads_is(tmp_path, name):
    (file := tmp_path / "p.txt").write_text("one")
    plan = Plan([notebook(tmp_path / "a.ipynb", parameters=f"{name} = ''")], parameters={name: str(file)})
    before = points(plan)[0].name
    file.write_text("another")
    assert points(plan)[0].name != before


@pytest.mark.slow
def test_a_lost_scheduler_is_named(toy, tmp_path):
    import distributed

    (tmp_path / "log.1").touch()
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path / "dask"}
    with distributed.LocalCluster(n_workers=1, **options) as cluster:
        command = [sys.executable, "-m", "workbench", *toy, "--scheduler", cluster.scheduler_address]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as sweep:
            try:
                wait_for_start(tmp_path, "1")
                cluster.sync(cluster.scheduler.close)
                said = sweep.communicate(timeout=120)[1]
            finally:
                sweep.kill()
                (tmp_path / "log.1").unlink()
    assert sweep.returncode == 1 and "Lost the Dask scheduler" in said


OWN_FILES = """
import pathlib
from workbench import lab
run = lab.Experiment("toy", output_dir)
run.record("slowdown", [ratio, ratio + 0.1], arm=f"ratio {ratio}", unit="×", ratio=ratio, version=VERSION)
run.frame().to_json(f"{output_dir}/table.json")
pathlib.Path(output_dir, "more").mkdir()
pathlib.Path(output_dir, "more/notes.txt").write_text("mine")
assert ratio < 9
"""


@pytest.mark.usefixtures("without_kernels")
def test_a_readers_own_names_and_files_survive_and_only_current_points_are_read(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for version, grid, status in (("1", "ratio=2", 0), ("2", "ratio=2,4,9", 1)):
        notebook("toy.ipynb", OWN_FILES.replace("VERSION", version), parameters="ratio = 1\noutput_dir = ''")
        assert main(["sweep", "toy.ipynb", "--grid", grid]) == status
    assert "lowest with ratio=2 (2.05 ×), highest with ratio=4" in capsys.readouterr().err
    assert sorted(wb.read_results("sweep")[["ratio", "version"]].values.tolist()) == [[2, 2], [4, 2]]
    compared = csv.DictReader(Path("sweep/comparison.csv").read_text().splitlines())
    assert [(row["condition_ratio"], round(float(row["ratio"]))) for row in compared] == [("2", 1), ("4", 2)]
    assert len(list(tmp_path.glob("sweep/points/*/more/notes.txt"))) == 4
