"""Each likelihood's distribution, against sums, integrals and SciPy."""

import dataclasses

import chex
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from metadeconf.gp.distributions import Categorical, Predictive
from metadeconf.gp.likelihoods import Count, Labels, Normal, Positive, Proportion, Rating
from metadeconf.gp.likelihoods.several import Several

CONTINUOUS = [
    Normal(center=3, spread=2),
    Positive(0.0, 1e-9, center=1, spread=0.7),
    Positive(0.5, 0.0, center=9, spread=0.7),
    Proportion(100.0, 1e-9, spread=0.8),
]
DISCRETE = {Count(center=1, spread=0.8): np.arange(3000.0), Rating(): np.arange(1.0, 6)}
EVERY = [*CONTINUOUS, *DISCRETE, Positive(0.5, 0.0, True, center=1), Proportion(1.0, 0.3, True)]
for_every_likelihood = pytest.mark.parametrize(
    "likelihood", EVERY, ids=lambda likelihood: likelihood.description
)


def belief(likelihood, count, mean=0.2, zeros=0.0):
    """The same mixture of two components for each of `count` labels."""
    parts = ([0.7, 0.3], [mean, mean - 0.5], [0.3, 0.8])
    arrays = (np.array(part)[None, :, None].repeat(count, 2) for part in parts)
    return Predictive(likelihood, *arrays, np.full((1, count), zeros * likelihood.has_extra_zeros))


@pytest.mark.parametrize("likelihood", CONTINUOUS, ids=lambda likelihood: likelihood.description)
def test_a_density_integrates_to_the_cdf_and_the_mean(likelihood):
    y = likelihood.inverse(np.linspace(-8, 8, 20_001))[None]
    predictive = belief(likelihood, y.size)
    density = np.exp(predictive.log_prob(Labels(y)))
    below = integrate.cumulative_trapezoid(density, y, initial=0)
    np.testing.assert_allclose(below, predictive.cdf(y), atol=1e-4)
    assert integrate.trapezoid(y * density, y)[0] == pytest.approx(
        predictive.mean()[0, 0], rel=1e-3
    )


@pytest.mark.parametrize("likelihood", DISCRETE, ids=lambda likelihood: likelihood.name)
def test_probabilities_add_up_to_the_cdf_and_the_mean(likelihood):
    y = DISCRETE[likelihood][None]
    predictive = belief(likelihood, y.size, zeros=0.2)
    chances = np.exp(predictive.log_prob(Labels(y)))
    np.testing.assert_allclose(chances.cumsum(1), predictive.cdf(y), atol=1e-9)
    assert (chances.sum(), (chances * y).sum()) == pytest.approx((1, predictive.mean()[0, 0]))


def test_a_count_is_negative_binomial_with_about_the_mean_logarithm_of_its_rate():
    y, mean, variance = np.array([0.0, 3, 5000]), np.array([-1, 1, 8.4]), np.array([0.5, 0.2, 0.01])
    shape, rate = 1 / variance + 0.5, Count().expected(mean, variance)
    expected = stats.nbinom.logpmf(y, shape, shape / (shape + rate))
    np.testing.assert_allclose(Count().log_prob(mean, variance, Labels(y)), expected)
    np.testing.assert_allclose(special.digamma(shape) + np.log(rate / shape), mean, atol=0.02)


@for_every_likelihood
@given(level=st.floats(0.01, 0.99), mean=st.floats(-4, 4))
def test_a_quantile_is_the_least_possible_label_that_reaches_its_level(likelihood, level, mean):
    predictive = belief(likelihood, 1, mean, zeros=0.1)
    found = predictive.quantile(level)
    assert likelihood.allows(found).all()
    assert predictive.cdf(found) >= level - 1e-9
    assert predictive.cdf(found - 1e-4 * np.abs(found) - 1e-4) < level


@for_every_likelihood
def test_samples_have_the_mean_and_bounds_have_the_tails(likelihood):
    predictive = belief(likelihood, 4000, zeros=0.1)
    drawn = predictive.sample(np.random.default_rng(0))
    assert drawn.mean() == pytest.approx(predictive.mean()[0, 0], abs=4 * drawn.std() / 4000**0.5)
    edge = predictive.quantile(0.6)
    for side in (-1, 1):
        chance = np.exp(predictive.log_prob(Labels(edge, np.full(edge.shape, side))))[0, 0]
        assert chance == pytest.approx(np.mean(side * (drawn - edge) >= 0), abs=0.04)


