"""Conditioning on labels of any kind, against integrals over a random intercept."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from metadeconf.gp.conditioning import Latent, Propagation
from metadeconf.gp.likelihoods import Count, Labels, Normal, Positive, Rating

NOISE, GRID = 0.1, np.linspace(-5, 5, 2001)


def intercept(likelihood, y, sides=None, weights=None, zeros=0.0):
    """Returns the posterior mean and variance of a level of unit variance, and the surprises."""
    ones = np.ones(len(y))
    prior = Latent(np.outer(ones, ones), 0 * ones, NOISE * ones, zeros * ones, np.array([3.5]))
    labels = Labels(np.array(y, float), sides and np.array(sides))
    weights = ones if weights is None else np.array(weights, float)
    posterior, surprise = Propagation(8).condition(likelihood, prior, labels, weights)
    change, variance = posterior.at(ones[:, None], np.ones(1))
    return change.item(), variance.item(), surprise, posterior.log_evidence


@pytest.mark.parametrize(
    ("likelihood", "y", "sides", "zeros"),
    [
        (Normal(), [0.3, 0.9, 0.5], None, 0),
        (Normal(), [1, 1, 1, 0.8], [1, 1, 1, 0], 0),
        (Normal(), [-0.5, -0.5], [-1, -1], 0),
        (Rating(), [5, 4, 5, 4], None, 0),
        (Count(), [4, 9, 2, 5], None, 0),
        (Count(), [12, 0, 9, 0, 14], None, 0.3),
        (Positive(0.5, 0.0, True, center=0.5), [0, 0.2, 0], None, 0),
    ],
)
def test_the_posterior_and_the_evidence_are_those_of_the_integral(likelihood, y, sides, zeros):
    labels = Labels(np.array(y, float), sides and np.array(sides))
    chances = np.exp(likelihood.log_prob(GRID[:, None], np.full((len(GRID), 1), NOISE), labels))
    joint = stats.norm.pdf(GRID) * ((1 - zeros) * chances + zeros * (labels.values == 0)).prod(1)
    expected = np.average(GRID, weights=joint)
    mean, variance, _, evidence = intercept(likelihood, y, sides, zeros=zeros)
    assert mean == pytest.approx(expected, abs=0.06)
    assert variance == pytest.approx(np.average((GRID - expected) ** 2, weights=joint), rel=0.15)
    shared = len(y) * np.log(2 * np.pi) / 2
    assert evidence - shared == pytest.approx(np.log(np.trapezoid(joint, GRID)), abs=0.15)


@given(st.floats(1, 6), st.sampled_from([-1, 1]), st.integers(3, 12), st.integers(0, 99))
def test_one_wild_label_is_doubted_and_moves_nothing(digits, sign, count, seed):
    y = np.random.default_rng(seed).uniform(0.2, 0.8, count)
    mean, _, surprise, _ = intercept(Normal(), [*y, sign * 10**digits])
    assert mean == pytest.approx(intercept(Normal(), y)[0], abs=0.01)
    assert (surprise > 6).tolist() == [False] * count + [True]


def test_a_weight_counts_as_so_many_rows():
    weighted = intercept(Normal(), [0.2, 0.7, 9], weights=[1, 3, 0])
    assert weighted[:2] == pytest.approx(intercept(Normal(), [0.2, 0.7, 0.7, 0.7])[:2])
