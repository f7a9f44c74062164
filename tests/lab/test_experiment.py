import json
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import workbench as wb
from tests.support import STORED, write_results
from workbench import lab
from workbench.results.format import read_file
from workbench.results.statistics import caveats


@pytest.fixture
def run(tmp_path):
    return lab.Experiment("sinks", tmp_path, repeats=3)


def test_any_condition_becomes_a_column_of_the_frame_and_of_the_files(run, tmp_path):
    calls = []
    arms = {"plain": lambda: calls.append("p"), "mine": lambda: calls.append("m")}
    for window in np.array([16, 64]):
        run.measure("decode", arms, amount=32, unit="tok/s", window=window, depth=9)
    run.record("perplexity", np.float32(54.5), arm="mine", window=64, note="=1+1")
    run.finish("One sentence.")
    assert "".join(calls) == 2 * ("pm" + "pm" + "mp" + "pm")
    for frame in (run.frame(), wb.read_results(tmp_path), pd.read_csv(tmp_path / "sinks.csv")):
        assert frame["window"].tolist() == [16, 16, 64, 64, 64]
        assert frame["unit"].tolist()[:4] == ["tok/s"] * 4 and frame["depth"].tolist()[:4] == [9] * 4
        assert frame.iloc[-1][["experiment", "metric", "median"]].tolist() == ["perplexity", "perplexity", 54.5]
    assert json.loads((tmp_path / "sinks.json").read_text())["format"] == 2


def test_the_same_case_is_replaced_and_a_finished_run_is_kept_first(run, tmp_path):
    run.record("m", 1, window=1)
    run.record("m", 2, window=2)
    run.finish("First.")
    run.record("m", 3, window=1)
    assert run.frame().set_index("window")["median"].to_dict() == {2: 2, 1: 3}
    assert json.loads((tmp_path / "sinks.json").read_text())["takeaway"] is None
    (earlier,) = tmp_path.glob("earlier/*/sinks.json")
    assert wb.read_results(earlier)["median"].tolist() == [1, 2]


