"""The 8-bit KV cache. `test_cache.py` runs the sequence operations on it."""

import numpy as np
import pytest
import scipy.linalg

import workbench as wb
from tests.support import all_logits, tokens
from workbench.model.kv_rounding import decode, encode, hadamard
from workbench.sources.synth import SHAPES


@pytest.mark.parametrize(("size", "span"), [(2, 2), (24, 8), (64, 64), (96, 32), (128, 128)])
def test_the_hadamard_transform_matches_scipys(size, span):
    heads = np.random.default_rng(0).standard_normal((5, 3, size), np.float32)
    expected = heads.reshape(-1, span) @ scipy.linalg.hadamard(span) / np.sqrt(span)
    np.testing.assert_allclose(hadamard(heads), expected.reshape(heads.shape), atol=1e-5)


def test_one_large_value_does_not_cost_the_others_their_precision():
    heads = np.random.default_rng(0).standard_normal((100, 64), np.float32)
    heads[:, 3] = 100
    without_transform = 100 / 127 / np.sqrt(12)  # the error of rounding to steps of 100 / 127
    assert (decode(*encode(heads, "q8_0")) - heads)[:, :32].std() < without_transform / 4


@pytest.mark.parametrize("kv_type", ["f32", "f16", "q8_0"])
def test_each_type_matches_the_reference_and_takes_the_bytes_that_it_claims(model, kv_type):
    engine = wb.Engine(model, context=90, kv_type=kv_type.upper())
    got = all_logits(engine, tokens(90))
    expected = all_logits(wb.Engine(model, "reference", kv_type=kv_type), tokens(90))
    assert np.abs(got - expected).max() < 2e-3 * np.ptp(expected)
    store = engine._backend.stores[0]
    assert store.numbers.nbytes + store.scales.nbytes == 90 * model.config.kv_bytes_per_token(kv_type)
    assert engine.kv_type == engine.scratch_for(5).kv_type == kv_type


def test_q8_0_takes_8_and_a_half_bits():
    config = SHAPES["smollm2-135m"]
    assert config.kv_bytes_per_token("q8_0") == config.kv_bytes_per_token("f16") * 34 // 64


def test_inspect_shows_keys_as_the_model_made_them(model):
    exact, rounded = (wb.Engine(model, kv_type=kind).inspect(tokens(20)) for kind in ("f32", "q8_0"))
    for name in ("keys", "values"):
        assert 0 < np.abs(getattr(rounded, name)[0] - getattr(exact, name)[0]).max() < 0.04


def test_nan_reaches_the_logits(model):
    engine = wb.Engine(model, kv_type="q8_0")
    engine.prefill(tokens(5))
    assert np.isnan(decode(*encode(np.full((1, 24), np.nan, np.float32), "q8_0"))).all()
    engine._backend.stores[0].scales[0, 0, 0, engine.cache.of(0)[2]] = np.nan
    with pytest.raises(wb.WorkbenchError, match="NaN"):
        engine.decode(1, greedy=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_type": "q4_0"}, "kv_type.*f16, q8_0"),
        ({"kv_type": 8}, "kv_type"),
    ],
)
def test_a_type_that_cannot_be_had_is_refused(model, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.Engine(model, **options)
