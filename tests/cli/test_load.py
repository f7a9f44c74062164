"""`workbench load` and `workbench estimate`."""

from functools import partial

import pytest

import workbench as wb
from tests.traffic.test_trace_files import MOONCAKE
from workbench import lab
from workbench.cli import load_test, main

TINY = "load -m synth:tiny --requests 8 --prompt-tokens 8 --answer-tokens 4"


def status(command):
    return main(command.split())


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_real_load_test_leaves_results_and_a_chart(tmp_path, capsys):
    assert status(f"{TINY} --rates 5,50 --ttft 60000 --preempt") == 0
    assert "8 requests are too few to tell which rate holds" in capsys.readouterr().out
    rows = wb.read_results("results", "all")
    assert set(rows.query("metric == 'TPOT, p90'")["rate"]) == {5, 50} and set(rows["admission"]) == {"preempt"}
    assert "highest rate" not in set(rows["metric"])
    assert (tmp_path / "results/load-curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_longest_request_and_not_the_pool_sets_max_model_len(monkeypatch):
    seen = []

    def serve(engine, workload, **options):
        seen.append((engine.context, engine.max_model_len - workload.longest))
        return lab.serve(engine, workload, **options)

    monkeypatch.setattr(load_test, "serve", serve)
    assert status(f"{TINY} --rates 5 -c 5000") == 0 and seen == [(5000, 1)]


@pytest.mark.slow
def test_a_simulation_is_labelled_and_finds_a_rate_that_holds_from_few_requests(capsys):
    assert status("load -m llama-3-8b --simulate h100 --requests 50 --prompt-tokens 40 --answer-tokens 4") == 0
    rows = wb.read_results("results", "all")
    low, rate, high = rows.set_index("metric")["median"][["surely holds", "highest rate", "surely fails"]]
    said = capsys.readouterr().out
    assert f"Up to {rate:g} requests a second" in said and f"between {low:g} and {high:g}" in said
    assert "ESTIMATE, not measured" in said and set(rows["origin"]) == {"estimated"}
    serve = partial(lab.simulate, wb.estimate("llama-3-8b", "h100"))
    long_run = lab.Workload.random(5000, rate, 40, 4)
    saturation = 5000 / serve(long_run.scaled(time=0)).seconds  # these targets would allow a backlog for 5,000 requests
    assert serve(long_run).meets(lab.Targets(1, 0.1)) and 0.9 * saturation <= rate <= saturation


@pytest.mark.parametrize(
    ("flags", "finding"),
    [
        ("--seconds 0", "Too few requests were served to tell"),
        ("--trace t.jsonl --ttft 900", "Tests of 2 requests are too few to tell"),
        ("--trace t.jsonl --ttft 1.125 --share 99.5", "at least 99.5% of the requests had TTFT ≤ 1.125 ms. Loosen"),
        ("--trace t.csv --ttft 300", "Tests of 120 requests are too few to tell"),
        ("--requests 200 --rates 1.125,2.125", "Up to 2.125 requests a second"),
        ("--requests 50 --rates 120,130", "50 requests are too few to tell"),
        ("--requests 400 --prompt-tokens 2000 --rates 12,13 --ttft 900000", "did the server keep up"),
    ],
)
def test_a_rate_is_given_only_if_the_tests_show_that_it_holds(tmp_path, capsys, monkeypatch, flags, finding):
    monkeypatch.setattr(lab.Experiment, "show", lambda *_: None)  # rendering would take most of the time
    (tmp_path / "t.jsonl").write_text(MOONCAKE)
    lines = (f"{call.second},{call.prompt_tokens},2\n" for call in lab.Workload.random(120, 1, 2000).calls)
    (tmp_path / "t.csv").write_text("arrived_at,num_prefill_tokens,num_decode_tokens\n" + "".join(lines))
    assert status(f"load -m llama-3-8b --simulate h100 {flags}") == 0
    said = capsys.readouterr().out
    assert finding in said and ("Up to" in said) == ("Up to" in finding)


def test_the_command_and_the_function_have_the_same_defaults():
    assert status("load -m llama-3-8b --simulate h100 --requests 200 --rates 90") == 0
    report = lab.simulate(wb.estimate("llama-3-8b", "h100"), lab.Workload.random(200, 90))
    rows = wb.read_results("results", "all").set_index("metric")
    assert rows["median"]["throughput"] == pytest.approx(report.throughput) and set(rows["batch_size"]) == {512}


def test_a_trace_is_played_in_its_own_time(tmp_path):
    (tmp_path / "t.jsonl").write_text(MOONCAKE)
    assert status("load -m synth:tiny --trace t.jsonl --time-scale 2 --length-scale 0.1 --share-prefixes") == 0
    assert wb.read_results("results")["rate"].iloc[0] == pytest.approx(1 / 4.5, rel=1e-4)


def test_what_was_measured_stays_after_ctrl_c(monkeypatch):
    def serve(engine, workload, **options):
        if workload.rate > 6:
            raise KeyboardInterrupt
        return lab.serve(engine, workload, **options)

    monkeypatch.setattr(load_test, "serve", serve)
    assert status(f"{TINY} --rates 5,50") == 130
    assert set(wb.read_results("results/load.json")["rate"]) == {5}


def test_estimate_prints_what_the_function_gives(capsys):
    assert status("estimate llama-3-8b --device m4 --memory 16 --type Q4_K_M --concurrency 3 -c 900") == 0
    device = wb.Device(16, 120, 4.6, "apple", "Apple M4 (10-core GPU) with your figures")
    assert capsys.readouterr().out == f"{wb.estimate('llama-3-8b', device, 'q4_k_m', context=900, concurrency=3)}\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("estimate llama-3-8b", "Name a --device"),
        ("estimate llama-3-8b --memory 8", "also needs --bandwidth and --tflops"),
        (f"{TINY} -c 5", "give it more cells"),
        (f"{TINY} --time-scale 2", "is for a --trace"),
        (f"{TINY} --trace load.csv", "is for random requests"),
        (f"{TINY} --time-unit s", "--time-unit is for a --trace"),
        (f"{TINY} --seconds -1", "--seconds must be"),
        (f"{TINY} --device m4", "use --simulate m4"),
        (f"{TINY} --prefixes 3", "needs --prefix-tokens"),
        ("load -m llama-3-70b --simulate t4 -c 4096", "no room for a cache"),
        ("load -m llama-3-8b --simulate l4 -c 9000000", "cells must be a whole number from 1 to"),
        (f"{TINY} --rates 0", "The rate must be"),
        (f"{TINY} --share 0.9", "--share must be a number from 1 to 100"),
        ("load --trace load.csv -o .", "which this command reads"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(tmp_path, capsys, command, message):
    (tmp_path / "load.csv").write_text("mine")
    assert status(command) == 1
    assert message in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["load.csv"]
