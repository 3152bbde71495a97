"""The task prior, against the joint normal, a mixed model and a plain optimiser."""

import chex
import jax
import numpy as np
import optax
import pytest
from helpers import KEY, build, in_float64, loss_and_gradient, make_episodes, take, with_part_params
from jax.flatten_util import ravel_pytree
from scipy import optimize, special, stats
from scipy.spatial.distance import cdist

import metadeconf as md
from metadeconf.gp.conditioning import given_classes

LINEAR = md.models.mlp(())
SUPPORT = 4


def random_prior(episodes, backbone, ways=None):
    learner, state = build(episodes, model=LINEAR, backbone=backbone, ways=ways)
    random, state = np.random.default_rng(1), in_float64(state)
    params = jax.tree.map(lambda leaf: random.normal(size=leaf.shape) / 4, state.params["parts"][0])
    return learner, with_part_params(state, 0, params), params


def predicted(learner, state, episodes):
    support, query = take(episodes, 0)
    adapted = md.adapt(learner, state, support)
    return md.predict(learner, adapted, query.x), md.predict_distribution(learner, adapted, query.x)


def test_it_is_the_mixture_of_the_joint_normals_that_the_docstring_describes(float64):
    episodes = make_episodes(tasks=1, row=(5,), dtype="f8")
    learner, state, params = random_prior(episodes, md.task_prior(2, 2, time=[0], outputs=[3, 4]))
    x, y = np.concatenate([rows.x[0] for rows in episodes]), episodes.support.y[0, :, 0]
    slopes, smooth, rough = np.exp(3 * params["kernel"]["log_relevance"]) / 5**0.5
    learned, amplitude = x @ params["basis"], np.exp(2 * np.tanh(x @ params["amplitude"] / 2))
    far, lags = cdist(3 * rough * x, 3 * rough * x), cdist(x[:, :1], x[:, :1])
    local = [
        0.1 * np.exp(-cdist(smooth * x, smooth * x, "sqeuclidean") / 2),
        0.05 * (1 + far) * np.exp(-far),
        0.1 * np.exp(-lags * np.exp(3 * params["kernel"]["log_decay"])),
    ]
    terms = [0.3 + 0 * far, 0.05 * (slopes**2 * x) @ x.T, learned @ learned.T]
    terms += [np.outer(amplitude, amplitude) * term for term in local]
    loadings = x[:, 3:] @ params["kernel"]["loadings"]
    shared_mean = x @ (params["mean"] + params["linear"]) + x[:SUPPORT].mean(0) @ params["context"]
    means, variances, evidence = [], [], []
    for kind in range(2):
        mean = (shared_mean + params["intercepts"][kind] + learned @ params["offsets"][kind])[:, 0]
        noise = (
            np.exp(3 * params["log_noise"][kind] + 2 * np.tanh(x @ params["noise"] / 2)) / 4 + 1e-4
        )
        joint = np.tensordot(np.exp(3 * params["log_scales"][kind]), terms, 1) * (
            loadings @ loadings.T
        )
        joint += np.diag(noise)
        known, between = joint[:SUPPORT, :SUPPORT], joint[SUPPORT:, :SUPPORT]
        gain = between @ np.linalg.inv(known)
        means.append(mean[SUPPORT:] + gain @ (y - mean[:SUPPORT]))
        variances.append(np.diag(joint[SUPPORT:, SUPPORT:] - gain @ between.T))
        evidence.append(stats.multivariate_normal(mean[:SUPPORT], known).logpdf(y))
    weights = special.softmax(params["log_shares"] + evidence)
    values, ends = predicted(learner, state, episodes)
    chex.assert_shape([values, ends], [(5, 1), (5, 1, 2)])
    np.testing.assert_allclose(values[:, 0], weights @ means, atol=1e-8)
    below = weights @ stats.norm.cdf(ends[:, 0, 1], means, np.sqrt(variances))
    np.testing.assert_allclose(below, 0.975, atol=1e-7)


def test_it_holds_a_random_intercept_around_a_given_mean(float64):
    episodes = make_episodes(tasks=1, dtype="f8")
    learner, state, params = random_prior(episodes, md.task_prior(1, 1, mean=[2]))
    params = jax.tree.map(np.zeros_like, params) | {
        "log_scales": np.array([[0.0, -20, -20, -20, -20]])
    }
    (x, y, *_), query = take(episodes, 0)
    shrinkage = 0.3 / (0.3 + (0.25 + 1e-4) / SUPPORT)
    expected = query.x[:, 2] + shrinkage * (y[:, 0] - x[:, 2]).mean()
    values, _ = predicted(learner, with_part_params(state, 0, params), episodes)
    np.testing.assert_allclose(values[:, 0], expected, atol=1e-9)


