"""The Triton kernels in Triton's interpreter. `test_triton.py` runs this file, in a process that has it switched on."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

import workbench as wb
from tests.backends.test_kernels import QUANTISED, random_matrix
from tests.conftest import ODD
from tests.support import all_logits, tokens
from workbench.backends import reference
from workbench.backends.torch import backend, plain
from workbench.backends.torch.fused import paged, quantised, rowwise
from workbench.backends.torch.inputs import Lists
from workbench.backends.torch.kernels import triton_kernels
from workbench.backends.torch.matrices import pack, quantised_factors
from workbench.backends.torch.selfcheck import Checks, checked
from workbench.backends.torch.store import empty_cache
from workbench.bench import gpu_agreement
from workbench.errors import FallbackWarning
from workbench.model.formats import WEIGHT_FORMATS, Type
from workbench.model.kv_rounding import hadamard
from workbench.model.tensors import from_floats

CPU = torch.device("cpu")
SMALL = replace(ODD, layers=1, width=32, ffn_width=32, heads=4, kv_heads=1, vocab_size=256)
pytestmark = pytest.mark.filterwarnings("error::workbench.errors.FallbackWarning")


@pytest.fixture(autouse=True)
def half_precision(monkeypatch):
    monkeypatch.setitem(backend.PRECISION, "cpu", torch.float16)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_close(got, expected, share=2e-3):
    np.testing.assert_allclose(got.float().numpy(), expected, rtol=0, atol=share * np.abs(expected).max())


@pytest.mark.parametrize("weight_type", QUANTISED)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 32), (3, 7, 576), (2, 5, 4352)])
def test_quantised_weights_match_the_gguf_package(weight_type, rows, outputs, inputs):
    """With 4,352 inputs the loop turns three times, and the last turn is ragged."""
    weights = WEIGHT_FORMATS[weight_type]
    inputs += -inputs % weights.block
    bias = randn(outputs).numpy()
    tensor = random_matrix(np.random.default_rng(0), weights, outputs, inputs)
    matrix = pack(replace(tensor, bias=from_floats("bias", bias)), CPU, torch.float16)
    x = randn(rows, inputs).half()
    expected = x.double().numpy() @ tensor.floats().T + bias
    assert_close(quantised.matvec(x, matrix.weights, matrix.bias), expected, 1e-5)
    assert_close(quantised.widen(matrix.weights, torch.float32), tensor.floats(), 1e-6)


@pytest.mark.parametrize("width", [24, 576, 2100])
def test_add_norm_and_gate_match_the_reference(width):
    x, y, weight = randn(3, 2, width)
    total, normed = rowwise.add_norm(x, y, 0.3, weight[0], 1e-5, torch.float16)
    assert_close(total, (x + 0.3 * y).numpy(), 1e-6)
    assert_close(normed, reference.norm(total.numpy(), weight[0].numpy(), 1e-5))
    assert_close(rowwise.gate(torch.hstack([x, y]), torch.float16), reference.swiglu(x.numpy(), y.numpy()))
    assert_close(rowwise.gate(torch.hstack([x, y]), torch.float32, True), reference.geglu(x.numpy(), y.numpy()))


def test_a_large_value_saturates_and_nan_stays():
    gates = torch.tensor([[1e4, 1e4, 1.0, 1e4, -1e4, torch.nan]])
    np.testing.assert_array_equal(rowwise.gate(gates, torch.float16), [[65504, -65504, np.nan]])
    kv = empty_cache(SMALL.groups[0], (2,), "q8_0", CPU)
    qkv = randn(1, 6, 24)
    qkv[0, 5, 3] = torch.nan
    rowwise.rope_store(qkv, None, 0, torch.ones(1, 1, 12, dtype=torch.cfloat), kv, torch.tensor([1]), torch.float16)
    assert kv.scales.isnan().flatten().tolist() == [False, False, False, True]


def attention_case(heads, kv_heads, size, kv_type, depth):
    """(arguments of `attend`, K and V as float32). The cells that no list names hold NaN."""
    config = replace(SMALL, heads=heads, kv_heads=kv_heads, head_size=size)
    kv = empty_cache(config.groups[0], (depth + 9,), kv_type, CPU)
    for array, values in zip(kv, plain.encoded(randn(*kv.cells.shape), kv), strict=False):
        array.copy_(values)
    order = torch.randperm(depth + 9, generator=torch.Generator().manual_seed(0))
    (kv.scales if kv.is_8_bit else kv.cells)[order[depth:]] = torch.nan
    rows, starts, stops = torch.tensor([[2, 0, 1], [0, depth // 3, 7], [depth, depth - 5, 8]])
    both = plain.gathered(kv, order[:depth], torch.float32).numpy()
    return (randn(3, heads, size).half(), kv, Lists(rows, starts, stops, order[:depth]), 3 / size**0.5), both


@pytest.mark.parametrize("kv_type", ["f16", "q8_0", "f32"])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(2, 2, 96), (6, 2, 24), (4, 1, 128), (9, 1, 64)])
def test_paged_attention_matches_the_reference(heads, kv_heads, size, kv_type):
    """The longest list is split at least twice, and each split's loop turns at least twice."""
    (q, kv, lists, scale), both = attention_case(
        heads, kv_heads, size, kv_type, depth=800 if kv_type == "q8_0" else 270
    )
    out = torch.zeros_like(q)
    paged.attend(q, kv, lists, scale, out)
    for row, start, stop in zip(*lists[:3], strict=True):
        k, v = np.split(both[start:stop], 2, axis=1)
        expected = reference.attention(q[row][None].float().numpy(), k, v, np.ones((1, len(k)), bool), scale)[0]
        assert_close(out[row], hadamard(expected) if kv.is_8_bit else expected)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_attention_really_moves_little_more_than_k_and_v(kv_type, monkeypatch):
    """Every load and store is counted, for one of Llama 3.2 1B's groups of heads."""
    (q, kv, lists, scale), _ = attention_case(4, 1, 64, kv_type, depth=2048)
    moved = []

    def counting(name, mask_at):
        inner = getattr(InterpreterBuilder, name)

        def access(builder, pointers, *rest):
            places = np.unique(pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape).astype(bool)])
            moved.append(len(places) * pointers.get_element_ty().primitive_bitwidth // 8)
            return inner(builder, pointers, *rest)

        monkeypatch.setattr(InterpreterBuilder, name, access)

    counting("create_masked_load", 0)
    counting("create_masked_store", 1)
    paged.attend(q, kv, Lists(*(array[:1] for array in lists[:3]), lists.cells), scale, torch.zeros_like(q))
    assert 1 < sum(moved) / (2048 * sum(array[0].nbytes for array in kv)) <= 1.2


@pytest.fixture
def few_programs(monkeypatch):
    """The interpreter takes its time for each program, whatever its size."""
    monkeypatch.setattr(backend, "Checks", partial(Checks, depth=70))
    monkeypatch.setattr(quantised, "OUTPUTS", 128)


@pytest.mark.parametrize(
    ("changes", "kind", "kv_type"),
    [
        ({}, Type.F16, None),
        ({"architecture": "qwen3", "window": 9}, Type.F16, "q8_0"),
        ({"architecture": "qwen2", "unrotated": 8, "residual_scale": 0.3}, Type.Q5_1, None),
        ({"experts": 3, "experts_used": 3}, Type.Q4_0, None),
    ],
)
def test_an_engine_on_these_kernels_matches_the_reference(few_programs, changes, kind, kv_type):
    def work(engine):
        found = gpu_agreement.briefly(engine)
        engine.cache.seq_cp(0, 1, 0, 20)
        mixed = wb.Step(tokens(12, 0, 256), [25, 20, *range(10)], [0, 1, *[2] * 10], [True] * 12)
        return [*found, *engine.step(mixed)]

    model = gpu_agreement.random_model(replace(SMALL, **changes), kind)
    for row in gpu_agreement.against_reference("work", work, model, "cpu", 64, kv_type):
        assert (row.get("kernels"), row.get("precision")) == ("triton", "f16") and row.high < 0.004


@pytest.mark.parametrize("name", ["add_norm", "gate", "rope_store", "attend", "widen", "matvec"])
def test_a_kernel_that_is_a_little_wrong_falls_back_aloud_and_alone(few_programs, monkeypatch, name):
    right = triton_kernels(CPU)

    def wrong(first, *rest):
        first = first._replace(scales=first.scales * 1.05) if name == "widen" else first * 1.05
        return getattr(right, name)(first, *rest)

    model = gpu_agreement.random_model(SMALL, Type.Q4_0)
    monkeypatch.setattr(backend, "triton_kernels", lambda _: replace(right, **{name: wrong}))
    with pytest.warns(FallbackWarning, match=f"kernel {name} failed its check.*off by"):
        engine = wb.Engine(model, "torch", device="cpu")
    assert engine.kernels == f"triton; torch for {name}"
    expected = all_logits(wb.Engine(model, "reference"), [5, 6])
    assert np.abs(all_logits(engine, [5, 6]) - expected).max() < 0.004 * np.ptp(expected)


def test_the_check_notices_a_loop_that_stops_after_one_turn():
    right = triton_kernels(CPU)

    def one_turn(x, weights, bias):
        return right.matvec(x * (torch.arange(x.shape[1]) < 2048), weights, bias)

    config = replace(SMALL, ffn_width=2304)
    weights = gpu_agreement.random_model(config, Type.Q8_0).weights.map(partial(pack, device=CPU, dtype=torch.float16))
    down = [matrix for matrix in quantised_factors(weights) if matrix.weights.shape[1] == 2304]
    with pytest.warns(FallbackWarning, match="matvec"):
        checked(replace(right, matvec=one_turn), Checks(config, config.groups[0], CPU, torch.float16, "f16", 70), down)
