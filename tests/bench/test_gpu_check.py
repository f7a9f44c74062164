"""The GPU check, rehearsed on the CPU: what it covers, what marks its file, and what lessons make of one."""

import shutil
import sys
import warnings
from dataclasses import replace

import pytest
import torch

import workbench as wb
from tests.support import ROOT, python, run_cells
from workbench import lab
from workbench.backends.torch import backend, inputs, sampling, store
from workbench.backends.torch.layer_operations import TorchLayerOperations
from workbench.backends.torch.operations import TorchOperations
from workbench.bench import gpu_agreement, gpu_check, gpu_stages
from workbench.bench.gpu_stages import LeftOut, Stage
from workbench.cli import main
from workbench.errors import FallbackWarning
from workbench.files import cache_folder
from workbench.model.formats import WEIGHT_FORMATS
from workbench.results import recorded
from workbench.results.format import read_file, write_json
from workbench.results.recorded import REHEARSAL, UNFINISHED, marks

pytestmark = pytest.mark.slow

ABSENT = ["IPython", "ipywidgets", "ipykernel", "jupyter_client", "nbformat", "papermill", "platformdirs", "pandas"]
ABSENT += ["tabulate", "matplotlib"]
FLAGS = [
    "--device",
    "cpu",
    "--model",
    "synth:tiny",
    "--prompt-tokens",
    "8",
    "--generated-tokens",
    "4",
    "--repeats",
    "1",
]


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    """From a checkout that is not installed, without Jupyter or a network."""
    folder = tmp_path_factory.mktemp("bare")
    for name in ("workbench", "tests"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "pyproject.toml", folder)
    for name in ABSENT:
        (folder / f"{name}.py").write_text(f"raise ModuleNotFoundError({name!r})")
    python(
        "-m",
        "workbench.bench.gpu_check",
        *FLAGS,
        cwd=folder,
        PYTHONPATH=folder,
        HF_HUB_OFFLINE=1,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD=1,
        WORKBENCH_CACHE=cache_folder(),
    )
    (path,) = (folder / "data/recorded").iterdir()
    return read_file(path)


def as_if_on_a_card(results):
    def relabelled(row):
        if row.backend == "numba":
            return row
        arm = row.arm.replace("padded", "graphs").replace("torch on CPU", "GPU")
        path = {"kernels": "triton", "graphs": "all"} if row.get("kernels") else {}
        return replace(row, arm=arm, device="cuda:0", conditions=row.conditions | path)

    rows = list(map(relabelled, results.rows))
    rows += [replace(row, arm="graph node") for row in rows if row.arm == "launch"]
    return replace(results, rows=rows, machine=results.machine | {"gpu": "<Test> card"})


@pytest.fixture
def card(rehearsal):
    return as_if_on_a_card(rehearsal)


def saved(results, folder):
    write_json(folder / "card.json", results)
    return folder / "card.json"


def test_a_rehearsal_covers_everything_and_is_marked_only_as_a_rehearsal(rehearsal, tmp_path):
    assert marks(rehearsal) == [REHEARSAL] and not rehearsal.parameters["left_out"]
    assert rehearsal.takeaway.startswith("torch on CPU") and REHEARSAL in rehearsal.takeaway
    compared = {row.arm.rpartition(", ")[0] for row in rehearsal.rows if row.experiment == "agreement"}
    assert compared >= {
        "depth 8,192",
        "32 sequences",
        "sampling",
        "sequence operations",
        "8-bit cache",
        *WEIGHT_FORMATS,
    }
    timed = {(row.experiment, row.weight_type, row.batch_size, row.depth) for row in rehearsal.rows}
    assert timed >= {("sequences", "f16", 32, 128), *(("depth", name, 1, 8192) for name in ("f16", "q8_0", "q4_0"))}
    with pytest.raises(wb.WorkbenchError, match="rehearsal"):
        lab.recorded_on_gpus("modes", saved(rehearsal, tmp_path))


