"""A draft model changes the speed, and neither the greedy text nor the distribution."""

import gc
import weakref
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chisquare

import workbench as wb
from tests.conftest import ODD
from tests.support import random_model, rewrite, tokens
from workbench.cli import main
from workbench.engine import sampler, speculation
from workbench.engine.speculation import accept_or_resample, draft_engine, next_logits

PROMPT = tokens(9)


@pytest.fixture(scope="module")
def draft(model, odd_file, tmp_path_factory):
    """The model with noise in its output matrix, so that some guesses are right and some are not."""
    output = model.tensors["output.weight"].floats()
    noisy = output + np.random.default_rng(0).normal(0, 0.3 * output.std(), output.shape).astype(np.float32)
    return wb.load(rewrite(odd_file, tmp_path_factory.mktemp("draft") / "m.gguf", tensors={"output.weight": noisy}))


def generated(engine, prompt=PROMPT, count=30, temperature=0.0, keep=None, **params):
    generation = wb.Generation(engine, prompt, wb.SamplingParams(count, temperature, **params), keep=keep)
    list(generation)
    return generation


@pytest.mark.parametrize("backend", ["numba", "torch", "reference"])
@pytest.mark.parametrize("guesses", [None, 1, 7])
def test_greedy_text_is_unchanged(model, draft, backend, guesses):
    engine = wb.Engine(model, backend, device="cpu")
    drafted = generated(engine, draft=draft, guesses=guesses)
    made, right = np.array(drafted.checks).T
    assert drafted.tokens == generated(engine).tokens
    assert made.max() == (guesses or 3) and 0 < right.sum() < made.sum()


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_that_drafts_for_itself_is_always_right(engine, model, temperature):
    assert generated(engine, count=13, temperature=temperature, seed=0, draft=model).checks == [(3, 3)] * 3


def test_the_draft_follows_a_rollover(model, draft):
    engine = wb.Engine(model, context=24)
    assert generated(engine, count=70, keep=2, draft=draft).tokens == generated(engine, count=70, keep=2).tokens


SAMPLING = {"top_k": 3, "top_p": 0.95}


def chance_of_such_counts(engine, draft, trials):
    """Of the three tokens after the first, against their exact probabilities: a chi-squared test's p-value."""
    params = wb.SamplingParams(4, 0.6, **SAMPLING)
    exact = {(): 1.0}
    for _ in range(4):
        longer = {}
        for text, chance in exact.items():
            engine.reset()
            probabilities = sampler.probabilities(engine.prefill(PROMPT + list(text)), params)
            for token in np.flatnonzero(probabilities):
                longer[*text, int(token)] = chance * probabilities[token]
        exact = longer
    texts = (generated(engine, PROMPT, 4, 0.6, seed=seed, draft=draft, guesses=1, **SAMPLING) for seed in range(trials))
    counts = Counter(tuple(own.tokens) for own in texts)
    if counts.keys() - exact.keys():
        return 0
    return chisquare([counts[text] for text in exact], [trials * chance for chance in exact.values()]).pvalue


@pytest.mark.slow
def test_the_drafted_distribution_is_the_plain_one(engine, draft):
    assert chance_of_such_counts(engine, None, 1000) > 0.01 and chance_of_such_counts(engine, draft, 2000) > 0.01


def resample_from_p(p, q, guessed, coin, uniform):
    """The usual slip: it forgets to take q away."""
    return guessed if coin * q[guessed] < p[guessed] else sampler.draw(p, uniform)


def keep_whatever_is_possible(p, q, guessed, coin, uniform):
    return guessed if p[guessed] else sampler.draw(p, uniform)


@pytest.mark.parametrize("rule", [resample_from_p, keep_whatever_is_possible])
@pytest.mark.slow
def test_a_wrong_rule_fails_that_test(engine, draft, monkeypatch, rule):
    monkeypatch.setattr(speculation, "accept_or_resample", rule)
    assert chance_of_such_counts(engine, draft, 2000) < 1e-4


def test_a_guess_is_kept_as_often_as_the_two_distributions_overlap():
    random = np.random.default_rng(0)
    p, q = np.array([0.5, 0.3, 0.2, 0]), np.array([0.1, 0.4, 0.2, 0.3])
    kept = [accept_or_resample(p, q, guess, *random.random(2)) == guess for guess in random.choice(4, 5000, p=q)]
    assert np.mean(kept) == pytest.approx(0.6, abs=0.02)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize(("share_prefixes", "preempt"), [(False, False), (True, False), (True, True)])
