import gc
import weakref

import numpy as np
import pytest

import workbench as wb
from tests.support import rewrite, tokens
from workbench.serving.policies import POLICIES
from workbench.traffic.play import Arrival, Span, Trace, play


def alone(engine, request, temperature=0.0, seed=None):
    return list(wb.Generation(engine, request.prompt, wb.SamplingParams(request.max_tokens, temperature, seed=seed)))


def workload(random):
    """Prompts that share prefixes, repeat themselves, and sometimes are equal."""
    prefix = tokens(20, random.integers(3))[: random.choice([0, 5, 20])]
    return prefix + random.integers(0, 3, random.integers(1, 12)).tolist(), int(random.integers(1, 9))


@pytest.fixture(scope="module")
def narrow(model, odd_file, tmp_path_factory):
    """A model that says only tokens 0 to 3, of which 3 ends the text. So guesses are often right."""
    output = model.tensors["output.weight"].floats() * 0
    output[:4] = np.random.default_rng(0).standard_normal((4, 96)) * 0.15
    embedding, norm = model.tensors["token_embd.weight"].floats(), model.tensors["output_norm.weight"].floats()
    embedding[:, 0], output[:4, 0], output[3, 0] = 30, 2 / norm[0], 1.9 / norm[0]
    tensors = {"output.weight": output, "token_embd.weight": embedding}
    path = tmp_path_factory.mktemp("narrow") / "m.gguf"
    return wb.load(rewrite(odd_file, path, {"tokenizer.ggml.eos_token_id": 3}, tensors))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("share_prefixes", [False, True])
@pytest.mark.parametrize("draft", [None, "lookup"])
@pytest.mark.parametrize("which", ["model", "narrow"])
def test_each_request_gets_the_tokens_that_it_gets_alone(request, which, policy, share_prefixes, draft):
    model, random = request.getfixturevalue(which), np.random.default_rng(0)
    scheduler, reference = (
        wb.Scheduler(wb.Engine(model, context=90), policy, 11, share_prefixes=share_prefixes),
        wb.Engine(model),
    )
    requests = []
    for seed in range(30):
        requests.append(scheduler.submit(*workload(random), seed % 2, seed=seed, draft=draft))
        assert sum(rows for _, rows in scheduler.step()) <= 11
    scheduler.run()
    assert [r.tokens for r in requests] == [alone(reference, r, seed % 2, seed) for seed, r in enumerate(requests)]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("share_prefixes", [False, True])
@pytest.mark.parametrize("draft", [None, "lookup"])
def test_preempted_requests_get_the_tokens_that_they_get_alone(narrow, model, policy, share_prefixes, draft):
    preemptions = 0
    for own in (model, narrow):
        random = np.random.default_rng(2)
        engine = wb.Engine(own, context=56)
        scheduler = wb.Scheduler(engine, policy, 11, share_prefixes=share_prefixes, preempt=True)
        requests = [scheduler.submit(workload(random)[0], 24, seed % 2, seed=seed, draft=draft) for seed in range(24)]
        scheduler.run()
        scheduler.drop_prefixes()
        assert engine.cache.free == 56
        assert [r.tokens for r in requests] == [alone(engine, r, seed % 2, seed) for seed, r in enumerate(requests)]
        assert all(len(r.token_times) == len(r.tokens) for r in requests) and requests[0].preemptions == 0
        preemptions += sum(request.preemptions for request in requests)
    assert preemptions > 3 or policy == "one-at-a-time"  # there, only one request grows


@pytest.mark.parametrize(("preempt", "at_once"), [(False, 1), (True, 4)])
def test_with_preemption_a_request_starts_when_its_prompt_fits(model, preempt, at_once):
    scheduler = wb.Scheduler(wb.Engine(model, context=40), preempt=preempt)
    for seed in range(6):
        scheduler.submit(tokens(10, seed), 30)
    assert len(scheduler.step()) == at_once


def test_the_stream_gives_each_token_once_and_says_why_a_request_ended(narrow):
    scheduler = wb.Scheduler(wb.Engine(narrow, context=70), budget=8, preempt=True)
    requests = [scheduler.submit(tokens(9, seed), 6, 1.0, seed=seed) for seed in range(20)]
    scheduler.cancel(requests[-1])
    outputs = list(scheduler.stream())
    for request in requests[:-1]:
        own = [output for output in outputs if output.request is request]
        assert [token for output in own for token in output.tokens] == request.tokens
        assert "".join(output.text for output in own) == request.text
        reason = "length" if len(request.tokens) == 6 else "stop"
        assert [output.finish_reason for output in own] == [None] * (len(own) - 1) + [reason]
    assert {request.finish_reason for request in requests} == {"stop", "length", "abort"}


