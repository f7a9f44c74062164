"""Replacing the reference's functions. `tests/model/test_families.py` compares it with transformers."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.conftest import ODD
from tests.support import all_logits, random_model, tokens
from workbench.backends import reference


def logits(model, **replacements):
    return all_logits(wb.Engine(model, wb.Reference(**replacements)), tokens(20))


@pytest.mark.parametrize("name", reference.REPLACEABLE)
def test_each_function_can_be_replaced(model, tmp_path_factory, name):
    if changes := {"geglu": {"architecture": "gemma3"}, "route": {"experts": 4, "experts_used": 2}}.get(name):
        model = random_model(tmp_path_factory, replace(ODD, **changes))
    own = getattr(wb.Reference, name)
    assert np.array_equal(logits(model, **{name: own}), logits(model))
    factor = -1 if name == "geglu" else 0.5  # a norm follows, which would undo the half
    assert np.abs(logits(model, **{name: lambda *arguments: factor * own(*arguments)}) - logits(model)).max() > 0.1


def test_attention_gets_one_sequence_in_position_order(model):
    seen = []

    def mine(q, k, v, visible, scale):
        seen.append((q.shape, k.shape, v.shape, visible.tolist(), scale))
        result = wb.Reference.attention(q, k, v, visible, scale)
        for array in (q, k, v, visible):
            array[:] = 0  # which must reach neither the cache nor the next layer
        return result

    engines = [wb.Engine(model, backend) for backend in (wb.Reference(attention=mine), "reference")]
    for engine in engines:
        engine.prefill([5], seq=1)
    seen.clear()
    step = wb.Step([1, 2, 3], [1, 0, 2], [1, 0, 1], [True] * 3)
    assert np.array_equal(*(engine.step(step) for engine in engines))
    assert seen[:2] == [
        ((2, 6, 24), (3, 2, 24), (3, 2, 24), [[True, True, False], [True] * 3], 1 / np.sqrt(24)),
        ((1, 6, 24), (1, 2, 24), (1, 2, 24), [[True]], 1 / np.sqrt(24)),
    ]


def test_a_window_of_ones_own_equals_the_models(model):
    def windowed(q, k, v, visible, scale):
        own = visible.sum(axis=1, keepdims=True) - 1
        return wb.Reference.attention(q, k, v, visible & (np.arange(len(k)) > own - 4), scale)

    np.testing.assert_allclose(logits(model, attention=windowed), logits(model.with_window(4)), atol=1e-5)


@pytest.mark.parametrize(("mine", "cause"), [(lambda *_: None, "returned None"), (lambda q, *_: q[0], r"\(3, 6, 24\)")])
def test_a_wrong_result_is_named_and_changes_nothing(model, mine, cause):
    engine = wb.Engine(model, wb.Reference(attention=mine))
    with pytest.raises(wb.WorkbenchError, match=cause):
        engine.prefill([1, 2, 3])
    assert engine.length() == 0


def test_a_wrong_replacement_is_refused():
    with pytest.raises(wb.WorkbenchError, match="matmul, norm, rope, attention, swiglu"):
        wb.Reference(atention=print)
    with pytest.raises(wb.WorkbenchError, match="must be a function"):
        wb.Reference(norm=3)


def test_the_scheduler_runs_on_it(model):
    scheduler = wb.Scheduler(wb.Engine(model, "reference"), budget=4)
    requests = [scheduler.submit(tokens(9, seed), 5) for seed in range(3)]
    scheduler.run()
    alone = [list(wb.Generation(wb.Engine(model), own.prompt, own.params)) for own in requests]
    assert [request.tokens for request in requests] == alone
