"""The load client, against stand-ins, our own server and llama-server."""

import contextlib
import itertools
import re
import shutil
import socket
import subprocess
import threading
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import workbench as wb
from tests.server.stand_in import chunk, ending, event, stand_in, well
from workbench import lab
from workbench.cli import main
from workbench.cost import server_fit
from workbench.cost.step_model import Rates
from workbench.traffic import endpoint
from workbench.traffic.driver import HttpDetails

LOOSE = lab.Targets(ttft=60)
CROWD = lab.Workload([lab.Call(0, 20, 5)] * 4)


def figures(report):
    return {row.metric: row.median for row in lab.load_rows([report], LOOSE)}


def after_probes(answer):
    return lambda body: well(body) if body["max_tokens"] == 2 else answer(body)


def pings(_):
    while True:
        time.sleep(0.02)
        yield b": ping\n\n"


FAULTS = {
    "HTTP 500": lambda body: 500,
    "HTTP 307": lambda body: 307,
    "sent nothing for 1 s": pings,
    "ended before": lambda body: [chunk("a")],
    "not in OpenAI's format": lambda body: [chunk("a")[:20]],
    "reported an error: out of memory": lambda body: [chunk("a"), event({"error": {"message": "out of memory"}})],
    "no usage": lambda body: [chunk("a", "stop"), b"data: [DONE]\n\n"],
    "far past max_tokens": lambda body: itertools.repeat(chunk("a")),
    "a line of the stream has more than": lambda body: itertools.repeat(b"data: " * 1000),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_failed_request_counts_as_missed_and_the_others_go_on(cause, capsys):
    numbers = itertools.count()
    with stand_in(after_probes(lambda body: FAULTS[cause](body) if next(numbers) == 1 else well(body))) as (url, _):
        report = lab.serve(url, CROWD, timeout=1 if cause.startswith("sent") else 30)
    (error,) = filter(None, (request.error for request in report.requests))
    assert cause in error and cause in capsys.readouterr().err and "\x1b" not in error
    assert report.attainment(LOOSE) == 0.75 and len(report.times("ttft")) == 3 and figures(report)["failed"] == 1


def test_the_timeout_starts_anew_with_each_chunk():
    def slowly(body):
        for piece in [*[chunk("a")] * 8, ending(body)]:
            time.sleep(0.2)
            yield piece

    with stand_in(after_probes(slowly)) as (url, _):
        assert len(lab.serve(url, CROWD.first(1), timeout=1.5).answered) == 1


def test_arrivals_never_wait_for_answers():
    all_here = threading.Barrier(40, timeout=30)
    with stand_in(after_probes(lambda body: [all_here.wait()] and well(body))) as (url, _):
        report = lab.serve(url, lab.Workload.random(40, 400, 10, 8))
    assert len(report.answered) == 40 and all(request.over_http.late > -0.02 for request in report.requests)
    assert figures(report)["sent late, p99"] > 0 and "ITL, median" in figures(report)


def test_tokens_are_counted_from_usage_and_ttft_ends_at_the_first_text(capsys):
    def answer(body):
        yield event({"choices": [{"delta": {"role": "assistant", "content": None}}]})
        time.sleep(0.1)
        yield from (bytes([byte]) for byte in event({"choices": [{"delta": {"reasoning_content": "hé"}}]}))
        time.sleep(0.1)
        yield chunk("one two three") + ending(body, tokens=4)

    with stand_in(after_probes(answer)) as (url, _):
        report = lab.serve(url, CROWD.first(1))
    (request,) = report.requests
    assert request.ttft >= 0.1 and len(request.token_times) == 4 and request.itl == [pytest.approx(3 * request.tpot)]
    found = figures(report)
    assert "gap between chunks, p90" in found and "ITL, p90" not in found and found["answers of another length"] == 1
    assert "another length than was asked for, by -1" in capsys.readouterr().err


def test_a_server_with_only_chat_and_no_extra_fields(capsys):
    def answer(body):
        if "chat" not in body["path"] or "ignore_eos" in body:
            return 400 if "chat" in body["path"] else 404
        return well(body | {"max_tokens": body["max_completion_tokens"]})

    with stand_in(answer, models=("a", "b")) as (url, bodies):
        with pytest.raises(wb.WorkbenchError, match="'a', 'b'"):
            lab.serve(url, CROWD)
        report = lab.serve(url.removesuffix("/v1"), CROWD, model="b")
    assert len(report.answered) == 4 and bodies[-1]["model"] == "b" and "refuses ignore_eos" in capsys.readouterr().err


def test_only_the_workloads_own_prefixes_are_shared_and_lengths_are_as_planned(url):
    plain = lab.Workload.random(6, 500, 150, 4)
    for report in [lab.serve(url, plain) for _ in range(2)]:
        assert figures(report)["prompt tokens that were cached"] < 5
        assert [len(own.token_times) for own in report.requests] == [call.answer_tokens for call in plain.calls]
    with stand_in(well) as (other, bodies):
        lab.serve(other, shared := lab.Workload.random(6, 500, 10, 4, prefix_tokens=30))
    prompts = [body["prompt"].split() for body in bodies[2:]]
    assert sorted(map(len, prompts)) == sorted(call.prompt_tokens for call in shared.calls)
    assert [len({tuple(prompt[:length]) for prompt in prompts}) for length in (30, 31)] == [1, 6]


def test_the_command_writes_its_results_and_the_key_reaches_no_file(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WORKBENCH_API_KEY", "sk-hidden")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-other")
    numbers = itertools.count()
    with stand_in(after_probes(lambda body: 401 if next(numbers) % 4 == 0 else well(body))) as (url, bodies):
        assert main(["load", "--url", url, "--rates", "200,400", "--requests", "20", "-o", str(tmp_path)]) == 0
    said = capsys.readouterr()
    assert {body["key"] for body in bodies} == {"Bearer sk-hidden"} and "10 of 40 requests failed" in said.out
    assert len({body["prompt"][:60] for body in bodies}) == 42
    assert "sk-" not in str(said) and not any(b"sk-hidden" in path.read_bytes() for path in tmp_path.iterdir())
    rows = wb.read_results(tmp_path).query("metric == 'within the targets'")
    assert list(rows["median"]) == [75, 75] and set(rows["server"]) == {url}
    assert f"measured on the server {url}" in (tmp_path / "load-curves.svg").read_text()


@pytest.mark.parametrize("flags", [["--rates", "200,400"], ["--seconds", "1"]])
def test_a_server_that_fails_every_request(tmp_path, capsys, flags):
    with stand_in(after_probes(lambda body: 503)) as (url, _):
        main(["load", "--url", url, "--requests", "20", "-o", str(tmp_path), *flags])
    assert re.search("(40 of 40|All 20) requests.* failed.*HTTP 503", "".join(capsys.readouterr()))


def test_a_search_starts_no_test_whose_arrivals_outlast_its_time():
    with stand_in(lambda body: [time.sleep(0.3)] and well(body)) as (url, bodies):
        assert not lab.sweep_rates(partial(lab.serve, url), lab.Workload.random(100, 1, 8, 8), LOOSE, seconds=1.5)
    assert len(bodies) == 2 + 32


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--url", "127.0.0.1:8000"], "looks like"),
        (["--url", "http://me:pw@127.0.0.1/v1"], "no user name"),
        (["--url", "http://127.0.0.1/v1?key=pw"], "or query"),
        (["--url", "URL", "--budget", "8"], "--budget cannot change"),
        (["--url", "URL", "--simulate", "h100"], "not a device"),
        (["--url", "URL", "-m", "other"], "HTTP 404"),
        (["--timeout", "5"], "--url"),
    ],
)
def test_bad_flags(url, tmp_path, capsys, flags, cause):
    assert main(["load", *(flag.replace("URL", url) for flag in flags), "-o", str(tmp_path)]) == 1
    said = capsys.readouterr().err
    assert cause in said and "pw" not in said and not list(tmp_path.iterdir())


