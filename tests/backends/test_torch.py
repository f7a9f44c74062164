"""The torch backend, on the CPU: the same code that a GPU runs, in float32 and in a GPU's half precision."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import workbench as wb
from tests.support import all_logits, count_operations, rewrite, tokens
from workbench.backends.torch import backend, devices, operations
from workbench.backends.torch.matrices import checked, plain_q8_matmul

pytestmark = pytest.mark.filterwarnings("ignore:CUDA graphs need a GPU")


def on_cpu(model, cuda_graphs=False, context=400):
    return wb.Engine(model, "torch", context, device="cpu", cuda_graphs=cuda_graphs)


def traced(model, context=400):
    """An engine whose "graphs" are traces made with fake tensors. Like a real graph, a trace freezes every Python
    value and keeps the addresses that it saw; and reading a fake tensor's value on the host is an error."""

    def record(work, buffer):
        trace = make_fx(work, tracing_mode="fake", _allow_non_fake_inputs=True)(buffer)
        return lambda: trace(buffer)

    engine = on_cpu(model, True, context)
    engine._backend.graphs.recorder = record
    return engine


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("precision", [torch.float32, torch.float16])
@pytest.mark.parametrize(("weight_type", "tolerance"), [("f32", 0.02), ("f16", 0.02), ("bf16", 0.02), ("q8_0", 0.12)])
def test_every_mode_matches_numba(odd_file, monkeypatch, weight_type, tolerance, precision, cuda_graphs):
    monkeypatch.setitem(backend.PRECISION, "cpu", precision)
    model, ids = wb.load(odd_file, weight_type), tokens(24)
    expected, engine = all_logits(wb.Engine(model), ids), on_cpu(model, cuda_graphs)
    for mode in ("naive", "split", "batched"):
        engine.reset()
        got = [engine.prefill(ids[:7], mode, 5), engine.prefill(ids[7:23], mode, 5), engine.decode(ids[23])]
        assert got[0].dtype == np.float32
        assert np.abs(np.array(got) - expected[[6, 22, 23]]).max() < tolerance


def test_the_real_model_matches_numba():
    model = wb.load()
    ids = model.tokenizer.encode("The ferry left the harbour at dawn, and")
    numba, engine = wb.Engine(model), on_cpu(model)
    expected = numba.prefill(ids)
    for mode in ("naive", "split", "batched"):
        engine.reset()
        assert np.abs(engine.prefill(ids, mode, 4) - expected).max() < 0.05
    assert list(engine.generate(ids, 32)) == list(numba.generate(ids, 32))


def test_the_real_model_survives_half_precision(monkeypatch):
    monkeypatch.setitem(backend.PRECISION, "cpu", torch.float16)
    model = wb.load()
    ids = model.tokenizer.encode("The ferry left the harbour at dawn, and")
    assert np.abs(on_cpu(model).prefill(ids) - wb.Engine(model).prefill(ids)).max() < 0.1


@pytest.mark.parametrize("weight_type", ["f16", "q8_0"])
def test_a_trace_replays_at_other_positions_and_lengths(odd_file, weight_type):
    model, ids = wb.load(odd_file, weight_type), tokens(300)
    eager, engine = on_cpu(model), traced(model)
    for start, stop, seq in [(0, 7, 0), (7, 12, 0), (0, 8, 3), (12, 13, 0), (8, 9, 3), (13, 300, 0), (9, 10, 3)]:
        got, expected = (e.prefill(ids[start:stop], batch_size=8, seq=seq) for e in (engine, eager))
        np.testing.assert_allclose(got, expected, atol=1e-4)
    assert [engine.decode(token, greedy=True) for token in (1, 2)] == [eager.decode(t).argmax() for t in (1, 2)]
    assert (engine.captures, engine.replays) == (6, 44)


def test_the_trace_catches_a_hidden_host_read(model, monkeypatch):
    rotations = operations.rotations
    monkeypatch.setattr(operations, "rotations", lambda p, f: rotations(p if p[0] > 0 else 0 * p, f))
    with pytest.warns(UserWarning, match="Capturing a CUDA graph failed"):
        traced(model).step(wb.Step([1], [5], [0], [True]))


