"""The torch backend, on the CPU: the same code that a GPU runs, in float32 and in a GPU's half precision."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import workbench as wb
from tests.support import all_logits, rewrite, tokens
from workbench import lab
from workbench.backends.torch import backend, kernels, operations
from workbench.backends.torch.inputs import Plan
from workbench.backends.torch.launches import count_launches
from workbench.bench import gpu_agreement
from workbench.errors import FallbackWarning
from workbench.model.formats import WEIGHT_FORMATS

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


@pytest.mark.slow
def test_the_real_model_matches_numba():
    model = wb.load()
    ids = model.tokenizer.encode("The ferry left the harbour at dawn, and")
    numba, engine = wb.Engine(model), on_cpu(model)
    expected = numba.prefill(ids)
    for mode in ("naive", "split", "batched"):
        engine.reset()
        assert np.abs(engine.prefill(ids, mode, 4) - expected).max() < 0.05
    assert list(engine.generate(ids, 32)) == list(numba.generate(ids, 32))


@pytest.mark.slow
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
    rotations = backend.rotations
    monkeypatch.setattr(backend, "rotations", lambda p, f: rotations(p if p[0] > 0 else 0 * p, f))
    with pytest.warns(UserWarning, match="Capturing a CUDA graph failed"):
        traced(model).step(wb.Step([1], [5], [0], [True]))


def test_a_failed_capture_is_said_aloud_and_the_step_still_runs(model):
    def fail(*_):
        try:
            raise RuntimeError("operation not permitted when stream is capturing")
        finally:  # as torch's end of a capture does
            raise RuntimeError("operation failed due to a previous error during capture")

    engine = on_cpu(model, True)
    engine._backend.graphs.recorder = fail
    with pytest.warns(UserWarning, match="failed.*not permitted"):
        logits = engine.prefill(tokens(5))
    np.testing.assert_allclose(logits, on_cpu(model).prefill(tokens(5)), atol=1e-4)
    assert (engine.captures, engine.replays) == (0, 0)


def test_a_failed_capture_drops_all_graphs_and_three_end_capturing(model):
    """On a card, freeing the failed graph frees memory that the others use."""
    engine = traced(model)
    graphs = engine._backend.graphs
    record = graphs.recorder

    def fail(*_):
        raise RuntimeError("not permitted")

    for failures, rows in enumerate((2, 4, 8), 1):
        graphs.recorder = record
        engine.decode(1)
        assert engine.captures == failures  # anew each time
        graphs.recorder = fail
        with pytest.warns(FallbackWarning, match="all steps" if failures == 3 else "steps of this shape"):
            engine.prefill(tokens(rows))
    engine.decode(1)
    assert (engine.captures, engine.replays, graphs.recorder) == (3, 3, None)


def test_a_trace_samples_with_each_steps_own_numbers(model):
    texts = [
        list(wb.Generation(engine, [5], wb.SamplingParams(12, 0.9, top_p=0.9, seed=3)))
        for engine in (on_cpu(model), traced(model))
    ]
    assert texts[0] == texts[1] and len(set(texts[0])) > 6


def test_padding_writes_no_cell_and_reads_no_stale_one(model):
    engine = on_cpu(model, True, context=20)
    kv = engine._backend.stores[0].numbers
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
    names = count_launches(lambda: on_cpu(model).prefill(tokens(5)))
    assert names["scaled_dot_product_flash_attention_for_cpu"] == model.config.layers
    assert not [name for name in names if "softmax" in name]


@pytest.mark.parametrize("weight_type", [name for name, weights in WEIGHT_FORMATS.items() if weights.integers])
def test_quantised_weights_keep_their_width_and_their_values_and_are_shared(weight_type):
    model = gpu_agreement.random_model(gpu_agreement.SMALL, WEIGHT_FORMATS[weight_type].kind)
    engine, other = on_cpu(model), on_cpu(model)
    assert engine._backend.weights is other._backend.weights
    held = sum(array.nbytes for array in engine._backend.weights.output.weights.arrays)
    assert (
        held <= model.weights.output.nbytes + 4 * model.weights.output.size // 256
    )  # a K-quant's 6-bit scales take a byte each
    expected = all_logits(wb.Engine(model, "reference"), tokens(20))
    assert np.abs(all_logits(engine, tokens(20)) - expected).max() < 1e-4 * np.ptp(expected)


@pytest.mark.parametrize("kv_type", ["f32", "f16", "q8_0"])
def test_each_cache_type_matches_the_reference_and_takes_the_bytes_that_it_claims(model, kv_type):
    engine = wb.Engine(model, "torch", 90, device="cpu", kv_type=kv_type)
    expected = all_logits(wb.Engine(model, "reference", kv_type=kv_type), tokens(90))
    assert np.abs(all_logits(engine, tokens(90)) - expected).max() < 2e-3 * np.ptp(expected)
    store = engine._backend.stores[0]
    assert store.numbers[:, :90].nbytes + store.scales[:, :90].nbytes == 90 * model.config.kv_bytes_per_token(kv_type)


@pytest.mark.parametrize("sequences", [32, 256])
def test_a_sequence_attends_to_its_own_cells_only(model, monkeypatch, sequences):
    """Counted in scores, so the work of a step follows its sequences, and not their square."""
    engine = on_cpu(model, context=10 * sequences)
    for seq in range(sequences):
        engine.cache.append(seq, np.arange(9), np.zeros(9, int))
    scores = []
    attend = torch.nn.functional.scaled_dot_product_attention

    def counting(q, k, *rest, **options):
        scores.append(q.shape[:-1].numel() * k.shape[2])
        return attend(q, k, *rest, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counting)
    engine.step(wb.Step([1] * sequences, [9] * sequences, range(sequences), [True] * sequences))
    assert sum(scores) == model.config.layers * model.config.heads * sequences * 10


def test_any_mix_of_sequences_matches_the_reference(model):
    random = np.random.default_rng(0)
    engines = [on_cpu(model.with_window(300), padded, 9000) for padded in (False, True)]
    oracle = wb.Engine(model.with_window(300), "reference", 9000)
    for _ in range(12):
        counts = random.choice([0, 1, 1, 1, 3, 9, 140], 7)
        seqs = random.permutation(np.repeat(np.arange(7), counts))
        positions = [oracle.length(seq) + np.sum(seqs[:row] == seq) for row, seq in enumerate(seqs)]
        step = wb.Step(tokens(len(seqs)), positions, seqs, random.random(len(seqs)) < 0.5)
        expected = oracle.step(step)
        for engine in engines:
            np.testing.assert_allclose(engine.step(step), expected, atol=1e-4)


def test_decode_rows_are_paged_and_prompts_are_grouped(model):
    engine = on_cpu(model)
    batches = []
    engine._backend.run = lambda forward, batch, *_: batches.append(batch)
    seqs = [0] + [1] * 3 + [2] * 20 + [3] * 30
    engine.step(wb.Step(tokens(54), [seqs[:row].count(seq) for row, seq in enumerate(seqs)], seqs, [False] * 54))
    shape = Plan(batches[0], 8).shape.views[0]
    assert (shape.paged, shape.visible, shape.groups) == (4, 4, ((2, 30, 30),))


def test_large_activations_stay_finite_in_half_precision(model, odd_file, tmp_path, monkeypatch):
    monkeypatch.setitem(backend.PRECISION, "cpu", torch.float16)
    names = [f"blk.0.{name}.weight" for name in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up")]
    loud = rewrite(odd_file, tmp_path / "m.gguf", tensors={name: model.tensors[name].floats() * 5e4 for name in names})
    assert np.isfinite(all_logits(on_cpu(wb.load(loud)), tokens(20))).all()


def test_nan_is_an_error_when_only_the_token_comes_down(model):
    engine = on_cpu(model)
    engine.decode(1)
    engine._backend.stores[0].numbers[:] = torch.nan
    with pytest.raises(wb.WorkbenchError, match="NaN"):
        engine.decode(1, greedy=True)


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


def test_without_triton_plain_torch_runs_aloud(monkeypatch):
    monkeypatch.setitem(sys.modules, "workbench.backends.torch.fused", None)
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.warns(FallbackWarning, match="cannot be imported.*triton-windows"):
        assert kernels.triton_kernels(torch.device("cuda")).path == "torch"


def test_a_row_says_what_really_ran(odd_file, monkeypatch):
    monkeypatch.setitem(backend.PRECISION, "cpu", torch.float16)
    model = wb.load(odd_file, "bf16")
    engines = {"eager": on_cpu(model), "replayed": traced(model), "spoiled": traced(model)}
    record = engines["spoiled"]._backend.graphs.recorder

    def fail_for_one_row(work, buffer):
        if buffer[1] == 4:  # the position of the last step, which has a single row
            raise RuntimeError("not permitted")
        return record(work, buffer)

    engines["spoiled"]._backend.graphs.recorder = fail_for_one_row
    with pytest.warns(FallbackWarning):
        rows = lab.measure([lab.prefill_arm(e, tokens(5), batch_size=4, name=name) for name, e in engines.items()], 1)
    assert rows["graphs"].tolist() == ["none", "all", "some"]
    assert rows[["weight_type", "precision", "kernels"]].values.tolist() == [["bf16", "f16", "torch"]] * 3


def test_an_engine_restores_torchs_thread_count(model):
    before = torch.get_num_threads()
    wb.Engine(model, "torch", threads=1).decode(1)
    assert torch.get_num_threads() == before


def test_the_clock_leaves_out_a_capture_but_not_the_queued_steps_that_it_waits_for(model, monkeypatch):
    engine, card = on_cpu(model, True), {"now": 0.0, "queued": 0.0}

    def synchronize():
        card.update(now=card["now"] + card["queued"], queued=0.0)

    def record(work, buffer):
        synchronize()  # as torch.cuda.graph does
        card["now"] += 1000
        return lambda: (card.update(queued=card["queued"] + 1), work(buffer))[1]

    monkeypatch.setattr("time.perf_counter", lambda: card["now"])
    monkeypatch.setattr(engine._backend, "wait", synchronize)
    engine._backend.graphs.recorder = record
    engine.prefill(tokens(5), "split")
    engine.wait()
    assert (engine.captures, engine.clock()) == (2, 5)


def test_waiting_for_the_card_waits_for_another_threads_capture(model, monkeypatch):
    capturing, waiting = on_cpu(model, True), on_cpu(model)
    waiting._backend._on_gpu = True
    order, started, finish = [], threading.Event(), threading.Event()
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: order.append("wait"))

    def record(work, buffer):
        started.set()
        finish.wait(60)
        order.append("capture")
        return lambda: work(buffer)

    capturing._backend.graphs.recorder = record
    with ThreadPoolExecutor(2) as pool:
        pool.submit(capturing.decode, 1)
        assert started.wait(60)
        wait([pool.submit(waiting.wait)], 0.1)
        finish.set()
    assert order == ["capture", "wait"]
