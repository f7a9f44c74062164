"""How often the statistics err, on seeded timings whose truth is known."""

import numpy as np
import pytest
from scipy import stats

from workbench.results import comparison
from workbench.results.format import Measurement, Results
from workbench.results.runs import Run
from workbench.results.statistics import difference, holds_one, interval, ratio_text


def row(samples, **fields):
    return Measurement(
        **{"experiment": "e", "arm": "a", "metric": "m", "unit": "ms", "samples": list(samples)} | fields
    )


def test_the_interval_is_scipys():
    ratios = [1.2, 1.5, 1.1, 1.4, 1.3]
    assert interval(ratios) == pytest.approx(np.exp(stats.ttest_1samp(np.log(ratios), 0).confidence_interval()))
    assert interval([1.2]) is None and interval([2, 2]) == pytest.approx((2, 2))


@pytest.mark.parametrize("rounds", [2, 3, 5, 20])
def test_one_interval_in_twenty_misses_the_truth(rounds):
    ratios = np.random.default_rng(0).lognormal(0, 0.1, (1000, rounds))
    assert 0.035 < np.mean([not holds_one(interval(own)) for own in ratios]) < 0.06


def test_the_words_say_when_a_run_cannot_tell():
    assert "cannot tell" in ratio_text([0.9, 1.3, 1.1]) and "cannot tell" in ratio_text([5])
    assert ratio_text([2.0, 2.1, 1.9]) == "2.00× (95% interval 1.76× to 2.26×)"


def quiet(random):
    return random.normal(0, 0.04)


def with_slow_spells(random):
    """As on a shared virtual machine, where one run in seven is half as slow again, and nothing shows why."""
    return random.normal(0, 0.06) + 0.4 * (random.random() < 1 / 7)


def restless(random):
    """Runs often differ by 40%."""
    return random.normal(0, 0.2)


def verdict(random, factor, drift, passes):
    def results(factor):
        samples = factor * np.exp(drift(random) + random.normal(0, 0.05, 3))
        return Results("l", "", {}, {}, [row(samples)])

    runs = [Run("a", results(1)), Run("b", results(factor))]
    while len(runs[0].reruns) < passes - 1 and comparison.needs_rerun(runs):
        runs[0].reruns.append(results(1))
        runs[1].reruns.append(results(factor))
    ((_, entry),) = comparison.compare(runs).values()
    return entry.verdict


@pytest.mark.parametrize(
    ("drift", "passes", "power"), [(quiet, 7, 0.95), (with_slow_spells, 7, 0.7), (restless, 7, 0.35)]
)
def test_at_most_one_in_twenty_is_a_false_claim_and_30_percent_is_found(drift, passes, power):
    random = np.random.default_rng(0)
    assert np.mean([verdict(random, 1, drift, passes) != "within noise" for _ in range(300)]) <= 0.05
    assert np.mean([verdict(random, 1.3, drift, passes) == "higher" for _ in range(100)]) >= power


def test_single_runs_say_nothing_of_the_noise_however_far_apart():
    random = np.random.default_rng(0)
    assert {verdict(random, factor, quiet, 1) for factor in (1, 1.4, 10)} == {"noise unknown"}
    assert verdict(random, 10, quiet, 2) == "higher"


def test_between_runs_that_drift_the_interval_is_scipys():
    ours, theirs = [1.0, 1.4, 1.2], [2.0, 2.9]
    found = difference([row([value]) for value in ours], [row([value]) for value in theirs])
    assert (found.low, found.high) == pytest.approx(
        np.exp(stats.ttest_ind(np.log(ours), np.log(theirs)).confidence_interval(0.98))
    )


def test_a_disturbed_run_claims_nothing_and_a_quiet_rerun_stands_in():
    def results(value, disturbed=False):
        return Results("l", "", {}, {}, [row([value, 1.01 * value], disturbed=disturbed)])

    runs = [Run("a", results(1)), Run("b", results(25, disturbed=True))]
    ((_, entry),) = comparison.compare(runs).values()
    assert entry.verdict == "cannot tell: disturbed" and comparison.needs_rerun(runs)
    runs[1].reruns.append(results(1))
    ((_, entry),) = comparison.compare(runs).values()
    assert (entry.verdict, entry.ratio) == ("noise unknown", 1) and comparison.needs_rerun(runs)
    for run in runs:
        run.reruns.append(results(1))
    ((_, entry),) = comparison.compare(runs).values()
    assert (entry.verdict, entry.ratio) == ("within noise", 1)
