"""What users stored with a release still opens, whole. README.md beside this file says how each file was made."""

import csv
import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest

import workbench as wb
from tests.support import STORED
from workbench.cli import main
from workbench.course.exercises import EXERCISES
from workbench.course.exercises.judge import verdict
from workbench.course.track import saving
from workbench.course.track.parts import STAGE_OF
from workbench.results.format import read_file
from workbench.results.recorded import REHEARSAL, marks

FIRST, SECOND = STORED / "e5f113d", STORED / "6032991"
RESULTS_FILES = ("*/run/*/*.json", "*/sweep/points/*/*.json", "*/load/*.json", "*/gpu-check.json")
each_release = pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda folder: folder.name)


def table(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def contents(folder):
    """Every file but the hidden ones, which hold the workbench's own notes."""
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    "path",
    [path for pattern in RESULTS_FILES for path in sorted(STORED.glob(pattern))],
    ids=lambda path: path.relative_to(STORED).as_posix(),
)
def test_a_results_file_opens_whole(path):
    stored = json.loads(path.read_bytes())
    stored["rows"] = [{"conditions": {}} | row for row in stored["rows"]]
    assert {"format": stored["format"], **asdict(read_file(path))} == stored
    assert wb.read_results(path, origin="all")["samples"].map(list).tolist() == [r["samples"] for r in stored["rows"]]


def test_runs_and_a_half_finished_sweep_of_two_releases_can_be_compared(tmp_path):
    sources = {"first": FIRST / "run", "sweep": FIRST / "sweep", "second": SECOND / "run"}
    folders = [shutil.copytree(source, tmp_path / name) for name, source in sources.items()]
    assert main(["compare", *map(str, folders), "-o", str(tmp_path / "out")]) == 0
    compared = table(tmp_path / "out/comparison.csv")
    for folder in folders:
        rows = [row for path in folder.glob("**/01_cpu_split.csv") for row in table(path)]
        measured = sorted(row["samples"] for row in rows if row["origin"] == "measured")
        assert sorted(row["samples"] for row in compared if row["run"] == folder.name) == measured != []


@pytest.mark.slow
@each_release
def test_a_new_run_into_a_stored_folder_loses_nothing(tmp_path, release):
    folder = shutil.copytree(release / "run", tmp_path / "run")
    assert main(["run", str(SECOND / "squares.ipynb"), "-o", str(folder)]) == 0
    (archive,) = folder.glob("earlier/*")
    assert contents(archive) == contents(release / "run")


@pytest.mark.slow
@pytest.mark.parametrize(("release", "done"), [(FIRST, 0), (SECOND, 1)], ids=["another notebook", "the same notebook"])
def test_a_sweep_into_a_half_finished_one_keeps_its_point_and_does_not_repeat_it(tmp_path, release, done):
    folder = shutil.copytree(release / "sweep", tmp_path / "sweep")
    (finished,) = folder.glob("points/*")
    before = contents(finished)
    assert main(["sweep", str(SECOND / "squares.ipynb"), "--grid", "size=2,3", "-o", str(folder)]) == 0
    assert contents(finished) == before and len(list(folder.glob("points/*"))) == 3 - done
    assert [(row["grid_size"], float(row["median"])) for row in table(folder / "results.csv")] == [("2", 4), ("3", 9)]


@each_release
@pytest.mark.parametrize("name", ["converted.gguf", "synthetic.gguf"])
def test_a_model_file_gives_the_same_tokens_and_logits(release, name):
    expected = json.loads((release / "models/expected.json").read_bytes())[name]
    model = wb.load(release / "models" / name, "f32")
    assert model.tokenizer.encode(expected["text"]) == expected["ids"]
    assert np.abs(wb.Engine(model).prefill(expected["ids"])[:16] - expected["first_logits"]).max() < 5e-3


def test_an_exported_sequence_goes_on_as_a_fresh_prefill_would():
    model = wb.load(SECOND / "models/synthetic.gguf").with_window(8)
    restored, fresh = (wb.Engine(model, kv_type="q8_0") for _ in range(2))
    restored.restore((STORED / "sequence-1.bin").read_bytes())
    expected = fresh.prefill(range(1, 152))
    assert np.abs(restored.decode(151) - expected).max() < 0.02 * np.ptp(expected) and not restored.cache.recomputed


def test_a_gpu_check_is_marked_for_nothing_but_being_a_rehearsal():
    assert marks(read_file(SECOND / "gpu-check.json")) == [REHEARSAL]


@pytest.mark.parametrize(
    "part", [pytest.param(part, marks=[pytest.mark.slow] * (stage == 5)) for part, stage in STAGE_OF.items()]
)
def test_a_saved_part_of_the_track_loads_and_passes(part):
    assert verdict(EXERCISES[f"build_{part}"], saving.load(SECOND / "my_engine", part)) == ("passed", "Correct.")
