"""The sampler against transformers' logits processors, and its twin on the device against the sampler."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers

import workbench as wb
from tests.support import tokens
from workbench.backends.protocol import NON_FINITE, best_tokens
from workbench.backends.torch.sampling import chosen_tokens
from workbench.engine import sampler
from workbench.engine.sequence import Sequence


def sequence_with(prompt, answer, **options):
    sequence = Sequence(prompt, wb.SamplingParams(100, **options), model=None)
    sequence.extend_answer(answer)
    return sequence


def test_all_options_together_give_transformers_distribution():
    random = np.random.default_rng(0)
    for _ in range(200):
        logits = 3 * random.standard_normal(300, np.float32)
        prompt, answer, drafted = (random.integers(300, size=size).tolist() for size in (30, 20, 3))
        penalty, temperature, top_k, top_p, min_p = (
            random.choice(values).item()
            for values in ([1, 0.7, 1.8], [0.3, 1, 2.5], [0, 1, 12, 999], [1, 0.2, 0.9], [0, 0.02, 0.4])
        )
        theirs = [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or 300),
            *[transformers.TopPLogitsWarper(top_p)] * (top_p < 1),
            transformers.MinPLogitsWarper(min_p),
        ]
        scores = torch.tensor(logits)[None]
        for processor in theirs:
            scores = processor(torch.tensor([prompt + answer + drafted]), scores)
        options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        sequence = sequence_with(prompt, answer, repetition_penalty=penalty, **options)
        ours = sampler.probabilities(sampler.processed(logits, sequence, drafted), sequence.params)
        assert np.array_equal(ours > 0, scores[0].isfinite())
        np.testing.assert_allclose(ours, scores[0].double().softmax(0), rtol=1e-4)


def test_presence_and_frequency_count_the_answer_alone():
    logits = np.linspace(-1, 1, 8, dtype=np.float32)
    sequence = sequence_with([0, 1], [1, 2, 2], presence_penalty=0.5, frequency_penalty=0.25)
    lowered = logits - sampler.processed(logits, sequence, [2, 3])
    np.testing.assert_allclose(lowered, [0, 0.75, 1.25, 0.75, 0, 0, 0, 0], atol=1e-6)
    assert sequence.answer_counts == Counter({1: 1, 2: 2})


def test_among_equal_logits_the_lower_ids_are_kept():
    logits = np.array([0, 1, 1, 1, 2], np.float32)
    assert np.flatnonzero(sampler.probabilities(logits, wb.SamplingParams(1, 1e30, top_k=3))).tolist() == [1, 2, 4]


def test_a_seed_gives_numpys_own_stream_and_each_purpose_another():
    sequence = sequence_with([0], [], seed=7)
    assert [sequence.uniform(ahead) for ahead in range(5)] == np.random.default_rng(7).random(5).tolist()
    assert len({sequence.uniform(ahead, purpose) for ahead in range(5) for purpose in range(3)}) == 15


def on_device(logits, params, uniforms):
    draws = torch.tensor([sampler.device_draw(params, len(logits), u) for u in uniforms], dtype=torch.float64)
    return chosen_tokens(torch.from_numpy(logits).expand(len(draws), -1), draws.view(torch.int64)).tolist()


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (0, 0, 1, 0),
        (1e-30, 0, 1, 0),
        (1, 0, 1, 0),
        (0.6, 7, 1, 0),
        (1.4, 0, 0.7, 0),
        (1, 9, 0.5, 0),
        (1, 10**6, 1, 0),
        (1, 0, 1e-9, 0),
        (2, 0, 1, 0.2),
        (2, 20, 0.9, 0.3),
    ],
)
def test_the_device_draws_the_hosts_token(temperature, top_k, top_p, min_p, ties):
    logits = 2 * np.random.default_rng(0).standard_normal(60, np.float32)
    logits = logits.round() if ties else logits
    params = wb.SamplingParams(1, temperature, top_k, top_p, min_p=min_p)
    uniforms = [0, *np.random.default_rng(1).random(300), 1 - 1e-12]
    assert on_device(logits, params, uniforms) == [sampler.sample(logits, params, u) for u in uniforms]


@pytest.mark.parametrize("place", [0, 50, 99])
@pytest.mark.parametrize("spoiled", [np.nan, np.inf, -np.inf])
def test_only_a_row_with_a_spoiled_logit_has_no_best_token(spoiled, place):
    padded = np.full((3, 110), np.nan, np.float32)
    logits = padded[:, :100]
    logits[:] = np.random.default_rng(0).normal(size=logits.shape)
    logits[0, [7, 8]] = 9  # of two equal logits, the first wins
    logits[1, place] = spoiled
    assert best_tokens(logits).tolist() == [7, NON_FINITE, logits[2].argmax()]


@pytest.mark.parametrize("spoiled", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_an_error_on_both(spoiled):
    logits = np.array([1, spoiled, 2], np.float32)
    assert on_device(logits, wb.SamplingParams(1, 1.0, top_p=0.5), [0.3]) == [NON_FINITE]
    with pytest.raises(wb.WorkbenchError, match="NaN"):
        sampler.processed(logits, sequence_with([0], []), [])


def test_on_torch_only_tokens_come_down_and_company_changes_no_text(model):
    engine = wb.Engine(model, "torch", device="cpu")
    run = engine._backend.run
    answers = []
    engine._backend.run = lambda *arguments: answers.append(run(*arguments)) or answers[-1]
    prompt = tokens(6) * 4
    settings = [{"temperature": 0.0}, {"temperature": 0.05, "seed": 1}, {"temperature": 1.0, "top_k": 4, "seed": 2}]
    alone = [list(wb.Generation(engine, prompt, wb.SamplingParams(30, **own))) for own in settings]
    guessing = [wb.Generation(engine, prompt, wb.SamplingParams(30, draft="lookup", **own)) for own in settings]
    assert list(map(list, guessing)) == alone
    assert any(guessed > right for own in guessing[1:] for guessed, right in own.checks)
    engine.reset()
    scheduler = wb.Scheduler(engine, budget=16)
    requests = [scheduler.submit(prompt, 30, **own) for own in settings]
    scheduler.run()
    assert [request.tokens for request in requests] == alone
    assert all(answer.ndim == 1 or not len(answer) for answer in answers)
