"""A model with n-gram embeddings and a window: its logits depend on the lookup, and a step on nothing far back."""

import functools
import operator
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.conftest import ODD
from tests.support import all_logits, random_model, tokens
from workbench.measure.fill import fill
from workbench.sources.synth import NGRAM_SHAPE, SHAPES

CONFIG = replace(
    ODD, context=2**18, window=70, ngram_size=3, ngram_heads=2, ngram_rows=100, architecture="workbench-ngram"
)


@pytest.fixture(scope="module")
def asking(tmp_path_factory):
    return random_model(tmp_path_factory, CONFIG)


def test_table_rows_by_hand():
    ngrams, end = CONFIG.ngrams, 257
    assert ngrams.sizes == (101, 103, 107, 109)
    assert ngrams.multipliers[0] == 0xE220A8397B1DCDAF % ((2**63 - 1) // 517) | 1  # SplitMix64's first output
    for previous, counted in [([3, 4], [4, 3]), ([-1, 4], [4, end]), ([3, end], [end, end])]:
        products = [token * int(m) for token, m in zip([516, *counted], ngrams.multipliers, strict=True)]
        two, three = (functools.reduce(operator.xor, products[:order]) for order in (2, 3))
        expected = [two % 101, 101 + two % 103, 204 + three % 107, 311 + three % 109]
        assert ngrams.rows(np.array([516]), np.array([previous]), end).tolist() == [expected]


@pytest.mark.parametrize("lookup", ["index", "scan", "tight-scan", "verify"])
def test_lookups_and_batch_sizes_give_the_same_bits(asking, lookup):
    ids, engine = tokens(260), wb.Engine(asking, lookup=lookup)
    expected = all_logits(wb.Engine(asking), ids)
    for batch_size in (1, 7, 100):
        engine.reset()
        assert np.array_equal(engine.prefill(ids, batch_size=batch_size), expected[-1])


def test_gaps_within_a_step(asking):
    ids, positions, engine = tokens(6), [0, 1, 5, 6, 200, 10**9], wb.Engine(asking)
    apart = [
        engine.step(wb.Step([token], [position], [1], [True]))[0]
        for token, position in zip(ids, positions, strict=True)
    ]
    assert np.array_equal(engine.step(wb.Step(ids, positions, [0] * 6, [True] * 6)), apart)


@pytest.mark.filterwarnings("ignore:CUDA graphs need a GPU")
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_torch_agrees(asking, cuda_graphs):
    engine = wb.Engine(asking, "torch", device="cpu", cuda_graphs=cuda_graphs)
    assert np.abs(engine.prefill(tokens(260), batch_size=50) - wb.Engine(asking).prefill(tokens(260))).max() < 0.02


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_false_answer_changes_the_logits(asking, monkeypatch, backend):
    honest, misled = (wb.Engine(asking, backend, device="cpu") for _ in range(2))
    honest.prefill([5, 6, 7]), misled.prefill([5, 6, 7])
    monkeypatch.setattr(misled.cache, "prev_tokens", lambda seq, pos, n: [9, 7])
    assert np.abs(misled.decode(8) - honest.decode(8)).max() > 0.1


def test_verify_raises_on_a_corrupt_index(asking, capsys):
    engine = wb.Engine(asking, lookup="verify")
    engine.prefill([5, 6, 7])
    engine.cache.of(0)[1] = engine.cache.of(0)[0]
    with pytest.raises(wb.WorkbenchError, match=r"scan gives \[6, 7\] and the index \[5, 7\]"):
        engine.decode(8)
    assert "2 calls, 1 mismatches" in capsys.readouterr().err


def test_a_deep_step_makes_nothing_the_size_of_the_pool(asking):
    engine = wb.Engine(asking, context=2**18)
    fill(engine, 240_000, np.random.default_rng(0))
    engine.decode(1)
    tracemalloc.start()
    engine.decode(2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 and len(engine._backend.ops.batch.views[0].visible) < 70 + 64


def test_the_named_shape_fits_256k_cells_in_4_gb():
    assert SHAPES[NGRAM_SHAPE].kv_bytes_per_token() * 2**18 < 4e9