def with_row(results, arm, **changes):
    place = next(place for place, row in enumerate(results.rows) if row.arm == arm)
    rows = list(results.rows)
    conditions = rows[place].conditions | changes.pop("conditions", {})
    rows[place] = replace(rows[place], conditions=conditions, **changes)
    return replace(results, rows=rows)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda r: replace(r, takeaway=None), "did not run to its end"),
        (lambda r: replace(r, parameters=r.parameters | {"tests": "1 failed, 9 passed"}), "1 failed"),
        (lambda r: replace(r, parameters=r.parameters | {"problems": ["It smoked."]}), "It smoked"),
        (lambda r: with_row(r, "modes, graphs", samples=[0.011]), "logit difference of modes, graphs is 0.011"),
        (lambda r: with_row(r, "8-bit cache, eager", samples=[0.06]), "limit is 0.05"),
        (lambda r: with_row(r, "sampling, eager", samples=[0.02]), "probability difference"),
        (lambda r: with_row(r, "decode", conditions={"kernels": "triton; torch for gate"}), "torch for gate"),
        (lambda r: with_row(r, "decode, graphs", conditions={"graphs": "some"}), "without a graph"),
        (lambda r: with_row(r, "GPU, decode", conditions={"graphs": "some"}), "without a graph"),
        (lambda r: replace(r, lesson="02_gpu_split"), "results of 02_gpu_split"),
    ],
)
def test_a_spoiled_file_is_refused_with_its_cause(card, tmp_path, spoil, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        lab.recorded_on_gpus("modes", saved(spoil(card), tmp_path))


def test_of_the_shipped_files_the_good_are_shown_and_the_marked_are_named(card, tmp_path, monkeypatch):
    monkeypatch.setattr(recorded, "shipped", lambda _: tmp_path)
    saved(card, tmp_path / "recorded")
    write_json(tmp_path / "recorded/broken.json", replace(card, takeaway=None))
    with pytest.warns(UserWarning, match="broken.json is marked"):
        (frame,) = lab.recorded_on_gpus("modes")
    assert frame["origin"].tolist() == ["recorded"] * 6


def test_a_file_of_the_first_release_still_shows_what_it_has(tmp_path):
    path = saved(as_if_on_a_card(read_file(ROOT / "tests/stored/gpu-check-0.1.json")), tmp_path)
    assert [len(lab.recorded_on_gpus(name, path)[0]) for name in ("modes", "batch size")] == [6, 4]
    with pytest.warns(UserWarning, match="no rows of 'parts'"):
        assert lab.recorded_on_gpus("parts", path) == []


@pytest.mark.parametrize(
    ("lesson", "experiment", "arm"),
    [("2", "modes", "decode, graphs"), ("4", "batch size", "graphs"), ("5", "parts", "GPU, batched")],
)
def test_lessons_show_a_cards_file_as_recorded_and_refuse_a_marked_one(card, tmp_path, lesson, experiment, arm):
    run = run_cells(lesson, output_dir=tmp_path / "out", device="cpu", gpu_file=saved(card, tmp_path))["run"]
    results = run.store.results
    shown = [row for row in results.rows if row.experiment == "recorded 0"]
    assert [row.samples for row in shown] == [row.samples for row in card.rows if row.experiment == experiment][
        : len(shown)
    ]
    assert {row.origin for row in shown} == {"recorded"} and arm in {row.arm for row in shown}
    assert "Recorded on <Test> card" in results.takeaway and "not measured here" in results.takeaway
    assert any(chart.stem.endswith("recorded-0") for chart in results.charts)
    with pytest.raises(wb.WorkbenchError, match="is marked"):
        run_cells(lesson, output_dir=tmp_path / "out", gpu_file=saved(replace(card, takeaway=None), tmp_path))


@pytest.fixture
def check_with(rehearsal, tmp_path, monkeypatch):
    """Run the check with these stages, and then one that gives the rehearsal's rows at once."""

    def check(*stages, tests="pass", flags=()):
        last = Stage("the rest", "", lambda: rehearsal.rows if not stages else rehearsal.rows[:1])
        monkeypatch.setattr(gpu_stages, "small_stages", lambda _: [])
        monkeypatch.setattr(gpu_stages, "model_stages", lambda *_: [*stages, last])
        monkeypatch.setattr(gpu_check, "summary", lambda _: [])
        monkeypatch.setattr(gpu_check, "CPU_KINDS", ())
        monkeypatch.setattr(gpu_check, "CUDA_TESTS", [sys.executable, "-c", tests, "tests/cuda"])
        status = main(["gpu-check", *FLAGS, *flags, "-o", str(tmp_path / "card.json")])
        results = read_file(tmp_path / "card.json")
        return status, [mark for mark in marks(results) if mark != REHEARSAL], results

    return check


def raising(error):
    def rows():
        raise error

    return rows


def test_every_fault_of_one_visit_is_found(check_with, capsys):
    def falling_back():
        warnings.warn("Capturing a CUDA graph failed", FallbackWarning, stacklevel=1)
        return []

    stages = [Stage("a", "", raising(RuntimeError("illegal access"))), Stage("b", "", falling_back)]
    stages.append(Stage("c", "", raising(ValueError("wrong")), optional=True))
    status, found, results = check_with(*stages, tests="print('crashed'); exit(3)")
    assert status == 1 and len(results.rows) == 1 and "MARKED" in capsys.readouterr().out
    for mark, cause in zip(found, ["tests did not pass", "illegal access", "graph failed", "wrong"], strict=True):
        assert cause in mark


@pytest.mark.parametrize(("totals", "problems"), [("10 passed", 0), ("9 passed, 1 skipped", 1), ("nothing", 1)])
def test_on_a_card_every_test_must_pass_whatever_is_printed_afterwards(card, tmp_path, monkeypatch, totals, problems):
    tests = (
        f"import os; print('= {totals} in 1.2s =\\nwarning'); assert os.environ['WORKBENCH_TEST_DEVICE'] == 'cuda:1'"
    )
    monkeypatch.setattr(gpu_check, "CUDA_TESTS", [sys.executable, "-c", tests, "tests/cuda"])
    check = gpu_check._Check(tmp_path / "card.json", replace(card, parameters={}), 0, 1)
    check.run_tests("cuda:1")
    assert len(check.problems) == problems


def test_only_optional_stages_are_left_out_for_want_of_memory_or_time(check_with):
    stages = [
        Stage(name, "", raising(error), True) for name, error in [("a", LeftOut("no")), ("b", torch.OutOfMemoryError())]
    ]
    status, found, results = check_with(*stages)
    assert (status, found, len(results.parameters["left_out"])) == (0, [], 2)
    status, found, results = check_with(stages[0], stages[1]._replace(optional=False), flags=["--minutes", "0"])
    assert status == 1 and "OutOfMemoryError" in found[0] and "a (out of time" in results.takeaway


def test_a_run_that_breaks_off_keeps_its_rows_and_the_earlier_file(check_with, card, tmp_path):
    def one_row():
        yield card.rows[0]
        raise KeyboardInterrupt

    saved(card, tmp_path)
    status, found, results = check_with(Stage("a", "", one_row))
    assert (status, found, len(results.rows)) == (130, [UNFINISHED], 1)
    (earlier,) = tmp_path.glob("earlier/*/card.json")
    assert not marks(read_file(earlier))


def row_marks(rehearsal, name):
    rows = list(gpu_agreement.comparisons("cpu")[name]())
    return [mark for mark in marks(replace(rehearsal, rows=rows)) if mark != REHEARSAL]


@pytest.mark.parametrize(
    "name", ["32 sequences", "sequence operations", "8-bit cache", "sampling", "weight types", "families"]
)
def test_half_precision_alone_marks_nothing(rehearsal, monkeypatch, name):
    monkeypatch.setitem(backend.PRECISION, "cpu", torch.float16)
    assert row_marks(rehearsal, name) == []


def lose_a_cell(spans, cells, shares, blank_cell, write=inputs._write_lists):
    write(spans, cells, shares, blank_cell)
    cells[:, 1:2] = blank_cell


@pytest.mark.parametrize(
    ("name", "target", "attribute", "fault"),
    [
        ("32 sequences", inputs, "_write_lists", lose_a_cell),
        ("8-bit cache", inputs, "_write_lists", lose_a_cell),
        ("sequence operations", store.TorchStore, "rotate_keys", lambda *_: None),
        ("8-bit cache", store.TorchStore, "copy", lambda *_: None),
        ("sampling", sampling, "_drawn", lambda logits, _: logits.argmax(dim=1)),
    ],
)
def test_a_planted_fault_passes_the_limit(rehearsal, monkeypatch, name, target, attribute, fault):
    monkeypatch.setattr(target, attribute, fault)
    assert len(row_marks(rehearsal, name)) == 2  # eager and padded


def one_view(ops, layer, qkv, *rest, attend=TorchOperations.attend):
    ops.gathering[1:] = ops.gathering[:1] * len(ops.gathering[1:])
    return attend(ops, layer, qkv, *rest)


def turned_scores(ops, x, scores, *rest, experts_add=TorchOperations.experts_add):
    return experts_add(ops, x, scores.roll(1, 1), *rest)


@pytest.mark.parametrize(("attribute", "fault", "rows"), [("attend", one_view, 4), ("experts_add", turned_scores, 4)])
def test_a_fault_in_one_family_passes_the_limit(rehearsal, monkeypatch, attribute, fault, rows):
    monkeypatch.setattr(TorchOperations, attribute, fault)
    assert len(row_marks(rehearsal, "families")) == rows


def test_a_fault_in_the_recurrence_passes_the_limit(rehearsal, monkeypatch):
    delta_rule = TorchLayerOperations.delta_rule

    def forgetting_less(ops, layer, qkv, beta_alpha, decay, bias):
        return delta_rule(ops, layer, qkv, beta_alpha, decay / 2, bias)

    monkeypatch.setattr(TorchLayerOperations, "delta_rule", forgetting_less)
    assert len(row_marks(rehearsal, "families")) == 1


def test_on_a_card_a_graph_takes_every_step_of_the_comparisons(monkeypatch):
    """One that ran without would mark a good card. With Triton, the rows of decode are in no group."""
    groups = []
    plan = inputs.Plan

    def planned(batch, paged_rows):
        groups.extend(len(view.groups) for view in plan(batch, inputs.FEW_ROWS).shape.views)
        return plan(batch, paged_rows)

    monkeypatch.setattr(backend, "Plan", planned)
    for name in ("32 sequences", "sequence operations", "sampling"):
        list(gpu_agreement.comparisons("cpu")[name]())
    assert 0 < max(groups) <= backend.MOST_GRAPHED_GROUPS
