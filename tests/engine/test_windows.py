"""Sliding-window pools give slots away and recompute them. The logits must not show it."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.conftest import ODD
from tests.support import random_model, tokens
from workbench.backends import factory
from workbench.cache import recompute, windows
from workbench.measure.fill import fill
from workbench.sources.synth import SHAPES

pytestmark = pytest.mark.filterwarnings("ignore:CUDA graphs need a GPU")
MIXED = replace(ODD, architecture="gemma3", layers=4, window=7, global_layers=(1,), local_rope_base=100.0, context=4096)
SHAPES_TO_TRY = {
    "local and global": MIXED,
    "two windows": replace(MIXED, global_window=20),
    "all local": replace(ODD, window=9, context=4096),
    "n-grams": replace(
        ODD, architecture="workbench-ngram", window=9, context=4096, ngram_size=3, ngram_heads=2, ngram_rows=50
    ),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: random_model(tmp_path_factory, config) for name, config in SHAPES_TO_TRY.items()}


@pytest.fixture
def pair(monkeypatch):
    """Makes an engine whose pools are tight, and one whose pools have a slot for every cell."""
    monkeypatch.setattr(windows, "SLACK", 2)
    monkeypatch.setattr(windows, "USUAL_STEP_ROWS", 4)
    monkeypatch.setattr(windows, "MOST_CHECKPOINTS", 1)
    monkeypatch.setattr(recompute, "STEP_ROWS", 11)

    def make(model, backend="numba", context=1500, **options):
        tight = wb.Engine(model, backend, context, device="cpu", **options)
        with monkeypatch.context() as patch:
            patch.setattr(factory, "first_slots", lambda config, cells: [cells] * len(config.groups))
            return tight, wb.Engine(model, backend, context, device="cpu", **options)

    return make


def same(engine, got, expected):
    np.testing.assert_allclose(got, expected, rtol=0, atol=0 if engine.backend == "numba" else 2e-4)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        *((shape, {}) for shape in SHAPES_TO_TRY),
        ("local and global", {"kv_type": "q8_0"}),
        ("two windows", {"backend": "reference"}),
        ("two windows", {"backend": "torch"}),
        ("local and global", {"backend": "torch", "cuda_graphs": True}),
    ],
)
def test_rewinds_forks_and_exports_change_no_logit(models, pair, shape, options):
    tight, roomy = engines = pair(models[shape], **options)
    random = np.random.default_rng(0)
    for _ in range(90):
        seq, other = random.choice(4, 2, replace=False).tolist()
        cut = int(random.integers(tight.length(seq) + 1))
        action = random.choice(["prefill", "rewind", "fork", "defrag", "export"], p=[0.5, 0.15, 0.2, 0.05, 0.1])
        ids = tokens(random.integers(1, 80), seed=cut)
        for engine in engines:
            if action == "rewind" or engine.length(seq) > 280:
                engine.cache.seq_rm(seq, cut // 2, -1)
            elif action == "fork":
                engine.cache.seq_rm(other)
                engine.cache.seq_cp(seq, other, 0, cut)
            elif action == "defrag":
                engine.cache.defrag()
            elif action == "export":
                engine.restore(engine.export(seq), other)
            else:
                engine.prefill(ids, batch_size=8, seq=seq)
        step = wb.Step([1, 2], [tight.length(seq), tight.length(other)], [seq, other], [True, True])
        same(tight, tight.step(step), roomy.step(step))
    assert tight.cache.recomputed > 100 and tight.cache.window_pools[0].store.slots < 700


def test_a_deep_rewind_recomputes_only_what_the_window_depends_on(models, pair):
    tight, roomy = engines = pair(models["local and global"])
    for engine in engines:
        engine.prefill(tokens(900), batch_size=4)
        engine.cache.seq_rm(0, 500, -1)
    same(tight, tight.decode(1), roomy.decode(1))
    assert tight.cache.recomputed == 500 - 384 and roomy.cache.recomputed == 0


def test_a_rollover_and_a_shifted_fork_recompute_at_most_the_kept_tokens(models, pair):
    tight, roomy = engines = pair(models["local and global"], context=120)
    texts = [list(wb.Generation(e, tokens(50), wb.SamplingParams(200), keep=3, batch_size=4)) for e in engines]
    for engine in engines:
        engine.cache.seq_rm(0, 0, engine.length() - 30)
        engine.cache.seq_cp(0, 1)
        engine.cache.seq_add(1, 0, -1, -20)
    same(tight, [tight.decode(1, seq) for seq in (0, 1)], [roomy.decode(1, seq) for seq in (0, 1)])
    assert texts[0] == texts[1] and tight.cache.recomputed <= 3 * 3  # of three rollovers


def test_a_sequence_does_not_trust_what_an_edited_fork_recomputed(models, pair):
    tight, roomy = engines = pair(models["local and global"])
    for engine in engines:
        engine.prefill(tokens(300), batch_size=4)
        engine.cache.seq_cp(0, 1, 0, 100)
        engine.cache.seq_rm(1, 10, 92)
        engine.decode(1, 1)
        engine.cache.seq_rm(0, 100, -1)
    same(tight, tight.decode(1), roomy.decode(1))


@pytest.mark.parametrize("draft", [None, "lookup", "model"])
def test_shared_prefixes_and_speculation_serve_as_many_requests_as_before(models, pair, draft):
    model = models["local and global"]
    answers = []
    for engine in pair(model, context=200 + 12 * 50):
        scheduler = wb.Scheduler(engine, budget=24, share_prefixes=True)
        options = {"draft": model if draft == "model" else draft, "answer_tokens": 10}
        requests = [scheduler.submit(tokens(200) + tokens(8, seed + 1) * 5, 10, **options) for seed in range(12)]
        most_running = 0
        while scheduler.busy:
            scheduler.step()
            most_running = max(most_running, sum(request.state == "running" for request in requests))
        answers.append(([request.tokens for request in requests], most_running))
        assert engine.cache.recomputed <= 2 * 64  # the checkpoint spares all but the first fork
    assert answers[0] == answers[1] and answers[0][1] > 8


def test_a_pool_grows_to_hold_256_sequences(models):
    engine = wb.Engine(models["local and global"], context=256 * 8)
    before = engine.cache.nbytes
    for position in range(8):
        logits = engine.step(wb.Step([position] * 256, [position] * 256, range(256), [True] * 256))
    assert (logits == wb.Engine(engine.model).prefill(range(8))).all() and engine.cache.nbytes > before


def test_fill_leaves_nothing_to_recompute(models):
    engine = wb.Engine(models["local and global"], context=4000)
    random = np.random.default_rng(0)
    fill(engine, 3000, random)
    engine.prefill(tokens(900), batch_size=100)
    engine.cache.seq_rm(0, 3000, -1)
    engine.decode(1)
    engine.cache.seq_rm(0, 1000, -1)
    fill(engine, 2, random)
    assert np.isfinite(engine.decode(1)).all() and engine.cache.recomputed == 0


def test_gemma_3_1b_takes_a_quarter_of_a_full_cache_at_32768_tokens(tmp_path_factory):
    """Its layers and window, but narrow. The share does not depend on the widths."""
    narrow = replace(SHAPES["gemma-3-1b"], width=32, ffn_width=32, heads=1, head_size=16, vocab_size=517)
    engine = wb.Engine(random_model(tmp_path_factory, narrow), context=32768)
    random = np.random.default_rng(0)
    for _ in range(8):
        fill(engine, 4096 - 512, random)
        engine.prefill(tokens(512))
    allocated = sum(store.numbers.nbytes for store in engine._backend.stores)
    assert engine.length() == 32768 and engine.cache.nbytes == allocated <= 32768 * narrow.kv_bytes_per_token() / 4
