"""`inspect` and `trace`. `tests/model/test_families.py` compares what they see with transformers."""

import json

import numpy as np
import pytest

import workbench as wb
from tests.support import all_logits, tokens

pytestmark = pytest.mark.filterwarnings("ignore:CUDA graphs need a GPU")


@pytest.fixture(params=["numba", "torch", "torch, padded", "reference"])
def engine(request, model):
    return wb.Engine(model, request.param.partition(",")[0], 40, device="cpu", cuda_graphs="padded" in request.param)


def test_inspect_and_perplexity_leave_a_full_cache_alone(engine):
    engine.prefill(tokens(39))
    expected = engine.decode(1)
    engine.cache.seq_rm(0, 39, -1)
    view = engine.inspect(tokens(30, seed=1))
    assert wb.perplexity(engine, tokens(30, seed=1)) > 1
    assert np.array_equal(engine.decode(1), expected)
    shapes = [part[1].shape for part in (view.hidden, view.queries, view.keys, view.values, view.attention)]
    assert shapes == [(30, 96), (30, 6, 24), (30, 2, 24), (30, 2, 24), (6, 30, 30)]
    assert (len(view.hidden), len(view.attention)) == (3, 2)
    with pytest.raises(wb.WorkbenchError, match="context is too small"):
        engine.inspect(tokens(41))


def test_looking_changes_no_bit(model):
    engine = wb.Engine(model)
    with engine.trace():
        traced = all_logits(engine, tokens(9))
    assert np.array_equal(traced, all_logits(engine, tokens(9), seq=1))
    with engine.trace() as events:
        assert np.array_equal(engine.inspect(tokens(9)).logits, traced)
    assert events[0].name == "step"


def test_the_attention_map_is_that_of_the_readers_own_function(model):
    def first_and_own(q, k, v, visible, scale):
        allowed = np.eye(len(k), dtype=bool) | (np.arange(len(k)) == 0)
        return wb.Reference.attention(q, k, v, allowed, scale)

    weights = wb.Engine(model, wb.Reference(attention=first_and_own)).inspect(tokens(60)).attention[1]
    np.testing.assert_allclose(weights.sum(axis=2), 1, atol=1e-5)
    assert (np.count_nonzero(weights[:, 1:], axis=2) == 2).all() and weights[:, :, 0].all()
    view = wb.Engine(model, wb.Reference(attention=lambda q, *_: q)).inspect(tokens(5))
    with pytest.raises(wb.WorkbenchError, match="no weighted sum"):
        view.attention[0]


def test_a_trace_nests_each_operation_in_its_step(engine, tmp_path):
    with pytest.raises(ZeroDivisionError), engine.trace(tmp_path / "new/step.json") as events:
        engine.prefill(tokens(5))
        engine.decode(1)
        1 / 0  # noqa: B018
    engine.decode(1)  # after the block
    written = json.loads((tmp_path / "new/step.json").read_text())["traceEvents"]
    assert len(written) == len(events) and all(event["ph"] == "X" and event["dur"] > 0 for event in written)
    layer = ["norm_matmul qkv", "rope", "store_kv", "attend", "matmul_add attn_out"]
    layer += ["norm_matmul gate_up", "swiglu_matmul_add down"]
    assert [e["name"] for e in written] == 2 * ["step", "embed", *layer, *layer, "wanted_rows", "norm_matmul output"]
    step, *inside = written[:18]
    assert [event["args"].get("layer") for event in inside] == [None, *[0] * 7, *[1] * 7, None, None]
    assert all(step["ts"] <= e["ts"] and e["ts"] + e["dur"] <= step["ts"] + step["dur"] for e in inside)


def test_a_trace_never_replaces_the_model(model):
    with pytest.raises(wb.WorkbenchError, match="would replace"), wb.Engine(model).trace(model.path):
        pass


def test_a_trace_keeps_the_file_that_had_its_name(engine, tmp_path):
    (tmp_path / "step.json").write_text("mine")
    with engine.trace(tmp_path / "step.json"):
        engine.decode(1)
    assert [path.read_text() for path in tmp_path.glob("earlier/*/step.json")] == ["mine"]
