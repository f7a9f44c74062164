from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from workbench import lab
from workbench.cost.calibration import STEPS, Fit, fit_to_steps
from workbench.cost.step_model import Rates, prompt_steps

CONFIG = lab.SHAPES["smollm2-135m"]
TRUTH = Fit("", CONFIG, lab.Cost.of_shape(CONFIG, 2), "f16", Rates(1e-3, 1e-4, 2e10, 1.5e11, 0.4, 9e9, 7e10))


@pytest.mark.parametrize("window", [0, 1, 5, 40])
def test_a_steps_size_is_what_brute_force_counts(window):
    steps = replace(TRUTH, config=replace(CONFIG, window=window))
    for rows, depth in np.random.default_rng(0).integers([1, 0], 30, (50, 2)).tolist():
        seen = [{c for c in range(p + 1) if not window or p - c < window} for p in range(depth, depth + rows)]
        expected = (1, rows, 1, len(set.union(*seen)) * steps.cell_bytes, sum(map(len, seen)) * 4 * 30 * 9 * 64)
        assert steps.size_of([(rows, depth, 1)]) == expected


def test_only_a_prompts_last_step_has_logits():
    assert prompt_steps(10, 4, depth=3) == [(4, 3, 0), (4, 7, 0), (2, 11, 1)]


@pytest.mark.parametrize(("noise", "outlier", "allowed"), [(0, 1, 0.01), (0.03, 1, 0.06), (0.03, 3, 0.1)])
def test_the_fit_predicts_new_steps_of_a_known_machine(noise, outlier, allowed):
    factors = np.exp(np.random.default_rng(0).normal(0, noise, len(STEPS)))
    factors[5] *= outlier
    timed = [(tuple(shares), factor * TRUTH.seconds_of(shares)) for shares, factor in zip(STEPS, factors, strict=True)]
    fit = fit_to_steps(replace(TRUTH, rates=Rates(1e-3, 0, 1, 1, 1, 1, 1), timed=timed))
    for step in [(1, 0, 1), (1, 4096, 1), (1, 512, 16), (16, 100, 4), (512, 0, 1), (256, 4096, 1)]:
        assert fit.seconds(*step) == pytest.approx(TRUTH.seconds(*step), rel=allowed)
    assert noise / 3 <= fit.error <= allowed


@pytest.mark.parametrize("options", [{}, {"kv_type": "q8_0"}, {"backend": "torch", "device": "cpu"}])
def test_calibrating_leaves_the_engine_alone(options):
    engine = wb.Engine(wb.load("synth:tiny", "q8_0"), context=8, **options)
    engine.prefill([1, 2, 3])
    fit = wb.calibrate(engine, seconds=0)
    assert engine.length() == 3 and fit.kv_type == engine.kv_type and "left out" in repr(fit)
    assert 0 < fit.seconds(1) < fit.seconds(rows=48, depth=700) < fit.seconds(rows=48, depth=700, sequences=2)
    assert fit.was_fitted_to(1, 37) and not fit.was_fitted_to(1, 0)
    with pytest.raises(wb.WorkbenchError, match="rows must be"):
        fit.seconds(rows=0)
