"""The sequence operations with K and V behind them, on every backend."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.conftest import ODD
from tests.support import random_model, tokens

pytestmark = pytest.mark.filterwarnings("ignore:CUDA graphs need a GPU")


@pytest.fixture(params=["numba", "numba, q8_0", "torch", "torch, padded", "torch, q8_0", "reference"])
def make(request):
    options = {"backend": request.param.partition(",")[0], "device": "cpu", "cuda_graphs": "padded" in request.param}
    options["kv_type"] = "q8_0" if "q8_0" in request.param else None
    return lambda model, context=120: wb.Engine(model, context=context, **options)


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return random_model(tmp_path_factory, replace(ODD, layers=1))


def assert_same(engine, got, expected):
    np.testing.assert_allclose(got, expected, rtol=0, atol=0 if engine.backend == "numba" else 1e-4)


def shift_error(engine):
    """A shift rounds the keys again. Half a step of 8 bits is 8 times half a step of float16's 11."""
    return 0.08 if engine.kv_type == "q8_0" else 0.01


def at_positions(engine, ids, positions):
    return engine.step(wb.Step(ids, positions, [0] * len(ids), [True] * len(ids)))[-1]


def spoil_free_cells(engine):
    free = engine.cache.stack[: engine.cache.free].tolist()
    if (engine.backend, engine.kv_type) == ("torch", "q8_0"):
        engine._backend.stores[0].scales[:, free] = np.nan
    elif engine.kv_type == "q8_0":
        engine._backend.stores[0].scales[:, :, :, free] = np.nan
    elif engine.backend != "torch":
        engine._backend.stores[0].numbers[:, :, :, free] = np.nan
    else:
        engine._backend.stores[0].numbers[:, free] = np.nan


def test_fork_rewind_scatter_and_defrag_change_no_logit(make, model):
    engine, ids = make(model), tokens(100)
    for token in ids[:40]:
        engine.decode(token, 0), engine.decode(1, 5)
    engine.cache.seq_cp(0, 1, 0, 30)
    assert engine.cache.free == 40
    engine.cache.seq_rm(5, 0, -1)
    engine.cache.seq_rm(0, 10, -1)
    spoil_free_cells(engine)
    assert_same(engine, engine.prefill(ids[30:98], seq=1), make(model).prefill(ids[:98]))
    engine.cache.defrag()
    spoil_free_cells(engine)
    assert_same(engine, engine.decode(ids[98], 1), make(model).prefill(ids[:99]))
    assert_same(engine, engine.decode(7, 0), make(model).prefill([*ids[:10], 7]))


def test_shifts_add_up_and_match_a_fresh_prefill_in_one_layer(make, one_layer):
    engine, ids = make(one_layer), tokens(30)
    engine.prefill(ids)
    engine.cache.seq_rm(0, 4, 14)
    engine.cache.seq_add(0, 14, -1, 1000)
    engine.cache.seq_add(0, 1014, -1, -1010)
    assert engine.length() == 20
    assert np.abs(engine.decode(3) - make(one_layer).prefill([*ids[:4], *ids[14:], 3])).max() < shift_error(engine)


def test_a_shift_copies_shared_cells_and_drops_those_below_zero(make, one_layer):
    engine, ids = make(one_layer), tokens(20)
    engine.prefill(ids)
    engine.cache.seq_cp(0, 1, 0, -1)
    engine.cache.seq_add(1, 0, -1, -5)
    assert engine.cache.free == 120 - 35
    assert_same(engine, engine.decode(3, 0), make(one_layer).prefill([*ids, 3]))
    assert np.abs(engine.decode(3, 1) - make(one_layer).prefill([*ids[5:], 3])).max() < shift_error(engine)


def test_a_gap_keeps_its_positions(make, one_layer):
    engine, ids = make(one_layer), tokens(9)
    engine.prefill(ids[:8])
    engine.cache.seq_rm(0, 2, 6)
    assert_same(engine, engine.decode(ids[8]), at_positions(make(one_layer), ids[:2] + ids[6:], [0, 1, 6, 7, 8]))


def test_a_cell_added_by_hand_holds_no_stale_values(make, model):
    engine = make(model)
    spoil_free_cells(engine)
    engine.cache.add(0, 0, 5)
    assert np.isfinite(engine.decode(1)).all()


def test_a_full_context_rolls_over(make, one_layer):
    engine, prompt = make(one_layer, 16), tokens(14)
    made = list(wb.Generation(engine, prompt, wb.SamplingParams(30), keep=4))
    held = engine.cache.tokens[engine.cache.of(0)].tolist()
    assert len(made) == 30 and held == prompt[:4] + made[-1 - (len(held) - 4) : -1]
    assert make(one_layer).prefill(held).argmax() == made[-1]


@pytest.mark.parametrize(
    "edit",
    [
        lambda c: (c.seq_rm(0, 2, 4), c.seq_add(0, 4, -1, -2)),
        lambda c: (c.seq_rm(0, 3, -1), c.add(0, 3, 7)),
        lambda c: c.add(0, 2, 7),
        lambda c: (c.seq_cp(0, 1, 3, -1), c.seq_keep(1), c.seq_add(1, 0, -1, -3), c.seq_cp(1, 0, 0, -1)),
    ],
)
def test_reuse_does_not_trust_edited_cells(engine, model, edit):
    engine.prefill(tokens(12))
    edit(engine.cache)
    prompt = [*engine.cache.tokens[engine.cache.of(0)].tolist(), 1]
    list(engine.generate(prompt, 1, reuse=True))
    assert np.array_equal(engine.decode(2), wb.Engine(model).prefill([*prompt, 2]))


def test_reuse_keeps_a_forks_shared_cells(engine):
    engine.prefill(tokens(200))
    engine.cache.seq_cp(0, 1, 0, -1)
    list(engine.generate([*tokens(200), 1], 1, seq=1, reuse=True))
    assert engine.cache.free == 256 - 201


@pytest.mark.parametrize(("keep", "has_bos", "kept"), [(0, True, 1), (1, True, 1), (3, True, 3), (0, False, 0)])
def test_a_rollover_keeps_bos(model, monkeypatch, keep, has_bos, kept):
    monkeypatch.setattr(model.tokenizer, "bos", 300)
    engine, prompt = wb.Engine(model, context=12), [300 if has_bos else 301, *range(10, 20)]
    assert len(list(wb.Generation(engine, prompt, wb.SamplingParams(3), keep=keep))) == 3
    held = engine.cache.tokens[engine.cache.of(0)].tolist()
    assert held[:kept] == prompt[:kept] and held[kept] != prompt[kept]
