"""The cost model's counts for the families beyond Llama, against what the reference backend really does."""

from collections import Counter

import pytest

import workbench as wb
from tests.support import tokens
from tests.tiny_models import HYBRIDS, TINY, tiny_model
from workbench import lab
from workbench.backends import reference, reference_hybrid
from workbench.cost.calibration import step_timers
from workbench.cost.step_model import Rates, StepModel
from workbench.cost.work import step_work
from workbench.engine.step import Step

DEPTH = 41  # beyond every tiny model's window and sparse budget


def counted_step(model, monkeypatch, rows, logit_rows):
    """Run a step, and count its bytes and FLOPs by kind of work, from the arrays that the maths is called with."""
    engine = wb.Engine(model, "reference", kv_type="f16")
    engine.prefill(tokens(DEPTH))
    size = Counter()
    flops = Counter()

    def matmul(x, weights):
        return "matrices", weights.nbytes, 2 * len(x) * weights.size

    def attention(q, k, v, visible, _):
        return "attention", 2 * visible.any(axis=0).sum() * (k[0].size + v[0].size), 4 * visible.sum() * q[0].size

    def choose_blocks(q, keys, lengths, block, _):
        return "choosing blocks", 2 * keys.size, 2 * (lengths // block).sum() * q[0].size

    def convolve(state, _x, taps, _spacing):
        return "recurrence", 2 * state.nbytes / rows, 2 * taps.size

    def delta_rule(state, *_):
        return "recurrence", 2 * state.nbytes / rows, 7 * state.size

    def watch(module, count):
        real = getattr(module, count.__name__)

        def counting(*arguments):
            kind, own_bytes, own_flops = count(*arguments)
            size[kind] += own_bytes
            flops[kind] += own_flops
            return real(*arguments)

        patch.setattr(module, count.__name__, counting)

    with monkeypatch.context() as patch:
        for count in (matmul, attention):
            watch(reference, count)
        for count in (choose_blocks, convolve, delta_rule):
            watch(reference_hybrid, count)
        wanted = [row >= rows - logit_rows for row in range(rows)]
        engine.step(Step(tokens(rows), range(DEPTH, DEPTH + rows), [0] * rows, wanted))
    return size, flops


def repeated_weights(model):
    """Where Gemma 4's values come from the keys' matrix, the engine multiplies by that twice. A step need not."""
    names = [name for name in model.tensors if name.endswith("attn_k.weight")]
    return sum(model.tensors[name].size for name in names if name.replace("_k.", "_v.") not in model.tensors)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("name", TINY)
def test_a_steps_work_is_what_the_reference_does(name, rows, monkeypatch):
    model = tiny_model(name)
    size, flops = counted_step(model, monkeypatch, rows, 1)
    work = step_work(model.config, "f32", rows, DEPTH)
    matrices = [work.pop("layers"), work.pop("logits")]
    assert sum(part.flops for part in matrices) + 2 * rows * repeated_weights(model) == flops.pop("matrices")
    assert {kind: part.flops for kind, part in work.items()} == flops
    matrix_bytes = size.pop("matrices") - 4 * repeated_weights(model)
    if rows == 1 or not model.config.experts:  # else it depends on which experts the rows choose
        assert sum(part.bytes for part in matrices) == matrix_bytes
    if rows > 1 and model.config.sparse_budget:  # likewise, on which blocks
        assert size.pop("attention") <= work.pop("attention").bytes
    assert {kind: part.bytes for kind, part in work.items()} == pytest.approx(dict(size))


@pytest.mark.parametrize(
    ("name", "own_parts"),
    [
        ("lfm2", {"recurrent matrices", "recurrence"}),
        ("qwen35moe", {"recurrence", "experts", "shared expert"}),
        ("gemma4moe", {"layer inputs", "experts", "shared expert"}),
        ("qwen4exp", {"recurrence", "choosing blocks", "mixing streams", "n-gram input"}),
    ],
)
def test_a_profile_has_the_familys_parts_and_all_its_work(name, own_parts, monkeypatch):
    model = tiny_model(name)
    engine = wb.Engine(model, kv_type="f16")
    engine.prefill(tokens(DEPTH))
    parts = lab.profile_step(engine, 3)
    assert own_parts <= parts.keys() and engine.length() == DEPTH
    assert all(part.seconds > 0 and (part.flops > 0) == (kind != "the rest") for kind, part in parts.items())
    config = model.config
    routers = 2 * config.experts * config.width * (3 * config.kv_layers + config.shared_kv_layers)
    assert sum(part.flops for part in parts.values()) + routers == counted_step(model, monkeypatch, 3, 1)[1].total()


def step_model(model):
    return StepModel("", model.config, lab.Cost.of(model), "f16", Rates(1e-3, 1e-4, 1e9, 1e9, 0.5, 1e8, 1e9))


@pytest.mark.parametrize("logit_rows", [0, 3])
@pytest.mark.parametrize("name", ["gemma4", "qwen35"])
def test_a_steps_size_follows_its_rows_with_logits(name, logit_rows, monkeypatch):
    model = tiny_model(name)
    size, flops = counted_step(model, monkeypatch, 7, logit_rows)
    steps = step_model(model)
    cost = steps.cost
    repeated = repeated_weights(model)
    assert cost.layer_bytes + cost.output_bytes_for(logit_rows) + 4 * repeated == size.pop("matrices")
    assert 2 * (7 * (cost.layer_weights + repeated) + logit_rows * cost.output_weights) == flops.pop("matrices")
    assert steps.size_of([(7, DEPTH, logit_rows)])[3:] == pytest.approx((size.total(), flops.total()))


@pytest.mark.parametrize("name", TINY)
def test_many_decode_steps_at_once_take_the_times_of_single_ones(name):
    steps = step_model(tiny_model(name))
    singles = [steps.seconds_of([(1, depth + step, 1) for depth in (0, 9, 70)]) for step in range(40)]
    assert steps.decode_seconds([0, 9, 70], 40) == pytest.approx(singles, rel=1e-12)


@pytest.mark.parametrize("name", TINY)
def test_an_estimate_counts_the_memory_that_an_engine_allocates(name):
    model = tiny_model(name)
    found = wb.estimate(model, "rtx-4090", context=100, concurrency=5)
    engine = wb.Engine(model, "reference", 500, kv_type="f16", state_slots=5)
    assert found.cache_bytes + found.state_bytes == engine.cache.nbytes
    assert found.memory_bytes == found.weight_bytes + engine.cache.nbytes + found.working_bytes
    assert ("of recurrent states" in repr(found)) == ("no recurrent layer" in repr(found)) == (name in HYBRIDS)
    assert ("only looked up" in repr(found)) == ("per_layer_token_embd.weight" in model.tensors)


def test_states_can_decide_whether_a_hybrid_fits():
    found = wb.estimate("qwen3.5-0.8b", wb.Device(4, 300, 30), "q4_k_m", context=256, concurrency=200)
    assert found.memory_bytes - found.state_bytes < found.device.usable_bytes and not found.fits


@pytest.mark.parametrize("name", ["lfm2", "gemma4moe", "qwen4exp"])
def test_calibration_runs_no_more_sequences_than_the_engine_can(name):
    engine = wb.Engine(tiny_model(name), context=8, state_slots=12)
    fit = wb.calibrate(engine, seconds=0)
    most = max(len(shares) for shares, _ in fit.timed)
    assert (most, fit.max_sequences) == ((4, 4) if name in HYBRIDS else (20, 256))
    assert 0 < fit.seconds(1) < fit.seconds(rows=48, depth=700)


def test_a_timed_step_never_recomputes_a_state(monkeypatch):
    engine = wb.Engine(tiny_model("qwen35"), "reference", 8, state_slots=3, checkpoint_every=2)
    timers = step_timers(engine, [[(1, 9, 1)] * 5, [(6, 30, 1)] * 4, [(1, 1, 1), (4, 0, 0)]])
    monkeypatch.setattr(type(engine.cache), "_recompute_state", lambda *_: pytest.fail("A state was recomputed."))
    assert all(timer() > 0 for timer in timers * 2)
