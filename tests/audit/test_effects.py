"""Ratios of errors and their intervals, against closed forms and simulated truth."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from metadeconf.audit.effects import Effect, mean_ratio, typical_ratio


@given(st.integers(0, 1000), st.integers(5, 50))
def test_a_paired_typical_ratio_is_a_t_interval_on_the_logarithms(seed, tasks):
    higher, lower = np.random.default_rng(seed).lognormal(size=(2, tasks))
    test = stats.ttest_rel(np.log(higher), np.log(lower))
    expected = np.expm1([np.log(higher / lower).mean(), *test.confidence_interval()])
    assert typical_ratio(higher, lower, floor=1e-12) == pytest.approx(expected)


def test_tasks_that_lack_a_condition_are_compared_unpaired():
    first, second = np.random.default_rng(0).normal(size=(2, 30))
    gap = np.full(30, np.nan)
    found = typical_ratio(np.exp(np.r_[first, gap]), np.exp(np.r_[gap, second]), floor=1e-12)
    error = np.hypot(stats.sem(first), stats.sem(second))
    assert found.margin == pytest.approx(stats.t.ppf(0.975, 29) * error)
    assert np.log1p(found.value) == pytest.approx(first.mean() - second.mean())


def test_pairing_shows_a_small_effect_among_tasks_of_very_different_scales():
    random = np.random.default_rng(0)
    lower = random.lognormal(0, 3, 100) * random.lognormal(0, 0.1, (2, 100))
    found = typical_ratio(1.1 * lower[0], lower[1], np.median(lower))
    assert 0.03 < found.low < 0.1 < found.high < 0.17


@pytest.mark.parametrize("luck", [0, 0.15])
def test_a_costs_interval_holds_the_truth_whatever_the_luck_of_training(luck):
    random, folds, held = np.random.default_rng(0), np.arange(120) % 4, 0
    for _ in range(300):
        errors = random.gamma(2, size=120) * random.gamma(8, size=(2, 120))
        errors *= random.lognormal(0, luck, (2, 4))[:, folds]
        cost = mean_ratio(1.3 * errors[0], errors[1], folds)
        held += cost.low < 0.3 < cost.high
    assert 0.92 < held / 300 < 0.995


def test_an_effect_is_turned_round_widened_and_rounded():
    cost = Effect(1.0, 0.25, 3.0)
    assert cost.as_saving == (0.5, 0.2, 0.75)
    assert cost.with_more_tasks(2) == (1.0, 0.125, 3.0)
    assert Effect(-0.2, -0.3, -0.1).with_more_tasks(2) == (-0.2, -0.3, -0.05)
    assert str(Effect(0.184, -0.004, 12.34)) == "18% (0% to 1,200%)"
