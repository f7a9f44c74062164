from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests.support import rewrite, tokens
from workbench.engine.sampler import sample

LOGITS = np.log(np.array([0.1, 0.4, 0.2, 0.3], np.float32))


def generated(engine, prompt, count=6, **options):
    return list(wb.Generation(engine, prompt, wb.SamplingParams(count), **options))


def test_greedy_text_is_prefill_then_decode(engine):
    ids = [int(engine.prefill(engine.model.tokenizer.encode("Hello")).argmax())]
    while len(ids) < 8:
        ids.append(int(engine.decode(ids[-1]).argmax()))
    assert "".join(engine.generate("Hello", max_tokens=8)) == engine.model.tokenizer.decode(ids)


def test_sampling_follows_its_seed(engine):
    a, b, c = ("".join(engine.generate("Hello", 20, 1.0, seed=seed)) for seed in (1, 1, 2))
    assert a == b != c


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3}, [0, 4, 2, 3]),
        ({"temperature": 1, "top_k": 99}, [1, 4, 2, 3]),
        ({"temperature": 1, "top_p": 0.5}, [0, 4, 0, 3]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"temperature": 1, "min_p": 0.6}, [0, 4, 0, 3]),
        ({"temperature": 0.5, "min_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_draws_have_the_right_frequencies(options, weights):
    params = wb.SamplingParams(**options)
    random = np.random.default_rng(0)
    shares = np.bincount([sample(LOGITS, params, random.random()) for _ in range(3000)], minlength=4) / 3000
    assert np.array_equal(shares > 0, np.array(weights) > 0)
    assert np.abs(shares - np.array(weights) / sum(weights)).max() < 0.03


@pytest.mark.parametrize("weight_type", [None, "q8_0"])
@pytest.mark.parametrize("name", ["attn_norm", "attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_down"])
def test_a_nan_among_the_weights_is_an_error(model, odd_file, tmp_path, name, weight_type):
    values = model.tensors[f"blk.0.{name}.weight"].floats()
    values.flat[5] = np.nan
    broken = wb.load(rewrite(odd_file, tmp_path / "m.gguf", tensors={f"blk.0.{name}.weight": values}), weight_type)
    with np.errstate(invalid="ignore"), pytest.raises(wb.WorkbenchError, match="NaN"):
        list(wb.Engine(broken).generate("Hello", temperature=float(name == "attn_q")))


@pytest.mark.parametrize(
    ("prompt", "rows"), [(tokens(20), 1), (tokens(20)[:9], 1), ([*tokens(20)[:12], 1, 2, 3], 3), ([1, 2], 2)]
)
def test_reuse_computes_only_what_is_new(engine, model, monkeypatch, prompt, rows):
    generated(engine, tokens(20))
    steps, step = [], engine.prepare
    monkeypatch.setattr(engine, "prepare", lambda own: steps.append(own) or step(own))
    fresh = wb.Engine(model)
    assert generated(engine, prompt, reuse=True) == generated(fresh, prompt)
    assert list(steps[0].positions) == list(range(len(prompt) - rows, len(prompt)))
    assert np.array_equal(engine.decode(1), fresh.decode(1))


def test_reuse_after_an_interrupt(engine, model, monkeypatch):
    run = engine._backend.run

    def interrupt_third_step(forward, batch, *options):
        if batch.positions[0] == 8:
            raise KeyboardInterrupt
        return run(forward, batch, *options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine._backend, "run", interrupt_third_step)
        generated(engine, tokens(20), batch_size=4)
    assert engine.length() == 8
    assert generated(engine, tokens(20), reuse=True) == generated(wb.Engine(model), tokens(20))


def test_a_generation_left_halfway_blocks_nobody(engine):
    expected, halfway = generated(engine, [1, 2]), engine.generate("Hello")
    next(halfway)
    with ThreadPoolExecutor(1) as other:
        assert other.submit(generated, engine, [1, 2]).result(timeout=60) == expected
    with pytest.raises(wb.WorkbenchError, match="changed while it was generating"):
        next(halfway)


def test_generations_on_two_sequences_take_turns(engine):
    expected = [generated(engine, tokens(5, seq)) for seq in (1, 2)]
    pairs = zip(*(wb.Generation(engine, tokens(5, seq), wb.SamplingParams(6), seq=seq) for seq in (1, 2)), strict=True)
    assert [list(own) for own in zip(*pairs, strict=True)] == expected


def test_a_full_context_ends_generation_aloud(engine):
    with pytest.warns(UserWarning, match="full"):
        assert len(generated(engine, tokens(256))) == 1


@pytest.mark.parametrize("role", ["eos", "eot"])
def test_an_end_token_ends_generation(engine, odd_file, tmp_path, role):
    free = generated(engine, [1, 2])
    ending = rewrite(odd_file, tmp_path / "m.gguf", {f"tokenizer.ggml.{role}_token_id": free[3]})
    assert generated(wb.Engine(wb.load(ending, "f16")), [1, 2]) == free[: free.index(free[3])]
