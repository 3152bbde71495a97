"""The mixture and the Gaussian process, against the joint normal that SciPy evaluates."""

import chex
import jax
import numpy as np
import pytest
from helpers import KEY, build, in_float64, make_episodes, take, with_part_params
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats
from scipy.spatial.distance import cdist

import metadeconf as md
from metadeconf.base.predictive import Gaussians
from metadeconf.gp.kernels import tanimoto
from metadeconf.gp.linear_heads import noise_variance

SUPPORT, QUERY, TARGETS = 4, 5, 2
LINEAR = md.models.mlp(())


def conditioned(covariance, mean, y):
    """Given the first rows' labels: the others' mean and variance, and the log evidence."""
    known, between = covariance[:SUPPORT, :SUPPORT], covariance[SUPPORT:, :SUPPORT]
    gain, residuals = between @ np.linalg.inv(known), y - mean[:SUPPORT]
    return (
        mean[SUPPORT:] + gain @ residuals,
        np.diag(covariance[SUPPORT:, SUPPORT:] - gain @ between.T),
        stats.multivariate_normal(cov=known).logpdf(residuals.T).sum(),
    )


def with_random_params(episodes, backbone):
    learner, state = build(episodes, model=LINEAR, backbone=backbone, inner=md.InnerLoop())
    random, state = np.random.default_rng(1), in_float64(state)
    params = jax.tree.map(lambda leaf: random.normal(size=leaf.shape) / 2, state.params["parts"][0])
    return learner, with_part_params(state, 0, params), params


def assert_matches(learner, state, episodes, weights, means, variances, likelihood_weight):
    support, query = take(episodes, 0)
    adapted, deviations = md.adapt(learner, state, support), np.sqrt(variances)[..., None]
    expected = np.einsum("k,krn->rn", weights, means)
    np.testing.assert_allclose(md.predict(learner, adapted, query.x), expected, atol=1e-9)

    ends = np.asarray(md.predict_distribution(learner, adapted, query.x, level=0.8))
    chex.assert_shape(ends, (QUERY, TARGETS, 2))
    for end, share in enumerate((0.1, 0.9)):
        below = np.einsum("k,krn->rn", weights, stats.norm.cdf(ends[..., end], means, deviations))
        np.testing.assert_allclose(below, share, atol=1e-8)

    density = weights @ stats.norm.pdf(query.y, means, deviations).prod(-1)
    loss = np.mean((expected - query.y) ** 2) - likelihood_weight * np.log(density).mean() / TARGETS
    assert md.meta_loss(learner, state, KEY, episodes) == pytest.approx(loss)


def test_the_mixture_weighs_each_heads_posterior_by_its_evidence(float64):
    episodes = make_episodes(tasks=1, targets=TARGETS, dtype="f8")
    learner, state, params = with_random_params(episodes, md.mixture(3, 2, likelihood_weight=0.7))
    x = np.concatenate([rows.x[0] for rows in episodes])
    noise = float(noise_variance(params["log_noise"])) * np.eye(len(x))
    bases = [x @ params["kernel"][:, head] + params["bias"][head] for head in range(3)]
    zero, y = np.zeros((len(x), TARGETS)), episodes.support.y[0]
    fits = [conditioned(basis @ basis.T + noise, zero, y) for basis in bases]
    means, variances, evidence = map(np.array, zip(*fits, strict=True))
    weights = special.softmax(evidence + params["log_prior"])
    assert_matches(learner, state, episodes, weights, means, variances, 0.7)


@pytest.mark.parametrize("bits", [None, range(1, 9)])
def test_the_gaussian_process_conditions_its_prior_on_the_support_set(float64, bits):
    drawn = make_episodes(tasks=1, row=(9,), targets=TARGETS, dtype="f8")
    episodes = md.Episodes(*(rows._replace(x=(rows.x > 0) * 1.0) for rows in drawn))
    learner, state, params = with_random_params(episodes, md.gaussian_process(tanimoto=bits))
    x, scales = np.concatenate([rows.x[0] for rows in episodes]), np.exp(params["log_scales"])
    covariance = scales[0] + scales[1] * x @ x.T / 9
    covariance += float(noise_variance(params["log_noise"])) * np.eye(len(x))
    if bits:
        covariance += scales[2] * (1 - cdist(x[:, 1:], x[:, 1:], "jaccard"))
    mean, variance, _ = conditioned(covariance, x @ params["mean"], episodes.support.y[0])
    assert_matches(learner, state, episodes, np.ones(1), mean[None], variance[None], 1.0)


def test_an_empty_fingerprint_is_like_nothing():
    bits = np.array([[0, 0, 0], [1, 1, 0], [0, 1, 1]], "f4")
    np.testing.assert_allclose(tanimoto(bits, bits), [[0, 0, 0], [0, 1, 1 / 3], [0, 1 / 3, 1]])


@given(seed=st.integers(0, 999))
def test_a_quantile_is_the_root_of_the_distribution_function(seed):
    random = np.random.default_rng(seed)
    weights, means = random.dirichlet(np.ones(3)), 3 * random.normal(size=3)
    deviations = random.uniform(0.5, 2, 3)
    found = Gaussians(np.log(weights), means[None, :, None], deviations[None] ** 2).quantile(0.975)
    root = optimize.brentq(
        lambda y: weights @ stats.norm.cdf(y, means, deviations) - 0.975, -50, 50
    )
    assert found.item() == pytest.approx(root, abs=1e-3)


@pytest.mark.parametrize("backbone", [md.mixture(2, 2), md.gaussian_process()])
def test_classes_are_refused(backbone):
    with pytest.raises(md.InputError, match="models numbers, not classes"):
        md.learner(LINEAR, md.classification(3), backbone=backbone)


def test_the_tanimoto_kernel_refuses_what_it_cannot_read():
    backbone = md.gaussian_process(tanimoto=[3])
    with pytest.raises(md.InputError, match="query_mixup mixes rows inside the network"):
        md.learner(LINEAR, md.regression(), backbone=backbone, regularizers=md.query_mixup())
    with pytest.raises(md.InputError, match="column 3 is not in the input"):
        build(make_episodes(), backbone=backbone)