def test_a_server_that_has_stopped_is_named():
    with stand_in(well) as (url, _):
        pass
    with pytest.raises(wb.WorkbenchError, match="Check that the server is running"):
        lab.serve(url, CROWD)


class SimulatedRemote:
    """A server whose true step model is known, on the simulator's clock."""

    url = model = "simulated"

    def __init__(self, truth):
        self.truth = truth

    def serve(self, workload):
        report = lab.simulate(self.truth, workload, cells=100_000)
        details = [
            HttpDetails(0, own.token_times, call.prompt_tokens)
            for own, call in zip(report.requests, workload.calls, strict=True)
        ]
        return replace(
            report, requests=[replace(r, over_http=d) for r, d in zip(report.requests, details, strict=True)]
        )


@pytest.mark.parametrize(("budget", "at_once"), [(64, 256), (128, 4), (2048, 1)])
def test_calibrating_a_server_finds_its_steps_its_budget_and_its_slots(budget, at_once, monkeypatch):
    monkeypatch.setattr(server_fit, "MOST_ROUNDS", 1)
    steps = wb.estimate("smollm2-135m", "h100").steps  # another shape than the fit's stand-in
    rates = Rates(1e-3, 1e-4, 3e10, 2e11, 0.6, 1e10, 1e11)
    truth = replace(steps, rates=rates, budget=budget, max_sequences=at_once, request_seconds=0.01, cells=None)
    fit = server_fit.calibrate_server(SimulatedRemote(truth), 15)
    assert (fit.budget, fit.max_sequences) == (budget, at_once) and "ms" in repr(fit)
    workload = lab.Workload.random(200, 1.0, 100, 20)
    for name in ("ttft", "tpot"):
        predicted, real = (np.median(lab.simulate(own, workload).times(name)) for own in (fit, truth))
        assert predicted == pytest.approx(real, rel=0.1)
    with pytest.raises(wb.WorkbenchError, match="decode_machines"):
        lab.simulate(fit, workload, machines=2, decode_machines=1)


