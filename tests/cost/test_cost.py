import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from tests.conftest import ODD
from tests.hf_models import hf_logits
from tests.support import MOST_THREADS, tokens
from workbench.bench.hf_model import hf_model
from workbench.cost.ladder import matmul_ladder
from workbench.cost.profile import profile_step
from workbench.cost.roofs import measure_roofs
from workbench.cost.work import Roofs, attention_work, predicted_seconds, step_work
from workbench.engine.forward import forward


@pytest.mark.slow
def test_matmul_flops_match_torchs_count_of_transformers(model):
    theirs = hf_model(model, 512)
    with FlopCounterMode(display=False) as counter:
        hf_logits(theirs, [1])
    counted = sum(flops for op, flops in counter.get_flop_counts()["Global"].items() if str(op) == "aten.mm")
    work = step_work(model.config, "f16", 1, 0)
    assert work["layers"].flops + work["logits"].flops == counted


def test_attention_work_by_hand():
    per_pair, per_cell = 4 * 2 * 6 * 24, 2 * 2 * 2 * 2 * 24
    assert attention_work(ODD, 3, 10)[:2] == (13 * per_cell, (11 + 12 + 13) * per_pair)
    assert attention_work(replace(ODD, window=4), 3, 10)[:2] == (6 * per_cell, 3 * 4 * per_pair)


def test_the_slower_roof_sets_the_time():
    work = step_work(ODD, "q8_0", 4, 0)
    assert predicted_seconds(ODD, "q8_0", 4, 0, Roofs(1, 1e30, 1e30)) == sum(part.bytes for part in work.values())
    assert predicted_seconds(ODD, "q8_0", 4, 0, Roofs(1e30, 1, 1e30)) == pytest.approx(work["attention"].flops)


@pytest.mark.parametrize("backend", ["numba", "torch", "reference"])
def test_a_profile_accounts_for_the_whole_step_and_leaves_no_trace(model, backend):
    engine = wb.Engine(model, backend, device="cpu")
    engine.prefill(tokens(10))
    parts, work = profile_step(engine, 3), step_work(model.config, "f16", 3, 10, engine.kv_type)
    assert all(part.seconds > 0 for part in parts.values())
    for amount in ("bytes", "flops"):
        assert sum(getattr(p, amount) for p in parts.values()) == sum(getattr(w, amount) for w in work.values())
    assert engine.length() == 10 and engine._forward is forward


def test_every_rung_multiplies():
    rungs, expected = matmul_ladder(9, 77, 64, MOST_THREADS, 0)
    for rung in rungs:
        np.testing.assert_allclose(rung.run(), expected, atol=0.4 if "integers" in rung.name else 1e-4)


@pytest.mark.slow
def test_each_roof_is_its_best_sample():
    roofs, rows = measure_roofs(1, 2)
    assert roofs == pytest.approx([1e9 * row.high for row in rows])


def test_working_memory_follows_the_batch_not_the_prompt(model):
    def peak(length):
        engine = wb.Engine(model)
        engine.prefill(tokens(32), batch_size=32, seq=1)
        ids = tokens(length)
        tracemalloc.start()
        engine.prefill(ids, batch_size=32)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(480) - peak(48) < 480 * 100  # the ids and the list of cells; one row of activations is more
