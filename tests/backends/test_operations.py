"""Each operation of the fast backends alone, and in combinations that the forward pass never makes, against the
reference backend."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

import workbench as wb
from tests.conftest import ODD
from tests.support import all_logits, random_model, rewrite, tokens
from workbench.model.layers import Attention
from workbench.model.rope import Rope

CONFIG = replace(ODD, architecture="qwen3", width=104)
Q_WIDTH = CONFIG.heads * CONFIG.head_size
QKV_WIDTH = Q_WIDTH + 2 * CONFIG.kv_heads * CONFIG.head_size
ROWS = 70


def stored_and_attended(ops, layer, x):
    qkv = x(QKV_WIDTH)
    ops.store_kv(1, qkv)
    return ops.attend(1, qkv)


def an_input_outlives_its_uses(ops, layer, x):
    first = x(CONFIG.width)
    qkv = ops.matmul(first, layer.qkv)
    ops.matmul_add(x(Q_WIDTH), layer.attn_out, first)
    ops.matmul(x(CONFIG.width), layer.qkv)
    ops.rope(1, ops.norm_heads(1, qkv, layer.qk_norm))
    return ops.add(qkv, ops.matmul(first, layer.qkv))


def after_nan_of_another_step(ops, layer, x):
    spoiled = ops.from_numpy(np.full((ROWS, Q_WIDTH), np.nan, np.float32))
    products = [ops.matmul(spoiled, layer.attn_out) for _ in range(4)]
    products.clear()
    return ops.norm(x(CONFIG.width), layer.attn_norm)


CASES = {
    "norm": lambda ops, layer, x: ops.norm(x(CONFIG.width), layer.attn_norm),
    "matmul": lambda ops, layer, x: ops.matmul(x(CONFIG.width), layer.qkv),
    "add": lambda ops, layer, x: ops.add(x(CONFIG.width), x(CONFIG.width), 0.3),
    "norm_heads": lambda ops, layer, x: ops.norm_heads(1, x(QKV_WIDTH), layer.qk_norm),
    "rope": lambda ops, layer, x: ops.rope(1, x(QKV_WIDTH)),
    "store_kv and attend": stored_and_attended,
    "swiglu": lambda ops, layer, x: ops.swiglu(x(2 * CONFIG.ffn_width)),
    "wanted_rows": lambda ops, layer, x: ops.wanted_rows(x(CONFIG.width)),
    "norm_matmul": lambda ops, layer, x: ops.norm_matmul(x(CONFIG.width), layer.ffn_norm, layer.gate_up),
    "matmul_add": lambda ops, layer, x: ops.matmul_add(x(Q_WIDTH), layer.attn_out, x(CONFIG.width)),
    "swiglu_matmul_add": lambda ops, layer, x: ops.swiglu_matmul_add(
        x(2 * CONFIG.ffn_width), layer.down, x(CONFIG.width)
    ),
    "a norm as the residual": lambda ops, layer, x: ops.matmul_add(
        x(Q_WIDTH), layer.attn_out, ops.norm(x(CONFIG.width), layer.attn_norm)
    ),
    "a norm of a norm": lambda ops, layer, x: ops.norm(ops.norm(x(CONFIG.width), layer.attn_norm), layer.ffn_norm),
    "two products of one width": lambda ops, layer, x: ops.add(
        ops.matmul(x(CONFIG.width), layer.qkv), ops.matmul(x(CONFIG.width), layer.qkv)
    ),
    "an input outlives its uses": an_input_outlives_its_uses,
    "stale NaN past a row's end": after_nan_of_another_step,
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return random_model(tmp_path_factory, CONFIG)


def result(model, backend, case):
    """Of a step with two sequences, one of which starts far from position 0."""
    engine = wb.Engine(model, backend, device="cpu")
    seqs = np.arange(ROWS) % 7 // 5
    step = wb.Step(tokens(ROWS), np.arange(ROWS) + 9000 * seqs, seqs, np.arange(ROWS) % 3 == 0)
    random = np.random.default_rng(0)
    found = []

    def forward(ops, weights):
        def x(width):
            return ops.from_numpy(random.standard_normal((ROWS, width)).astype(np.float16).astype(np.float32))

        found.append(ops.to_numpy(case(ops, weights, x)))

    with engine._wrapped(lambda _: forward):
        engine.step(step)
    return found[0]


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("name", [*CASES, "embed"])
def test_an_operation_matches_the_reference(qwen, backend, name):
    def case(ops, weights, x):
        return ops.embed(weights.embedding, 1.0) if name == "embed" else CASES[name](ops, weights.layers[1], x)

    expected = result(qwen, "reference", case)
    assert np.isfinite(expected).all() and np.ptp(expected) > 0
    np.testing.assert_allclose(result(qwen, backend, case), expected, rtol=0, atol=1e-5 * np.ptp(expected))


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_ngram_rows_match_the_reference(tmp_path_factory, backend):
    config = replace(ODD, architecture="workbench-ngram", ngram_size=3, ngram_heads=2, ngram_rows=50, window=9)
    model = random_model(tmp_path_factory, config)
    got, expected = (all_logits(wb.Engine(model, name, device="cpu"), tokens(30)) for name in (backend, "reference"))
    assert np.abs(got - expected).max() < 2e-3 * np.ptp(expected)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_the_parts_of_a_fused_matrix_keep_their_own_types(tmp_path_factory, tmp_path, backend):
    plain = random_model(tmp_path_factory, replace(ODD, architecture="qwen2", head_size=22))  # no part ends on a panel
    kinds = {"attn_q": "Q8_0", "attn_k": "F16", "attn_v": "Q8_0", "ffn_gate": "BF16"}
    tensors = {}
    for name, kind in kinds.items():
        kind = gguf.GGMLQuantizationType[kind]
        tensors[f"blk.0.{name}.weight"] = (
            gguf.quants.quantize(plain.tensors[f"blk.0.{name}.weight"].floats(), kind),
            kind,
        )
    model = wb.load(rewrite(plain.path, tmp_path / "mixed.gguf", tensors=tensors))
    qkv = model.weights.layers[0].qkv
    assert [part.kind.name for part in qkv.parts] == ["Q8_0", "F16", "Q8_0"]
    assert qkv.nbytes == sum(model.tensors[f"blk.0.attn_{name}.weight"].nbytes for name in "qkv")
    got, expected = (all_logits(wb.Engine(model, name, device="cpu"), tokens(70)) for name in (backend, "reference"))
    assert np.abs(got - expected).max() < 5e-3 * np.ptp(expected)


@pytest.mark.parametrize("kv_type", ["f32", "q8_0"])
@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_each_layer_attends_with_its_own_heads_and_window(tmp_path_factory, monkeypatch, backend, kv_type):
    """No family has such layers yet, so this forward pass makes up their queries, keys and values."""
    layers = (Attention(6, 2, 24, 0, "usual"), Attention(4, 1, 64, 9, "usual"))
    model = random_model(tmp_path_factory, CONFIG)
    model.config = replace(model.config)
    vars(model.config)["layer_descriptions"] = layers
    ropes = [Rope(0.8 ** np.arange(layer.head_size // 2), np.ones(layer.head_size // 2)) for layer in layers]
    monkeypatch.setattr(model, "ropes", lambda _: ropes)

    def attended(name):
        engine = wb.Engine(model, name, 100, device="cpu", kv_type=kv_type)
        random = np.random.default_rng(0)
        found = []

        def forward(ops, weights):
            for number, layer in enumerate(layers):
                qkv = random.standard_normal((40, (layer.heads + 2 * layer.kv_heads) * layer.head_size), np.float32)
                ops.store_kv(number, rotated := ops.rope(number, ops.from_numpy(qkv)))
                found.append(ops.to_numpy(ops.attend(number, rotated)))

        with engine._wrapped(lambda _: forward):
            for start in (0, 40):
                engine.step(wb.Step([0] * 40, range(start, start + 40), [0] * 40, [False] * 40))
        return np.hstack(found)

    assert np.abs(attended(backend) - attended("reference")).max() < (0.02 if kv_type == "q8_0" else 1e-4)
