"""What readers keep from a release: its notebooks, its results and its model files. See README.md beside this file."""

import csv
import hashlib
import importlib
import inspect
import json
import pkgutil
import shutil
from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest

import workbench as wb
from tests.support import ROOT, python
from workbench.cli import main
from workbench.compat import MOVED
from workbench.results.format import read_file

RELEASE = ROOT / "tests/released/e5f113d"
NOTEBOOKS = sorted(RELEASE.glob("notebooks/*.ipynb"))


def table(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_kept_notebooks_are_the_released_ones():
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in NOTEBOOKS)).hexdigest()
    assert (len(NOTEBOOKS), digest[:16]) == (15, "0b91e3ad2c523272")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    flags = ["--quick", "-p", "model", "synth:tiny"]  # what they import and call does not depend on the model
    return folder / "results", python("-m", "workbench", "run", *NOTEBOOKS, *flags, cwd=folder, check=False).stderr


@pytest.mark.parametrize("name", [path.stem for path in NOTEBOOKS])
def test_a_released_notebook_runs_to_its_end(run, name):
    folder, said = run
    assert f"{name}: done" in said, said
    results = read_file(folder / name / f"{name}.json")
    assert results.takeaway and results.charts


@pytest.mark.parametrize("path", [*RELEASE.glob("run/*/*.json"), *RELEASE.glob("sweep/points/*/*.json")])
def test_a_results_file_opens_whole(path):
    stored = json.loads(path.read_bytes())
    stored["rows"] = [row | {"conditions": {}} for row in stored["rows"]]
    assert {"format": 1, **asdict(read_file(path))} == stored


@pytest.mark.parametrize("old", MOVED)
def test_an_old_path_imports(old):
    assert importlib.import_module(f"workbench.{old}").__name__ == f"workbench.{MOVED[old]}"


def test_all_that_the_released_notebooks_import_still_takes_its_arguments():
    for name, arguments in json.loads(RELEASE.with_name("e5f113d-names.json").read_bytes()).items():
        found = pkgutil.resolve_name(name)
        if arguments:
            now = list(inspect.signature(getattr(found, "py_func", found)).parameters)
            assert now[: len(arguments)] == arguments, name


def test_the_released_notebooks_rows_have_their_true_units(run):
    units = wb.read_results(run[0]).groupby(["lesson", "experiment"])["unit"].agg(set)
    assert units["07_kv_index", "lookups a second"] == units["08_soak", "tidy scan"] == {"lookups/s"}
    assert units["07_kv_index", "upkeep"] == {"tok/s", "steps/s"}
    assert units["12_prefix_sharing", "requests a second"] == {"requests/s"}


@pytest.mark.parametrize(("requests", "seed"), [(10, 0), (10, 1), (407, 2)])
def test_the_released_soak_has_three_rollovers_and_leaks_no_cell(requests, seed):
    from workbench.measure.soak import conversation

    engine = wb.Engine(wb.load("synth:tiny"), context=2048)
    events = Counter()
    assert sum(1 for _ in conversation(engine, requests, seed, events)) == requests
    assert events["rollover"] >= 3 and engine.cache.free == 2048 - engine.length()


def test_the_released_fit_by_hand():
    from workbench.measure.results import Row
    from workbench.measure.soak import fit

    rows = [Row(arm="a", metric="m", unit="ms", depth=1000 * x, samples=[y]) for x, y in [(0, 1), (1, 3), (2, 2)]]
    assert fit(rows) == pytest.approx((1.5, 0.5, 0.25))


def test_a_run_and_a_half_finished_sweep_can_be_compared(tmp_path):
    assert main(["compare", str(RELEASE / "run"), str(RELEASE / "sweep"), "-o", str(tmp_path)]) == 0
    measured = [row["samples"] for row in table(RELEASE / "run/results.csv") if row["origin"] == "measured"]
    compared = table(tmp_path / "comparison.csv")
    assert sorted(row["samples"] for row in compared if row["run"] == "run") == sorted(measured)
    assert sum(row["run"] == "sweep" for row in compared) == len(measured) > 0


def test_a_new_run_into_a_released_folder_loses_nothing(tmp_path):
    folder = shutil.copytree(RELEASE / "run", tmp_path / "run")
    assert main(["run", "playground", "--quick", "-p", "model", "synth:tiny", "-o", str(folder)]) == 0
    (archive,) = folder.glob("earlier/*")
    assert contents(archive) == {
        path: data for path, data in contents(RELEASE / "run").items() if not path.name.startswith(".")
    }


def test_a_half_finished_sweep_resumes(tmp_path, capsys):
    folder = shutil.copytree(RELEASE / "sweep", tmp_path / "sweep")
    (finished,) = folder.glob("points/*")
    before = contents(finished)
    flags = ["--quick", "-p", "model", "synth:tiny", "--grid", "seed=0,1", "--passes", "2", "-o", str(folder)]
    assert main(["sweep", str(RELEASE / "notebooks/01_cpu_split.ipynb"), *flags]) == 0
    assert "2 points, of which 1 are done already" in capsys.readouterr().err
    assert contents(finished) == before
    rows = table(folder / "results.csv")
    assert {row["grid_seed"] for row in rows} == {"0", "1"}
    stored = [row["samples"] for row in table(finished / "01_cpu_split.csv")]
    assert [row["samples"] for row in rows if row["grid_seed"] == "0"] == stored


@pytest.mark.parametrize("name", ["converted.gguf", "synthetic.gguf"])
def test_a_model_file_gives_the_same_tokens_and_logits(name):
    expected = json.loads((RELEASE / "models/expected.json").read_bytes())[name]
    model = wb.load(RELEASE / "models" / name, "f32")
    assert model.tokenizer.encode(expected["text"]) == expected["ids"]
    assert np.abs(wb.Engine(model).prefill(expected["ids"])[:16] - expected["first_logits"]).max() < 5e-3
