import csv
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import distributed
import pytest

import workbench as wb
from tests.support import notebook
from workbench.cli import main
from workbench.run.plan import Plan, points, read_plan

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


def test_on_dask_a_worker_may_die_and_none_runs_two_points_at_once(toy, tmp_path):
    (tmp_path / "log.2").touch()
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path / "dask"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster:
        command = [*toy, "--grid", "size=1,2,4,8", "--scheduler", cluster.scheduler_address]
        with subprocess.Popen([sys.executable, "-m", "workbench", *command]) as sweep:
            try:
                os.kill(victim := wait_for_start(tmp_path, "2"), signal.SIGKILL)
                (tmp_path / "log.2").unlink()
                assert sweep.wait(timeout=300) == 0
            finally:
                sweep.kill()
    assert [row["grid_size"] for row in table(tmp_path)] == ["1", "2", "4", "8"]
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


@pytest.mark.parametrize(("swapped", "done"), [(False, 1), (True, 0)])
def test_a_point_that_the_first_release_finished_counts_unless_its_folder_was_swapped(
    tmp_path, monkeypatch, capsys, swapped, done
):
    monkeypatch.chdir(tmp_path)
    for name in ("hf", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").touch()
    text = Path(notebook("a.ipynb", "pass", parameters="model = ''")).read_text()
    digest = hashlib.sha256(json.dumps([text, {"model": "hf"}, None]).encode()).hexdigest()[:10]
    (tmp_path / f"sweep/points/a-{digest}").mkdir(parents=True)
    time.sleep(0.05)  # a file's times are coarser than the clock
    (tmp_path / f"sweep/points/a-{digest}/.done").touch()
    if swapped:
        (tmp_path / "hf").rename("old")
        (tmp_path / "other").rename("hf")
    assert main(["sweep", "a.ipynb", "--grid", "model=hf"]) == 0
    assert f"{done} are done already" in capsys.readouterr().err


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
    assert wb.read_results("sweep").sort_values("grid_size")["grid_size"].tolist() == [1, 2, 4]
    assert "<!-- size -->" in Path("sweep/charts/01.svg").read_text()  # the x axis
    assert main(command) == 0 and Path("starts.1.b").read_text() == "xxx"


def test_a_notebook_that_records_nothing_gets_a_warning(tmp_path, capsys):
    assert main(["sweep", notebook(tmp_path / "a.ipynb", "pass"), "-o", str(tmp_path / "out")]) == 0
    assert "warning: a recorded nothing" in capsys.readouterr().err


def test_a_point_is_new_when_its_prompt_file_is(tmp_path):
    (file := tmp_path / "p.txt").write_text("one")
    plan = Plan([notebook(tmp_path / "a.ipynb", parameters="prompt_file = ''")], parameters={"prompt_file": str(file)})
    before = points(plan)[0].name
    file.write_text("another")
    assert points(plan)[0].name != before


def test_a_lost_scheduler_is_named(toy, tmp_path):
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
