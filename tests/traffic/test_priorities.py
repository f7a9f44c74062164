"""Priorities and admission orders in load tests, and what the results say of them."""

import csv
from functools import partial

import numpy as np
import pytest

import workbench as wb
from workbench import lab
from workbench.cli import main
from workbench.traffic.workloads import Call

PLAIN = lab.Workload.random(6, 50, 8, 4)


def priorities(workload):
    return [call.priority for call in workload.calls]


def newest_first(waiting):
    return waiting[::-1]


def test_priorities_survive_every_change_to_a_workload():
    ranked = PLAIN.with_priorities(np.array([0, 1, 1, 2]))
    changed = ranked.at_rate(3).scaled(length=2, time=5).asking(3).first(5)
    assert priorities(changed) == [0, 1, 1, 2, 0]
    assert priorities(changed.extended(12)) == [0, 1, 1, 2] * 3


def test_a_function_ranks_the_requests_that_are_drawn_later_on_the_same_scale():
    longer = PLAIN.with_priorities(lambda call: call.prompt_tokens).scaled(length=3).extended(30)
    assert [3 * priority for priority in priorities(longer)] == [call.prompt_tokens for call in longer.calls]


@pytest.mark.parametrize("wrong", [[], 1, "01", None, {0: 1}, [0, "high"], [float("nan")], lambda call: None])
def test_priorities_must_be_numbers(wrong):
    with pytest.raises(wb.WorkbenchError, match="priorit"):
        PLAIN.with_priorities(wrong)


@pytest.mark.slow
def test_every_test_of_a_search_has_the_order_and_the_priorities():
    serve = partial(lab.simulate, wb.estimate("llama-3-8b", "h100"), admission=newest_first)
    reports = lab.sweep_rates(serve, PLAIN.with_priorities([0, 1]), lab.Targets(ttft=0.1), requests=100)
    said = {(report.conditions["admission_order"], report.conditions["priorities"]) for report in reports}
    assert said == {("newest_first", "used")} and len(reports[0].requests) >= 100


def test_results_say_what_ran(model, tmp_path):
    own = wb.Engine(model, overrides={"swiglu": lambda gate, up: gate * up})
    reports = {
        "plain": lab.serve(wb.Engine(model), PLAIN),
        "own": lab.serve(own, PLAIN.with_priorities([0, 1]), admission=newest_first),
    }
    for name, report in reports.items():
        run = lab.Experiment("load", tmp_path / name)
        run.keep("load", lab.load_rows([report], lab.Targets()))
        run.finish("Served.")
    said = {"admission_order": "newest_first", "priorities": "used", "overrides": "swiglu"}
    assert not said.keys() & set(wb.read_results(tmp_path / "plain").columns)
    assert said.items() <= wb.read_results(tmp_path / "own").iloc[0].to_dict().items()
    with (tmp_path / "own/load.csv").open(encoding="utf-8-sig") as file:
        assert said.items() <= next(csv.DictReader(file)).items()
    assert main(["compare", str(tmp_path / "plain"), str(tmp_path / "own"), "-o", str(tmp_path / "compared")]) == 0
    (table,) = (tmp_path / "compared").glob("compar*.csv")
    with table.open(encoding="utf-8-sig") as file:
        assert said.keys() <= set(list(csv.DictReader(file))[-1]["differs_in"].split(", "))


def test_a_workload_beyond_max_model_len_is_refused_before_the_first_step(model):
    engine = wb.Engine(model, context=100, max_model_len=20)
    with pytest.raises(wb.WorkbenchError, match=r"21 tokens.*max_model_len is 20"):
        lab.serve(engine, lab.Workload([Call(0, 4, 5), Call(1, 16, 2)]))
    assert engine.steps == 0
    assert len(lab.serve(engine, lab.Workload([Call(0, 4, 5), Call(1, 15, 2)])).requests) == 2