def test_a_new_experiment_touches_nothing_until_it_has_something_and_then_loses_nothing(run, tmp_path):
    run.show("chart", lab.charts.bars(run.record("m", 1, arm="old"), "Title"))
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    again = lab.Experiment("sinks", tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    again.record("m", 2, arm="new")
    assert {path.name: path.read_bytes() for path in tmp_path.glob("earlier/*/*")} == before
    assert wb.read_results(tmp_path)["arm"].tolist() == ["new"]


def test_only_the_claim_can_make_a_run_inconclusive(run, tmp_path):
    def labels(claim):
        run.finish("Mine is faster.", claim)
        results = read_file(tmp_path / "sinks.json")
        assert results.takeaway.splitlines() == ["Mine is faster.", *caveats(results)]
        return [caveat.partition(":")[0] for caveat in caveats(results)]

    control = run.record("control", [0.9, 1.2, 1.1], unit="×")
    gain = run.record("gain", [8.1, 8.2, 8.4], unit="×")
    for clear in (None, gain, gain.iloc[0], gain["samples"].iloc[0], np.array([2, 2.1]), pd.Series([0.5, 0.51])):
        assert labels(clear) == []
    for unsure in (control, run.frame(), [0.9, 1.3], [5]):
        assert labels(unsure) == ["Inconclusive"]
    run.record("time", 1, disturbed=True)
    assert labels(gain) == ["Disturbed"]


def test_sizes_above_their_limit_become_it_and_are_saved_so(run, tmp_path, capsys):
    assert run.sizes("batch_sizes", [1, 4, 16, 32], quick=[1], high=12) == [1, 4, 12]
    assert (run.size("batch_size", 512, quick=4, high=12), run.size("small", 5, quick=4, high=12)) == (12, 5)
    assert "batch_sizes is [1, 4, 12] and not [1, 4, 16, 32]" in capsys.readouterr().out
    run.record("m", 1)
    saved = read_file(tmp_path / "sinks.json").parameters
    assert (saved["batch_sizes"], saved["batch_size"]) == ([1, 4, 12], 12)


@pytest.mark.parametrize(("unit", "gains"), [("tok/s", [[3, 2], [4, 4]]), ("ms", [[1 / 3, 1 / 2], [1 / 4, 1 / 4]])])
def test_a_speedup_pairs_rounds_and_conditions_and_knows_which_way_is_faster(run, unit, gains):
    for size, arm, samples in [(1, "slow", [1, 10]), (2, "slow", [2, 2]), (1, "fast", [3, 20]), (2, "fast", [8, 8])]:
        run.record("m", samples, arm=arm, unit=unit, size=size)
    found = lab.speedup(run.frame(), over="slow")
    assert found["samples"].tolist() == gains
    assert (found["ci_low"] <= found["median"]).all() and (found["median"] <= found["ci_high"]).all()
    assert lab.speedup(run.frame(), over=1, on="size")["arm"].tolist() == ["slow", "fast"]


def test_a_chart_takes_any_condition_for_its_x_axis(run):
    for value, policy in enumerate(["none", "$ink"]):
        for arm in "abc":
            run.record("m", value - 1, arm=arm, policy=policy, share=0.5 * value)
    axes = lab.charts.lines(run.frame(), "policy", "Title").axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["none", "$ink"]
    assert len({line.get_color() for line in axes.lines}) == 3 and axes.get_ylim()[0] < -1
    run.show("shares", lab.charts.lines(run.frame(), "share", "Title"))


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda run: run.measure("e", {"a": 5}), "needs a function"),
        (lambda run: run.measure("e", print), "Give the arms"),
        (lambda run: run.measure("e", {}), "nothing to time"),
        (lambda run: run.measure("e", {"a": lambda: 1 / 0}, median=1), "cannot be called median"),
        (lambda run: run.measure("e", {"a": lambda: 1 / 0}, sizes=[1]), "number or text"),
        (lambda run: run.measure("e", {"a": print}, amount=0), "amount"),
        (lambda run: run.record("m", float("nan")), "must be a number"),
        (lambda run: run.record("m", "12"), "must be a number"),
        (lambda run: run.keep("e", pd.DataFrame({"arm": ["a"], "median": [1]})), "lacks metric, unit, origin"),
        (lambda run: run.keep("e", run.record("m", 1).assign(median=2)), "not that of its samples"),
        (lambda run: run.show("../x", lab.charts.bars(run.record("m", 1), "t")), "cannot be"),
        (lambda run: lab.charts.lines(run.record("m", 1, size=1), "window", "t"), "Its conditions: size"),
        (lambda run: lab.speedup(run.record("m", 1, arm="a"), over="b"), "There are: 'a'"),
        (lambda run: lab.Experiment("a/b"), "cannot be"),
    ],
)
def test_a_mistake_is_named(run, mistake, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        mistake(run)


def public_calls(run):
    """Each with arguments that work."""
    frame = pd.DataFrame({"arm": ["a", "b"], "metric": "m", "unit": "ms", "origin": "measured", "median": [1, 2]})
    sizes = {"name": "n", "value": 4, "quick": 2, "low": 1, "default": 4, "high": 9}
    return {
        "Experiment": (lab.Experiment, {"name": "e", "output_dir": run.folder, "repeats": 2, "quick": False}),
        "size": (run.size, sizes | {"own": 4}),
        "sizes": (run.sizes, sizes),
        "names": (run.names, {"name": "n", "value": "a", "choices": ["a"], "quick": ["a"]}),
        "measure": (run.measure, {"experiment": "e", "arms": {"a": int}, "amount": 1, "unit": "s", "metric": "m"}),
        "Arm": (lab.Arm, {"name": "a", "run": int, "conditions": {}, "warm_up": int, "warm_up_share": 1}),
        "record": (run.record, {"metric": "m", "value": 1, "unit": "", "experiment": "e", "disturbed": False, "c": 1}),
        "keep": (run.keep, {"experiment": "e", "data": frame}),
        "show": (run.show, {"name": "c", "figure": Figure((1, 1))}),
        "finish": (run.finish, {"takeaway": "Done.", "claim": [1, 2]}),
        "speedup": (lab.speedup, {"data": frame, "over": "a", "on": "arm"}),
        "predicted": (lab.predicted, {"data": frame, "values": [1, 2], "error": 0}),
        "ratio_text": (lab.ratio_text, {"ratios": [1, 2]}),
        "recorded": (lab.recorded_on_gpus, {"experiment": "modes", "file": ""}),
        "read": (wb.read_results, {"path": STORED / "format-2.json", "origin": "all", "skip_damaged": False}),
    }


def test_an_argument_of_the_wrong_type_is_refused(run):
    for name, (call, good) in public_calls(run).items():
        call(**good)
        for argument in good.keys() - {"name"} if name == "Arm" else good:
            for wrong in (object(), [1, object()], np.array([["x", "y"]]), np.array(None), b"ab"):
                with pytest.raises(wb.WorkbenchError):
                    call(**good | {argument: wrong})
                    pytest.fail(f"{name} took {argument}={wrong!r}")


def test_quick_says_what_it_overrode(tmp_path, capsys):
    assert lab.Experiment("e", tmp_path, 2, quick=True).sizes("batch_sizes", [2, 3], quick=[1, 4]) == [1, 4]
    assert capsys.readouterr().out == "Because quick is True, batch_sizes is [1, 4] and not [2, 3].\n"


@pytest.mark.parametrize("part", ["chart", "takeaway"])
def test_no_part_of_a_finished_run_is_replaced_unkept(run, tmp_path, part):
    rows = run.record("m", 1)
    for _ in range(2):  # the same again replaces nothing
        run.show("c", lab.charts.bars(rows, "First"))
        run.finish("First.")
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    run.show("c", lab.charts.bars(rows, "Second")) if part == "chart" else run.finish("Second.")
    assert {path.name: path.read_bytes() for path in tmp_path.glob("earlier/*/*")} == before
    assert json.loads((tmp_path / "sinks.json").read_text())["takeaway"] != "First."


@pytest.mark.parametrize(
    ("seconds", "fit", "expected"),
    [
        (0.005, True, (512, [4, 64, 256])),
        (0.022, True, (128, [4, 16, 64])),
        (9, True, (32, [4, 8, 32])),
        (9, False, (512, [4, 64, 256])),
    ],
)
def test_default_sizes_shrink_on_a_slow_machine_and_chosen_ones_do_not(
    tmp_path, model, monkeypatch, seconds, fit, expected
):
    monkeypatch.setattr("workbench.measure.turns._seconds", lambda *_: seconds)
    run = lab.Experiment("fitted", tmp_path)
    run.fit_to(model, fit=fit)
    lengths = run.sizes("lengths", [4, 64, 256], quick=[8, 32], default=[4, 64, 256])
    assert (run.size("tokens", 512, quick=32, default=512), lengths) == expected
    assert run.size("chosen", 500, quick=32, default=512) == 500


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_files_of_ones_own_are_kept_whenever_they_appear(run, tmp_path):
    own = {}

    def put(name):
        (tmp_path / name).write_text(own.setdefault(len(own), f"mine {len(own)}"))

    for name in ("sinks.csv", "sinks.json", "sinks-a.svg", "sinks-other.png"):
        put(name)
    run.record("m", 1)
    run.show("a", Figure((1, 1)))
    for name in ("sinks.csv", "sinks-a.png"):  # as when a reader edits them
        put(name)
        run.record("m", 1, after=name)
    found = {path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert {text.encode() for text in own.values()} <= found and (tmp_path / "sinks-other.png").exists()
    assert len(pd.read_csv(tmp_path / "sinks.csv")) == 3 and (tmp_path / "sinks-a.png").read_bytes()[1:4] == b"PNG"


@contextmanager
def room_for(size):
    """A limit on the size of files stands in for a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_loses_no_earlier_run_and_leaves_no_half_row(run, tmp_path, capsys):
    run.record("m", 1)
    run.show("a", Figure((1, 1)))
    before = files_in(tmp_path)
    again = lab.Experiment("sinks", tmp_path)
    with pytest.raises(wb.WorkbenchError, match="Free some space"), room_for(0):
        again.record("m", 2, n=0)
    again.record("m", 2, n=1)
    assert [files_in(archive) for archive in tmp_path.glob("earlier/*")] == [before]
    whole = files_in(tmp_path)
    with pytest.raises(wb.WorkbenchError, match="Free some space"), room_for(len(whole["sinks.json"]) + 20):
        again.record("m", 2, n=2)
    assert files_in(tmp_path) == whole
    again.record("m", 2, n=3)
    assert wb.read_results(tmp_path)["n"].tolist() == pd.read_csv(tmp_path / "sinks.csv")["n"].tolist() == [0, 1, 2, 3]
    assert len(list(tmp_path.glob("earlier/*"))) == 1


def test_a_loop_of_records_writes_each_row_once_and_the_files_are_never_behind(run, tmp_path, monkeypatch):
    rewritten = []
    monkeypatch.setattr("workbench.files.move", lambda source, target: rewritten.append(source.replace(target).name))
    for token in range(12):
        run.record("loss", token, arm="=é\n", token=token, **({"late": 1} if token > 8 else {}))
        assert read_file(tmp_path / "sinks.json") == run.store.results
    assert rewritten == 2 * ["sinks.json", "sinks.csv"]  # for the first row, and for the new column
    write_results(tmp_path / "whole", run.store.results)
    assert files_in(tmp_path) == files_in(tmp_path / "whole")


def test_two_experiments_of_one_name_lose_nothing_to_each_other(run, tmp_path):
    run.show("a", lab.charts.bars(run.record("m", 1, arm="first"), "Title"))
    lab.Experiment("sinks", tmp_path).record("m", 1, arm="second")
    run.record("m", 1, arm="third")
    assert wb.read_results(tmp_path)["arm"].tolist() == ["first", "third"] and (tmp_path / "sinks-a.png").exists()
    kept = [wb.read_results(path)["arm"].tolist() for path in tmp_path.glob("earlier/*/sinks.json")]
    assert sorted(kept) == [["first"], ["second"]]