@pytest.mark.parametrize(("count", "prompt_tokens", "budget"), [(4, 96, 64), (16, 8, 16), (8, 21, 2048)])
def test_the_steps_assumed_for_a_burst_are_the_schedulers(alone, count, prompt_tokens, budget):
    scheduler = wb.Scheduler(alone, budget=budget)
    length = server_fit.BURST_ANSWER_TOKENS
    for _ in range(count):
        scheduler.submit([5] * prompt_tokens, length, answer_tokens=length)
    real = [[(rows, request.computed - rows) for request, rows in plan] for plan in iter(scheduler.step, [])]
    assumed = server_fit._burst_steps(count, prompt_tokens, budget)
    assert [[share[:2] for share in step] for step in assumed] == real
    assert sum(share[2] for step in assumed for share in step) == count * length


@pytest.mark.slow
def test_the_command_calibrates_our_server_and_simulates_it(url, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("workbench.cli.load_test.CALIBRATION_SECONDS", 0)
    assert main(["load", "--url", url, "--simulate", "--rates", "1,2", "--requests", "50", "-o", str(tmp_path)]) == 0
    assert f"ESTIMATE, not measured: a simulation of odd at {url}" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server on PATH")
def test_llama_server_counts_the_tokens_that_were_planned(tmp_path, monkeypatch):
    own_counts = []
    add = endpoint.Stream.add
    monkeypatch.setattr(
        endpoint.Stream,
        "add",
        lambda self, event, second: [own_counts.append(event.get("timings")), add(self, event, second)],
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        "llama-server",
        "-m",
        wb.load(weight_type="q8_0").path,
        "--port",
        str(port),
        "-c",
        "512",
        "-np",
        "2",
        "-t",
        "2",
    ]
    workload = lab.Workload.random(4, 50, 16, 6)
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            for _ in range(300):
                with contextlib.suppress(wb.WorkbenchError):  # it is still loading
                    report = lab.serve(f"http://127.0.0.1:{port}", workload)
                    break
                time.sleep(0.1)
        finally:
            server.terminate()
    timings = list(filter(None, own_counts))[-4:]
    planned = sorted(call[1:3] for call in workload.calls)
    assert sorted((own["prompt_n"] + own.get("cache_n", 0), own["predicted_n"]) for own in timings) == planned
    assert sorted((own.over_http.prompt_tokens, len(own.token_times)) for own in report.requests) == planned


@pytest.mark.parametrize("key", ["SECRET\\part2", "SECRET" * 60, "SEC"])
def test_a_key_stays_hidden_when_a_message_escapes_or_cuts_it(monkeypatch, key):
    monkeypatch.setenv("WORKBENCH_API_KEY", key)
    assert str(endpoint.Failure(f"bad Bearer {key!r:.100} here")) == "bad Bearer … here"
