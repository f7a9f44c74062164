"""A reader's own function in the fast engines. A fusion must never skip it."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import workbench as wb
from tests.conftest import ODD
from tests.support import all_logits, random_model, tokens
from workbench import lab

CONFIGS = {
    "qwen2": replace(ODD, architecture="qwen2"),
    "gemma3": replace(ODD, architecture="gemma3", window=5, global_layers=(1,), local_rope_base=100.0),
    "experts": replace(ODD, architecture="qwen3moe", experts=4, experts_used=2),
}
CASES = [
    *((family, name) for family in CONFIGS for name in ("matmul", "norm", "rope", "attention")),
    ("qwen2", "swiglu"),
    ("gemma3", "geglu"),
    ("experts", "swiglu"),
    ("experts", "route"),
]
CALLS = {("qwen2", "matmul"): 9, ("qwen2", "norm"): 5, ("gemma3", "norm"): 13, ("experts", "norm"): 9}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: random_model(tmp_path_factory, config) for name, config in CONFIGS.items()}


def scaled(name, factor, seen):
    def mine(*arguments):
        seen.append(type(arguments[0]))
        result = factor * getattr(wb.Reference, name)(*(np.asarray(a) if np.ndim(a) else a for a in arguments))
        arguments[0][:] = 0  # it is the function's own to spoil
        return torch.from_numpy(result) if torch.is_tensor(arguments[0]) else result

    return mine


def prefill_and_decode(engine):
    return np.vstack([all_logits(engine, tokens(12)), engine.decode(1), engine.decode(2)])


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize(("family", "name"), CASES)
def test_every_call_goes_to_the_override(models, monkeypatch, backend, family, name):
    model = models[family]
    plain = prefill_and_decode(wb.Engine(model, "reference"))
    seen = []
    factors = (1, -0.8)  # a norm after the operation would undo a mere scale
    options = {"device": "cpu", "kv_type": "f32"}
    same, changed = (
        prefill_and_decode(wb.Engine(model, backend, overrides={name: scaled(name, factor, seen)}, **options))
        for factor in factors
    )
    monkeypatch.setattr(f"workbench.backends.reference.{name}", lambda *a: factors[1] * getattr(wb.Reference, name)(*a))
    expected = prefill_and_decode(wb.Engine(model, "reference"))
    tolerance = 1e-4 * np.ptp(plain)
    assert np.abs(same - plain).max() < tolerance and np.abs(changed - expected).max() < tolerance
    assert np.abs(expected - plain).max() > 10 * tolerance
    assert set(seen) == {torch.Tensor if backend == "torch" else np.ndarray}
    if (family, name) in CALLS:
        assert len(seen) == 2 * 3 * CALLS[family, name]


def test_the_rest_stays_in_the_backends_own_kernels(odd_file):
    model = wb.load(odd_file, "q8_0")
    engine = wb.Engine(model, overrides={"swiglu": wb.Reference.swiglu})
    with engine.trace() as events:
        logits = prefill_and_decode(engine)
    plain = prefill_and_decode(wb.Engine(model))
    assert np.abs(logits - plain).max() < 0.01 * np.ptp(plain) and not model.is_packed(("float32", "numpy"))
    assert Counter(event.name for event in events)["swiglu_matmul_add"] == 3 * model.config.layers
    assert lab.conditions(engine)["overrides"] == "swiglu" and "own swiglu" in repr(engine)


@pytest.mark.parametrize("backend", ["numba", "torch", "reference"])
def test_attention_gets_the_layer_and_the_positions_if_it_names_them(models, backend):
    seen = []

    def attention(q, k, v, visible, scale, *, layer, positions):
        seen.append((layer, positions.tolist()))
        assert len(positions) == len(k) == visible.shape[1]
        return q

    engine = wb.Engine(models["gemma3"], backend, device="cpu", overrides={"attention": attention})
    engine.prefill(tokens(9))
    engine.cache.seq_rm(0, 2, 7)
    seen.clear()
    engine.step(wb.Step([1, 2, 3], [9, 0, 10], [0, 1, 0], [True] * 3))
    assert seen == [(0, [0, 1, 7, 8, 9, 10]), (0, [0]), (1, [0, 1, 7, 8, 9, 10]), (1, [0])]
    only_layer = {"attention": lambda q, *others, layer=None: seen.append(layer) or q}
    wb.Engine(models["gemma3"], backend, device="cpu", overrides=only_layer).decode(1)
    assert seen[-2:] == [0, 1]


@pytest.mark.parametrize("backend", ["numba", "torch", "reference"])
def test_a_shift_rotates_keys_with_the_readers_rope(tmp_path_factory, backend):
    def twice_as_fast(x, positions, frequencies):
        return wb.Reference.rope(np.asarray(x), 2 * np.asarray(positions), np.asarray(frequencies))

    model = random_model(tmp_path_factory, replace(ODD, layers=1))
    shifted, fresh = (wb.Engine(model, backend, device="cpu", overrides={"rope": twice_as_fast}) for _ in range(2))
    shifted.prefill(tokens(20))
    shifted.cache.seq_add(0, 0, -1, -8)
    assert np.abs(shifted.decode(1) - fresh.prefill([*tokens(20)[8:], 1])).max() < 0.01


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_inspect_and_perplexity_use_the_override(model, backend):
    def first_cell_only(q, k, v, visible, scale, layer):
        return v[[0] * len(q)][:, np.arange(q.shape[1]) * v.shape[1] // q.shape[1]]

    engine = wb.Engine(model, backend, device="cpu", overrides={"attention": first_cell_only})
    assert (engine.inspect(tokens(5)).attention[-1][:, :, 0] == 1).all()
    assert abs(wb.perplexity(engine, tokens(30)) / wb.perplexity(wb.Engine(model), tokens(30)) - 1) > 1e-3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"overrides": {"geglu": np.add}}, "For this model.*swiglu"),
        ({"overrides": {"route": np.add}}, "For this model"),
        ({"overrides": {"swiglu": 3}}, "must be a function"),
        ({"overrides": [np.add]}, "must be a dict"),
        ({"overrides": {"swiglu": np.add}, "backend": "torch", "cuda_graphs": True}, "CUDA graph"),
        ({"overrides": {"swiglu": lambda gate, up: None}}, r"shape \(1, 160\), but it returned None"),
    ],
)
def test_a_slip_is_named(model, options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.Engine(model, **options).decode(1)


def test_an_override_that_edits_the_cache_is_refused(model):
    def evicting(gate, up):
        engine.cache.seq_rm(0, 0, 1)
        return up

    engine = wb.Engine(model, overrides={"swiglu": evicting})
    engine.prefill([1, 2, 3])
    with pytest.raises(wb.WorkbenchError, match="between steps"):
        engine.decode(4)
    assert engine.cache.tokens[engine.cache.of(0)].tolist() == [2, 3]