def test_the_stream_tells_of_a_request_that_is_cancelled_meanwhile(engine):
    scheduler = wb.Scheduler(engine)
    first, second = (scheduler.submit(tokens(4, seed), 5) for seed in range(2))
    reasons = {}
    for output in scheduler.stream():
        reasons[output.request] = output.finish_reason
        if len(first.tokens) == 2:
            scheduler.cancel(second)
    assert reasons == {first: "length", second: "abort"}


@pytest.mark.parametrize("preempt", [False, True])
@pytest.mark.parametrize("share_prefixes", [False, True])
def test_many_requests_with_cancellations_on_a_small_pool(narrow, share_prefixes, preempt):
    random, engine, reference = np.random.default_rng(1), wb.Engine(narrow, context=64), wb.Engine(narrow)
    scheduler, requests, cancelled = (
        wb.Scheduler(engine, budget=16, share_prefixes=share_prefixes, preempt=preempt),
        [],
        set(),
    )
    while len(requests) < 250:
        requests.append(scheduler.submit(*workload(random), draft=random.choice([None, "lookup"])))
        for _ in range(random.integers(6)):
            scheduler.step()
        if random.random() < 0.3 and (victim := random.choice(requests[-4:])).state in ("waiting", "running"):
            cancelled.add((victim, victim.state))
            scheduler.cancel(victim)
    scheduler.run()
    scheduler.drop_prefixes()
    assert engine.cache.free == 64 and {state for _, state in cancelled} == {"waiting", "running"}
    assert {r for r in requests if r.state != "done"} == {r for r, _ in cancelled}
    for request in requests:
        assert request.tokens == alone(reference, request)[: None if request.state == "done" else len(request.tokens)]


@pytest.mark.filterwarnings("ignore:CUDA graphs need a GPU")
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_mixed_steps_on_torch(model, cuda_graphs):
    engine, random = wb.Engine(model, "torch", 90, device="cpu", cuda_graphs=cuda_graphs), np.random.default_rng(0)
    scheduler = wb.Scheduler(engine, budget=11, share_prefixes=True)
    requests = [scheduler.submit(*workload(random), draft="lookup") for _ in range(12)]
    scheduler.run()
    assert [r.tokens for r in requests] == [alone(wb.Engine(model, "torch", device="cpu"), r) for r in requests]


@pytest.mark.parametrize(
    ("policy", "rows"),
    [("one-at-a-time", {"old": 1}), ("prefill-first", {"new": 8}), ("chunked", {"old": 1, "new": 7})],
)
def test_what_each_policy_does_when_a_prompt_arrives(engine, policy, rows):
    scheduler = wb.Scheduler(engine, policy, 8)
    names = {scheduler.submit([1, 2], 9): "old"}
    scheduler.step()
    names[scheduler.submit(tokens(30), 9)] = "new"
    assert {names[request]: count for request, count in scheduler.step()} == rows


def test_a_prefix_is_computed_and_stored_once(engine):
    arrivals = [Arrival(0.0, [*tokens(100), 510 + i], 2) for i in range(5)]
    trace = play(engine, arrivals, "chunked", 32, share_prefixes=True)
    assert sum(rows for rows, _ in trace.steps) == 100 + 5 * 2 and trace.most_cells <= 110


def test_the_prefix_that_was_used_longest_ago_is_evicted(model):
    scheduler = wb.Scheduler(wb.Engine(model, context=35), share_prefixes=True)

    def rows_for(name):
        scheduler.submit([name] * 10, 1)
        return scheduler.step()[0][1]

    assert [rows_for(name) for name in (1, 2, 3, 1, 4, 1, 3, 2)] == [10, 10, 10, 1, 10, 1, 1, 10]


def test_more_requests_than_sequences(model):
    scheduler = wb.Scheduler(wb.Engine(model, context=512), budget=512, share_prefixes=True)
    requests = [scheduler.submit([token], 1) for token in range(500)]
    scheduler.run()
    assert {request.state for request in requests} == {"done"}


def test_what_can_never_fit_is_refused_and_what_just_fits_is_served(engine):
    scheduler = wb.Scheduler(engine)
    with pytest.raises(wb.WorkbenchError, match="never fit: it may need 257 cells"):
        scheduler.submit(tokens(250), 8)
    first, second = (scheduler.submit(tokens(250), 7) for _ in range(2))
    scheduler.step()
    assert (first.state, second.state) == ("running", "waiting")
    with pytest.raises(wb.WorkbenchError, match="empty cache"):
        wb.Scheduler(engine)
    scheduler.run()
    assert first.text == second.text and len(first.tokens) == 7


