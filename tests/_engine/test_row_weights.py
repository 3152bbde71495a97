"""The gradient with respect to a row's weight holds where that weight is 0."""

import jax
import numpy as np
import pytest
from helpers import KEY, build, in_float64, make_episodes

import metadeconf as md

BACKBONES = {
    "maml": (md.maml(), None),
    "maml on classes": (md.maml(), 2),
    "protonet": (md.protonet(), 2),
    "ridge": (md.ridge(), None),
    "gaussian_process": (md.gaussian_process(), None),
    "mixture": (md.mixture(2, 2), None),
    "in_context": (md.in_context(4, 1, 2), None),
    # With several components, the evidence jumps as a row gains any weight.
    "task_prior": (md.task_prior(components=1), None),
    "task_prior on classes": (md.task_prior(2, 2), 2),
}


def loss_of_weights(learner, state, episodes, role="support"):
    def loss(weights):
        rows = getattr(episodes, role)._replace(mask=weights[None])
        return md.meta_loss(learner, state, KEY, episodes._replace(**{role: rows}))

    return loss


def assert_matches_differences(loss, weights):
    nudges = 1e-6 * np.eye(weights.size).reshape(-1, *weights.shape)
    expected = [(loss(weights + nudge) - loss(weights)) / 1e-6 for nudge in nudges]
    value, gradient = jax.value_and_grad(loss)(weights)
    np.testing.assert_allclose(value, loss(weights), 1e-6)
    np.testing.assert_allclose(gradient.ravel(), expected, 1e-3, 1e-6)
    assert np.abs(gradient[weights == 0]).min() > 1e-5


@pytest.mark.parametrize(
    "name",
    [
        "maml",
        "ridge",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in BACKBONES
            if name not in ("maml", "ridge")
        ),
    ],
)
def test_a_support_row_of_no_weight_has_its_own_gradient(name, float64):
    backbone, ways = BACKBONES[name]
    episodes = make_episodes(tasks=1, ways=ways, dtype="f8")
    if ways:
        episodes = episodes._replace(support=episodes.support._replace(y=np.array([[0, 1, 1, 0]])))
    learner, state = build(episodes, backbone=backbone, ways=ways)
    loss = loss_of_weights(learner, in_float64(state), episodes)
    assert_matches_differences(loss, np.array([1.0, 0, 2, 0]))


def test_so_has_a_single_query_label(float64):
    episodes = make_episodes(tasks=1, query=2, targets=2, dtype="f8")
    learner, state = build(episodes)
    loss = loss_of_weights(learner, in_float64(state), episodes, "query")
    assert_matches_differences(loss, np.array([[1.0, 0], [0, 0]]))


def test_with_no_weight_at_all_the_gradient_is_that_of_the_weighted_sum():
    """Ren et al., "Learning to reweight examples", ICML 2018, start from there."""
    episodes = make_episodes(tasks=1)
    model = lambda key, x: np.zeros((3, 1), "f"), lambda kernel, x: x @ kernel
    learner, state = build(episodes, model=model, head=False, inner=md.InnerLoop(1, 0.1))
    (x, y, *_), (asked, answers, *_) = jax.tree.map(lambda leaf: leaf[0], episodes)
    expected = -0.1 * (2 * x * y) @ (2 * asked * answers).mean(0)
    gradient = jax.grad(loss_of_weights(learner, state, episodes))(np.zeros(4, "f"))
    np.testing.assert_allclose(gradient, expected, 1e-4)


def test_ridge_too_has_that_gradient():
    episodes = make_episodes(tasks=1)
    learner, state = build(episodes, model=md.models.mlp(()), backbone=md.ridge(2.0))
    (x, y, *_), (asked, answers, *_) = jax.tree.map(lambda leaf: leaf[0], episodes)
    expected = -(y * (x @ asked.T + 1) * answers.T).mean(1)
    gradient = jax.grad(loss_of_weights(learner, state, episodes))(np.zeros(4, "f"))
    np.testing.assert_allclose(gradient, expected, 1e-3)


def test_padding_stays_harmless():
    episodes = make_episodes(tasks=1)
    learner, state = build(episodes)
    weights, x = np.array([1, 0, 2, 0], "f"), episodes.support.x.copy()

    def loss_with(value):
        x[0, 1] = value
        padded = episodes._replace(support=episodes.support._replace(x=x.copy()))
        return loss_of_weights(learner, state, padded)

    assert loss_with(3e38)(weights) == loss_with(0)(weights)
    with_nan, with_zeros = (jax.grad(loss_with(value))(weights) for value in (np.nan, 0))
    np.testing.assert_allclose(np.delete(with_nan, 1), np.delete(with_zeros, 1), 1e-4)