@pytest.mark.parametrize("ways", [2, 3])
def test_the_class_posterior_tends_to_the_mode_and_ignores_padding(float64, ways):
    random = np.random.default_rng(ways)
    basis, mean = random.normal(size=(7, 3)) / 2, random.normal(size=(7, ways))
    y, mask = np.eye(ways)[random.integers(ways, size=7)], np.arange(7) < 6

    def loss(flat):
        logits = mean + basis @ flat.reshape(3, ways)
        return flat @ flat / 2 - (y * special.log_softmax(logits, -1))[mask].sum()

    mode = basis @ optimize.minimize(loss, np.zeros(3 * ways), tol=1e-9).x.reshape(3, ways)
    for steps, tolerance in ((2, 0.03 if ways == 2 else 0.25), (20, 1e-5)):
        found = given_classes(basis @ basis.T, mean, y, mask, steps)
        np.testing.assert_allclose(basis @ basis.T @ found.weights, mode, atol=tolerance)


def test_the_meta_gradient_matches_finite_differences(float64):
    episodes = make_episodes(tasks=2, ways=2, dtype="f8")
    learner, state, _ = random_prior(episodes, md.task_prior(2, 2), ways=2)
    flat, unravel = ravel_pytree(state.params)
    direction = np.random.default_rng(0).normal(size=flat.shape)
    up, down = (
        md.meta_loss(learner, state.replace(params=unravel(flat + step * direction)), KEY, episodes)
        for step in (1e-6, -1e-6)
    )
    gradient = ravel_pytree(loss_and_gradient(learner, state, episodes)[1])[0]
    assert float(gradient @ direction) == pytest.approx(float(up - down) / 2e-6, rel=1e-5)


def test_many_repeated_rows_without_noise_stay_finite_in_float32():
    row = np.full((1, 300, 3), 4, "f4")
    episodes = md.Episodes(*[md.Rows(row, row[..., :1])] * 2)
    learner, state = build(episodes, model=LINEAR, backbone=md.task_prior(1))
    params = state.params["parts"][0]
    exact = with_part_params(
        state,
        0,
        params | {"log_noise": params["log_noise"] - 20, "log_scales": params["log_scales"] + 2},
    )
    np.testing.assert_allclose(predicted(learner, exact, episodes)[0], 4, atol=0.01)


def test_columns_that_cannot_serve_are_refused():
    for options, message in (({"time": [3]}, "not in the input"), ({"mean": [0, 1]}, "for each")):
        with pytest.raises(md.InputError, match=message):
            build(make_episodes(), backbone=md.task_prior(**options))
    with pytest.raises(md.InputError, match="mixes rows inside the network"):
        build(make_episodes(), md.metamix(), backbone=md.task_prior())


@pytest.mark.slow
def test_on_counts_it_learns_the_posterior_mean_of_a_gamma_poisson_model():
    random, shape, scale = np.random.default_rng(0), 3, 2
    y = random.poisson(random.gamma(shape, scale, (400, 1, 1)), (400, 8, 1)).astype("f4")
    episodes = md.Episodes(*(md.Rows(0 * part, part) for part in np.split(y, 2, axis=1)))
    backbone = md.task_prior(1, 1, likelihood=md.likelihoods.Count().fitted(y))
    learner = md.learner(LINEAR, md.regression(), backbone=backbone, optimizer=optax.adam(0.03))
    state = md.train(learner, [episodes], key=KEY, steps=80)

    def predict(support):
        return md.predict(learner, md.adapt(learner, state, support), support.x[:1])

    predictions = jax.jit(jax.vmap(predict))(episodes.support)
    chex.assert_shape(predictions, (400, 1, 1))
    exact = (shape + y[:, :4].sum(1)) / (1 / scale + 4)
    assert np.abs(predictions[:, 0] / exact - 1).mean() < 0.06


def test_a_bound_moves_the_prediction_beyond_it():
    rows = md.Rows(np.zeros((1, 4, 2), "f4"), np.full((1, 4, 1), 2, "f4"))
    backbone = md.task_prior(1, 1, bound=1, likelihood="positive")
    learner, state = build(md.Episodes(rows, rows), model=LINEAR, backbone=backbone)
    at_most, exact, at_least = (
        md.predict(learner, md.adapt(learner, state, md.Rows(x, rows.y[0])), rows.x[0, :1]).item()
        for x in (rows.x[0] + np.array([0, side], "f4") for side in (-1, 0, 1))
    )
    assert 0 < at_most < exact < at_least