def test_a_failed_capture_is_said_aloud_and_the_step_still_runs(model):
    def fail(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    engine = on_cpu(model, True)
    engine._backend.graphs.recorder = fail
    with pytest.warns(UserWarning, match="failed.*not permitted"):
        logits = engine.prefill(tokens(5))
    np.testing.assert_allclose(logits, on_cpu(model).prefill(tokens(5)), atol=1e-4)
    assert (engine.captures, engine.replays) == (0, 0)


def test_padding_writes_no_cell_and_reads_no_stale_one(model):
    engine = on_cpu(model, True, context=20)
    kv = engine._backend.kv.cells
    kv[:, :21] = torch.nan
    assert np.isfinite(engine.prefill(tokens(5))).all()
    assert kv[0, :20].isfinite().all(dim=(1, 2)).sum() == 5


def test_mixed_sequences_in_one_step(model):
    step = wb.Step(
        tokens(7), [0, 0, 1, 1, 2, 9, 2], [4, 1, 4, 1, 1, 1, 4], [False, True, True, False, True, True, True]
    )
    for engine in (on_cpu(model), traced(model)):
        np.testing.assert_allclose(engine.step(step), wb.Engine(model).step(step), atol=0.02)


def test_masked_grouped_attention_takes_a_fused_kernel(model):
    names = count_operations(lambda: on_cpu(model).prefill(tokens(5)))
    assert names["scaled_dot_product_flash_attention_for_cpu"] == model.config.layers
    assert not [name for name in names if "softmax" in name]


def test_q8_0_stays_8_bit_and_is_shared(odd_file):
    model = wb.load(odd_file, "q8_0")
    a, b = (on_cpu(model)._backend.weights for _ in range(2))
    assert a is b and a.output.values.nbytes + a.output.scales.nbytes == model.weights.output.nbytes


def test_large_activations_stay_finite_in_half_precision(model, odd_file, tmp_path, monkeypatch):
    monkeypatch.setitem(backend.PRECISION, "cpu", torch.float16)
    names = [f"blk.0.{name}.weight" for name in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up")]
    loud = rewrite(odd_file, tmp_path / "m.gguf", tensors={name: model.tensors[name].floats() * 5e4 for name in names})
    assert np.isfinite(all_logits(on_cpu(wb.load(loud)), tokens(20))).all()


def test_nan_is_an_error_when_only_the_token_comes_down(model):
    engine = on_cpu(model)
    engine.decode(1)
    engine._backend.kv.cells[:] = torch.nan
    with pytest.raises(wb.WorkbenchError, match="NaN"):
        engine.decode(1, greedy=True)


def test_only_auto_falls_back(model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert wb.Engine(model, "torch").device == "cpu"
    for options, cause in [
        ({"backend": "torch", "device": "cuda"}, "docs/gpu.md"),
        ({"backend": "torch", "device": "gpu"}, "auto, cpu, cuda or cuda:N"),
        ({"backend": "numba", "device": "cuda"}, "use the torch backend"),
        ({"backend": "torch", "cuda_graphs": "yes"}, "cuda_graphs"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=cause):
            wb.Engine(model, **options)


def test_a_card_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert str(devices.resolve_device("cuda:1")) == "cuda:1"
    with pytest.raises(wb.WorkbenchError, match="cuda:0 to cuda:1"):
        devices.resolve_device("cuda:2")


def test_out_of_memory_gives_need_supply_and_advice(model, monkeypatch):
    with pytest.raises(wb.WorkbenchError, match=r"1,536.0 GB for a context .* is free. Lower the context"):
        on_cpu(model, context=2 * 10**9)

    def overflow(*_):
        raise torch.OutOfMemoryError

    engine = on_cpu(model)
    monkeypatch.setattr(operations.TorchOperations, "swiglu", overflow)
    with pytest.raises(wb.WorkbenchError, match=r"kB for a step of 9 rows.* is free. Lower the batch size"):
        engine.prefill(tokens(9))
    assert engine.length() == 0


def test_a_wrong_q8_kernel_falls_back_aloud():
    with pytest.warns(UserWarning, match="failed their check"):
        assert checked(lambda *arrays: 1.1 * plain_q8_matmul(*arrays), torch.device("cpu")) is plain_q8_matmul


def test_an_engine_restores_torchs_thread_count(model):
    before = torch.get_num_threads()
    wb.Engine(model, "torch", threads=1).decode(1)
    assert torch.get_num_threads() == before