@pytest.mark.parametrize(
    "policy",
    [
        lambda r, b: None,
        lambda r, b: [],
        lambda r, b: [(r[0], 9)],
        lambda r, b: [(r[0], 1)] * 2,
        lambda r, b: [("x", 1)],
        lambda r, b: [(r[0], 1.5)],
    ],
)
def test_a_faulty_policy_is_named_and_changes_nothing(engine, policy):
    scheduler = wb.Scheduler(engine, policy, 8)
    request = scheduler.submit(tokens(20))
    with pytest.raises(wb.WorkbenchError, match=r"policy|rows"):
        scheduler.step()
    assert request.pending == 20 and engine.cache.free == 256


def test_metrics_by_hand():
    trace = Trace([Arrival(1.0, [], 0), Arrival(2.0, [], 0)], [Span(1, 0, 5.0, "")], tokens=[[0] * 3, [0] * 2])
    trace.token_times = {0: [2.0, 2.5, 4.5], 1: [4.0, 5.0]}
    metrics = {name: value for (name, _), value in trace.metrics().items()}
    assert [metrics[name] for name in ("throughput", "first token, median", "gap, median", "gap, worst")] == [
        1.25,
        1500,
        1000,
        2000,
    ]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("keep", [None, 3])
@pytest.mark.filterwarnings("ignore:Generation stopped")
def test_speculation_changes_neither_tokens_nor_cache(narrow, temperature, keep):
    checks = []
    for seed in range(30):
        prompt, engines = tokens(14, seed, 3), [wb.Engine(narrow, context=24) for _ in range(2)]
        plain, fast = (
            wb.Generation(e, prompt, wb.SamplingParams(20, temperature, seed=seed, draft=d), keep=keep)
            for e, d in zip(engines, [None, "lookup"], strict=True)
        )
        assert list(plain) == list(fast) and engines[0].length() == engines[1].length()
        checks += fast.checks
    assert any(right for _, right in checks) and any(right < guessed for guessed, right in checks)


@pytest.mark.slow
def test_copying_on_the_real_model_takes_few_steps():
    engine = wb.Engine(wb.load(weight_type="q8_0"))
    text = "The ferry left the harbour at dawn, and by the time the fog had lifted, nobody could see the shore."
    generation = wb.Generation(engine, f"{text}\n{text}\nThe ferry", wb.SamplingParams(16, draft="lookup"))
    made = list(generation)
    assert "harbour at dawn" in engine.model.tokenizer.decode(made) and len(generation.checks) <= 4


def test_a_request_that_must_wait_evicts_nothing(model):
    scheduler = wb.Scheduler(wb.Engine(model, context=40), share_prefixes=True)
    scheduler.submit([1] * 10, 1)
    scheduler.run()
    scheduler.submit([2] * 20, 5)
    late = scheduler.submit([3] * 30, 1)
    scheduler.step()
    assert late.state == "waiting" and scheduler._prefixes.longest_kept(np.ones(10, np.int32))[1] == 10


def test_after_non_finite_logits_the_other_requests_go_on(engine, model):
    scheduler = wb.Scheduler(engine)
    broken, healthy = scheduler.submit([1, 2], 9, 1.0), scheduler.submit([3, 4], 9)
    scheduler.step()
    engine._backend.stores[0].numbers[:, :, :, engine.cache.of(broken.seq)] = np.nan
    with pytest.warns(UserWarning, match="A request failed.*NaN"):
        scheduler.run()
    assert (broken.state, broken.finish_reason, len(broken.tokens)) == ("done", "error", 1)
    assert "NaN" in str(broken.error) and engine.cache.free == engine.context
    assert healthy.tokens == alone(wb.Engine(model), healthy)


def test_a_stream_that_is_left_and_taken_up_again_loses_nothing(engine):
    scheduler = wb.Scheduler(engine)
    requests = [scheduler.submit(tokens(4, seed), count) for seed, count in enumerate((4, 1))]
    outputs = [next(scheduler.stream()), *scheduler.stream()]
    assert [[t for o in outputs if o.request is r for t in o.tokens] for r in requests] == [r.tokens for r in requests]


def test_a_stream_that_has_ended_holds_on_to_no_later_request(engine):
    scheduler = wb.Scheduler(engine)
    scheduler.submit([1], 2)
    list(scheduler.stream())
    request = weakref.ref(scheduler.submit([2], 2))
    scheduler.run()
    gc.collect()
    assert request() is None and not list(scheduler.stream())