def test_in_a_scheduler_each_request_gets_what_it_gets_alone(model, draft, backend, share_prefixes, preempt):
    engine = wb.Engine(model, backend, 70, device="cpu")
    scheduler = wb.Scheduler(engine, budget=9, share_prefixes=share_prefixes, preempt=preempt)
    settings = [
        {"temperature": s % 2, "seed": s, "draft": [draft, draft, None, model, "lookup"][s % 5]} for s in range(12)
    ]
    requests = [scheduler.submit(tokens(24) + tokens(3, own["seed"] + 1), 14, **own) for own in settings]
    scheduler.run()
    scheduler.drop_prefixes()
    assert engine.cache.free == 70 and any(request.preemptions for request in requests) == preempt
    assert sum(right for request in requests[:2] for _, right in request.checks) > 0
    for request, own in zip(requests, settings, strict=True):
        assert request.tokens == generated(engine, request.prompt, 14, **own).tokens


def test_tables_that_differ_only_in_padding_go_together(model, odd_file, tmp_path):
    keys = {"tokens": [*model.tokenizer._spellings, "[PAD]"], "token_type": [*model.tokenizer._types, 5]}
    tables = {
        name: np.pad(model.tensors[name].floats(), ((0, 1), (0, 0))) for name in ("token_embd.weight", "output.weight")
    }
    padded = wb.load(
        rewrite(odd_file, tmp_path / "m.gguf", {f"tokenizer.ggml.{k}": v for k, v in keys.items()}, tables)
    )
    for large, small in ((model, padded), (padded, model)):
        checks = generated(wb.Engine(large), temperature=0.5, seed=0, draft=small).checks
        assert sum(right for _, right in checks) > 15


def test_another_vocabulary_is_refused_before_any_step(engine, odd_file, tmp_path_factory, tmp_path):
    shorter = random_model(tmp_path_factory, replace(ODD, vocab_size=500))
    spellings = engine.model.tokenizer._spellings
    swapped = rewrite(odd_file, tmp_path / "m.gguf", {"tokenizer.ggml.tokens": spellings[1::-1] + spellings[2:]})
    for other, token in ((shorter, 500), (wb.load(swapped), 0)):
        for start in (engine.generate, wb.Scheduler(engine).submit):
            with pytest.raises(wb.WorkbenchError, match=f"vocabularies differ, from token {token} on"):
                start(PROMPT, draft=other)
    assert engine.steps == 0


def test_the_command_takes_a_draft_model(odd_file, draft, capsys):
    texts = []
    for flags in ([], ["--draft", str(draft.path), "--guesses", "2"]):
        assert main(["generate", "-m", str(odd_file), "-p", "hello", "-n", "12", *flags]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] and texts[0].strip()


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_draft_reads_a_shared_prefix_once_however_tight_the_cache(model, draft, monkeypatch, temperature):
    engine = wb.Engine(model, context=300 + 4 * 21)
    drafter = draft_engine(engine, draft)
    rows = []
    monkeypatch.setattr(drafter, "step", lambda step, run=drafter.step: rows.append(len(step.tokens)) or run(step))
    scheduler = wb.Scheduler(engine, share_prefixes=True)
    for last in range(12):
        scheduler.submit([*tokens(300), last], 20, temperature, seed=last, draft=draft, answer_tokens=20)
    scheduler.run()
    assert 300 < sum(rows) < 300 + 12 * 20 * 4


def test_sequences_that_the_draft_cannot_hold_together_take_turns(model, draft):
    engine = wb.Engine(model, context=40)
    texts = {seq: tokens(30, seq) for seq in range(3)}
    for seq, logits in enumerate(next_logits(engine, draft_engine(engine, draft), texts)):
        assert np.array_equal(logits, wb.Engine(draft).prefill(texts[seq]))


def test_a_draft_that_was_replaced_is_freed(engine, draft):
    first = generated(engine, draft=wb.load(draft.path))
    drafter = weakref.ref(draft_engine(engine, first.params.draft))
    generated(engine, draft=draft)
    gc.collect()
    assert drafter() is None


@pytest.mark.parametrize(("flags", "cause"), [(["--guesses", "3"], "needs a draft"), (["--draft", "lokup"], "lookup")])
def test_a_slip_in_the_flags_is_named(odd_file, capsys, flags, cause):
    assert main(["generate", "-m", str(odd_file), "-p", "hello", *flags]) != 0
    assert cause in capsys.readouterr().err
