"""What only a GPU can show. These need neither the network nor Jupyter."""

import warnings

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support import count_operations, tokens
from workbench.backends.torch import matrices, operations

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]


@pytest.fixture(autouse=True)
def no_fallbacks():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Capturing a CUDA graph|The Triton kernels|Attention is slow")
        yield


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("mode", ["naive", "split", "batched"])
@pytest.mark.parametrize("weight_type", ["f32", "f16", "bf16", "q8_0"])
def test_cuda_matches_the_cpu_across_buckets(odd_file, weight_type, mode, cuda_graphs):
    model, ids = wb.load(odd_file, weight_type), tokens(300)
    cpu, gpu = (
        wb.Engine(model, "torch", device="cpu"),
        wb.Engine(model, "torch", device="cuda", cuda_graphs=cuda_graphs),
    )
    for part in (ids[:1], ids[1:38], ids[38:251], ids[251:]):
        assert np.abs(gpu.prefill(part, mode, 50) - cpu.prefill(part)).max() < 0.05
        logits = cpu.decode(7)
        assert logits[gpu.decode(7, greedy=True)] > logits.max() - 0.1
    assert gpu.replays > gpu.captures > 0 if cuda_graphs else gpu.replays == gpu.captures == 0


def test_decode_replays_one_graph_and_calls_next_to_nothing(model):
    engine = wb.Engine(model, "torch", device="cuda")
    first = engine.decode(1)
    kept = first.copy()
    assert count_operations(lambda: engine.decode(2)).total() < 8
    assert (engine.captures, engine.replays) == (1, 2)
    assert np.array_equal(first, kept)


def test_attention_takes_a_fused_kernel(model):
    engine = wb.Engine(model, "torch", device="cuda", cuda_graphs=False)
    assert count_operations(lambda: engine.prefill(tokens(9)))["scaled_dot_product_efficient_attention"] == 2


def test_q8_0_uses_triton_and_works_without_it(odd_file, monkeypatch):
    pytest.importorskip("triton")
    model = wb.load(odd_file, "q8_0")
    fused = wb.Engine(model, "torch", device="cuda")
    expected = [fused.prefill(tokens(40)), fused.decode(1)]
    assert matrices.q8_kernel(torch.device(fused.device)) is not matrices.plain_q8_matmul
    monkeypatch.setattr(matrices, "q8_kernel", lambda _: matrices.plain_q8_matmul)
    plain = wb.Engine(model, "torch", device="cuda")
    np.testing.assert_allclose([plain.prefill(tokens(40)), plain.decode(1)], expected, atol=0.03)


def test_too_large_a_context_is_refused_with_figures(model):
    with pytest.raises(wb.WorkbenchError, match=r"GB for a context .* is free"):
        wb.Engine(model, "torch", 2 * 10**9, device="cuda")


def test_a_failed_capture_is_said_aloud(model, monkeypatch):
    expected, rotations = wb.Engine(model, "torch", device="cpu").decode(1), operations.rotations
    monkeypatch.setattr(operations, "rotations", lambda p, f: rotations(p + 0 * p.max().item(), f))
    with pytest.warns(UserWarning, match="Capturing a CUDA graph failed"):
        assert np.abs(wb.Engine(model, "torch", device="cuda").decode(1) - expected).max() < 0.05