@for_every_likelihood
@pytest.mark.parametrize("side", [-1, 0, 1])
def test_a_site_moves_a_belief_as_its_label_does_in_numpy_and_in_jax(likelihood, side):
    y, grid = likelihood.inverse(np.array([0.9])), np.linspace(-5, 5, 4001)
    arguments = np.array([0.1]), np.array([0.3]), Labels(y, np.array([side]))
    value, variance = likelihood.site(*arguments)
    weights = stats.norm.pdf(grid, 0.1, 0.3**0.5)
    if isinstance(likelihood, Count):
        count = stats.poisson(np.exp(grid * likelihood.spread + likelihood.center))
        weights *= [count.cdf(y), count.pmf(y), count.sf(y - 1)][side + 1]
    else:
        weights *= np.exp(likelihood.log_prob(grid, np.full_like(grid, 1e-4), arguments[2]))
    posterior = 0.1 + 0.3 * (value - 0.1) / (0.3 + variance)
    assert posterior[0] == pytest.approx(np.average(grid, weights=weights), abs=0.06)
    in_jax = likelihood.site(
        *map(jnp.asarray, arguments[:2]), Labels(*map(jnp.asarray, arguments[2]))
    )
    chex.assert_trees_all_close(in_jax, (value, variance), atol=1e-4, rtol=1e-3)


@given(st.floats(-25, 25), st.floats(1e-3, 100), st.sampled_from([0.0, 1, 7, 1e4]))
def test_a_counts_site_finds_the_mode_from_any_prior(mean, variance, y):
    value, extra = Count().site(np.array(mean), np.array(variance), Labels(np.array(y)))
    mode = mean + variance * (value - mean) / (variance + extra)
    assert (mode - mean) / variance == pytest.approx(y - np.exp(mode), rel=1e-3, abs=1e-3)


@for_every_likelihood
def test_the_deviance_is_least_at_the_mean(likelihood):
    y = belief(likelihood, 500).sample(np.random.default_rng(0))
    errors = [
        likelihood.deviance(y, y.mean() * factor + 0 * y).mean() for factor in (0.97, 1, 1.03)
    ]
    assert np.argmin(errors) == 1


def test_a_mixture_averages_its_parts_and_pooling_keeps_their_moments():
    parts = [belief(Count(), 6, 0.0, 0.3), belief(Count(), 6, 2.0)]
    mixed, y = (
        Predictive.mixture(parts, [np.array([[0.25]]), np.array([[0.75]])]),
        np.arange(6.0)[None],
    )
    for measure in (
        lambda predictive: predictive.mean(),
        lambda predictive: np.exp(predictive.log_prob(Labels(y))),
    ):
        np.testing.assert_allclose(
            measure(mixed), 0.25 * measure(parts[0]) + 0.75 * measure(parts[1])
        )
    parts = [belief(Normal(), 1, mean) for mean in (0.0, 2.0)]
    halves = Predictive.mixture(parts, [np.array([[0.5]])] * 2)
    np.testing.assert_allclose(Predictive.pooled(parts).moments(), halves.moments())
    classes = Categorical(np.tile([0.2, 0.8], (1, 4000, 1)))
    assert classes.sample(np.random.default_rng(0)).mean() == pytest.approx(0.8, abs=0.03)


def test_several_targets_each_keep_their_own_likelihood():
    parts = (Count(), Normal(center=-5))
    together = belief(Several(parts), 4)
    for place, part in enumerate(parts):
        alone = belief(part, 2)
        np.testing.assert_allclose(together.quantile(0.9)[:, place::2], alone.quantile(0.9))
        np.testing.assert_allclose(together.mean()[:, place::2], alone.mean())


@pytest.mark.parametrize(
    ("labels", "kinds"),
    [
        (np.linspace(-1, 1, 50), "normal"),
        (np.linspace(0, 1, 50), "normal positive proportion"),
        (np.linspace(3, 60, 50), "normal positive"),
        (np.r_[np.zeros(500), np.arange(15)], "count normal positive"),
        (np.arange(1.0, 6), "count normal positive rating"),
    ],
)
def test_only_kinds_that_could_have_given_the_labels_compete(labels, kinds):
    every = (Count, Normal, Positive, Proportion, Rating)
    assert " ".join(kind.name for kind in every if kind.candidates(labels)) == kinds


def test_a_mean_can_be_set():
    predictive = dataclasses.replace(
        belief(Normal(), 3), likelihood=Positive(0.25, 0.0, True, center=2)
    )
    wanted = np.array([[0.5, 10, 300]])
    np.testing.assert_allclose(predictive.with_mean(wanted).mean(), wanted, rtol=1e-4)


@for_every_likelihood
def test_a_prediction_that_diverged_has_no_confident_interval(likelihood):
    diverged = np.full((1, 2, 1), np.nan)
    distribution = Predictive(likelihood, diverged, diverged, diverged, diverged[:, 0])
    with np.errstate(invalid="ignore"):
        assert np.isnan([distribution.quantile(0.025), distribution.quantile(0.975)]).all()
