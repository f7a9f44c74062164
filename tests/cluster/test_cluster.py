"""Disaggregated serving on real Dask workers, in processes of their own."""

import importlib
import os
import signal
import time

import distributed
import numpy as np
import psutil
import pytest

import workbench as wb
from tests.support import tokens
from tests.tiny_models import tiny_model
from workbench import lab

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dask():
    """Its workers come back after they are killed, without their actors."""
    options = {"n_workers": 3, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as local, distributed.Client(local, set_as_default=False) as client:
        yield client


def cluster_of(dask, name, **options):
    dask.wait_for_workers(3)
    wb.Engine(tiny_model(name))  # compiles its kernels
    return lab.Cluster(tiny_model(name).path, address=dask.scheduler.address, threads=1, context=1500, **options)


def alone(name, prompt, *arguments, **options):
    generation = wb.Generation(
        wb.Engine(tiny_model(name), context=1500), prompt, wb.SamplingParams(*arguments, **options)
    )
    list(generation)
    return generation


@pytest.mark.parametrize("name", ["mistral3", "qwen35", "gemma4"])
def test_each_request_gets_what_it_gets_alone(dask, name):
    settings = [
        {},
        {"temperature": 1.0, "seed": 3, "logprobs": 2},
        {"regex": "[a-f]{30}", "draft": "grammar"},
        {"draft": "lookup", "frequency_penalty": -1.0},
        {"stop": list("abcdefgh")},
    ]
    with cluster_of(dask, name, decode_workers=2, budget=16) as cluster:
        cases = [(tokens(5 + 30 * n, n), 1 if n == 9 else 20, settings[n % 5]) for n in range(10)]
        requests = [cluster.submit(prompt, most, **options) for prompt, most, options in cases]
        too_long = cluster.submit(tokens(1600), 5)
        with pytest.warns(UserWarning, match="A request failed"):
            cluster.run()
        assert len(cluster.transfers) >= 6 and "never fit" in str(too_long.error)
    for request, (prompt, most, options) in zip(requests, cases, strict=True):
        expected = alone(name, prompt, most, **options)
        for field in ("tokens", "text", "finish_reason", "logprobs", "top_logprobs"):
            assert getattr(request, field) == getattr(expected, field)


def test_a_load_test_hands_over_only_when_it_is_disaggregated(dask):
    workload = lab.Workload.random(12, 40, 50, 8)
    with cluster_of(dask, "lfm2") as cluster:
        for colocated in (True, False):
            report = cluster.serve(workload, colocated=colocated)
            assert [len(own.token_times) for own in report.requests] == [call.answer_tokens for call in workload.calls]
            assert report.conditions["decode_machines"] == bool(cluster.transfers) == (not colocated)
            assert report.times("ttft").min() >= 0 and lab.load_rows([report], lab.Targets(ttft=1))


def test_a_request_is_sent_as_it_was_submitted_and_fails_alone_if_no_worker_can_load_it(dask, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def unchanged(tokens, logits):\n    return logits\n")
    with cluster_of(dask, "lfm2") as cluster:
        monkeypatch.syspath_prepend(tmp_path)
        prompt = [5, 6, 7]
        good = cluster.submit(prompt, 6)
        prompt.append(8)
        bad = cluster.submit(prompt, 6, logits_processors=[importlib.import_module("only_here").unchanged])
        with pytest.warns(UserWarning, match="only_here"):
            cluster.run()
        assert len(cluster.workers) == 2
    assert good.tokens == alone("lfm2", [5, 6, 7], 6).tokens and bad.finish_reason == "error"


def test_what_cannot_start_is_refused_with_its_cause(dask):
    with pytest.raises(wb.WorkbenchError, match="needs 5 Dask workers"):
        cluster_of(dask, "lfm2", decode_workers=4)
    with pytest.raises(wb.WorkbenchError, match=r"cannot start its engine.*kv_type"):
        cluster_of(dask, "lfm2", kv_type="q3")


@pytest.mark.parametrize("victims", [[0], [1], [0, 1], "a decode worker that freezes"], ids=str)
def test_when_workers_die_requests_start_again_or_fail_and_none_hangs(dask, victims):
    def slowly(_, logits):
        time.sleep(0.005)
        return logits

    freezes = isinstance(victims, str)
    options = {"temperature": 1.0, "seed": 1, "regex": "[a-z]{999}"}
    with cluster_of(dask, "lfm2", timeout=3 if freezes else 30) as cluster:
        pids = [dask.run(os.getpid)[address] for address in cluster.workers]
        requests = [cluster.submit(tokens(40, n), 60, logits_processors=[slowly], **options) for n in range(4)]
        while len(requests[0].tokens) < 3:
            cluster.poll()
        requests.append(cluster.submit(tokens(40, 4), 60, **options))
        for victim in [1] if freezes else victims:
            psutil.Process(pids[victim]).send_signal(signal.SIGSTOP if freezes else signal.SIGKILL)
        with pytest.warns(UserWarning, match="counts as dead"):
            cluster.run()
        if freezes:
            psutil.Process(pids[1]).resume()
    if victims == [0, 1]:
        assert all("All workers" in str(request.error) for request in requests)
        return
    assert max(request.attempts for request in requests) == 2
    for number, request in enumerate(requests):
        assert request.tokens == alone("lfm2", tokens(40, number), 60, **options).tokens


def test_processes_reach_each_other_and_a_failure_ends_them_all():
    def add_ranks(fails):
        import torch

        total = torch.tensor([1.0 + torch.distributed.get_rank()])
        if fails and total == 2:
            raise ValueError("only this one")
        torch.distributed.all_reduce(total)
        return total.item()

    assert np.array_equal(lab.in_processes(2, add_ranks, False), [3, 3])
    with pytest.raises(ValueError, match="only this one"):
        lab.in_processes(2, add_ranks, True)
