import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, adapted_scores, head_of, make_episodes, take
from hypothesis import given
from hypothesis import strategies as st

import metadeconf as md

EPISODES = make_episodes()
TASK = take(EPISODES, 0)


def plain_descent(state, steps, rate, head_rate, clip):
    weights = state.params["weights"]

    def network(weights, x):
        layer, head = weights["model"]["Dense_0"], weights["head"]
        return jax.nn.relu(x @ layer["kernel"] + layer["bias"]) @ head["kernel"] + head["bias"]

    gradient_of = jax.jit(
        jax.grad(lambda weights: jnp.mean((network(weights, TASK.support.x) - TASK.support.y) ** 2))
    )
    for _ in range(steps):
        gradient = gradient_of(weights)
        weights = {
            name: jax.tree.map(
                lambda leaf, slope, size=size: leaf - size * np.clip(slope, -clip, clip),
                weights[name],
                gradient[name],
            )
            for name, size in (("model", rate), ("head", head_rate))
        }
    return network(weights, TASK.query.x)


@pytest.mark.parametrize(
    ("settings", "asked", "steps", "head_rate", "clip"),
    [
        ({}, None, 2, 0.1, np.inf),
        ({"test_steps": 4}, None, 4, 0.1, np.inf),
        ({"test_steps": 4}, 0, 0, 0.1, np.inf),
        ({"head_learning_rate": 0.02, "clip": 0.2}, 3, 3, 0.02, 0.2),
    ],
)
def test_adapt_is_plain_gradient_descent(settings, asked, steps, head_rate, clip):
    learner = md.learner(
        md.models.mlp((6,)), md.regression(), inner=md.InnerLoop(2, 0.1, **settings)
    )
    state = md.init(learner, KEY, EPISODES)
    scores = adapted_scores(learner, state, TASK, steps=asked)
    chex.assert_shape(scores, (5, 1))
    np.testing.assert_allclose(scores, plain_descent(state, steps, 0.1, head_rate, clip), atol=1e-5)


@pytest.mark.parametrize(
    ("steps", "horizon", "at", "early", "last"),
    [
        (5, 10, 0, 0.2, 0.2),
        (5, 10, 1, 0.18, 0.28),
        (5, 10, 9, 0.02, 0.92),
        (5, 10, 10, 0.006, 0.976),
        (10, 5, 2, 0.06, 0.46),
        (1, 5, 2, 0.0, 1.0),
    ],
)
def test_annealed_weights_match_maml_plus_plus(steps, horizon, at, early, last):
    weights = md.annealed_weights(horizon)(at, steps)
    np.testing.assert_allclose(weights, [early] * (steps - 1) + [last], atol=1e-6)


def test_annealed_weights_can_end_on_the_last_step_alone():
    schedule = md.annealed_weights(10, last_step_only_after=True)
    np.testing.assert_allclose(schedule(9, 2), [0.05, 0.95], atol=1e-6)
    np.testing.assert_array_equal(schedule(10, 2), [0, 1])


@given(st.integers(1, 1000), st.integers(0, 2000), st.integers(1, 4))
def test_annealed_weights_are_a_distribution_that_leans_late(horizon, at, steps):
    weights = np.asarray(md.annealed_weights(horizon)(at, steps))
    assert weights.min() > 0
    assert weights.sum() == pytest.approx(1)
    assert weights[-1] >= weights.max() - 1e-6


def test_the_schedule_follows_the_outer_step():
    inner = md.InnerLoop(2, 0.1, step_weights=md.annealed_weights(10))
    learner = md.learner(md.models.mlp((4,)), md.regression(), inner=inner)
    state = md.init(learner, KEY, EPISODES)
    errors = [md.evaluate(learner, state, EPISODES, steps=steps).mean for steps in (1, 2)]
    for step, weights in ((0, (0.5, 0.5)), (8, (0.1, 0.9))):
        loss = md.meta_loss(learner, state.replace(step=jnp.int32(step)), KEY, EPISODES)
        np.testing.assert_allclose(loss, np.dot(weights, errors), rtol=1e-5)


def test_adapt_keeps_no_history():
    learner = md.learner(md.models.mlp((64, 64)), md.regression())
    state = md.init(learner, KEY, EPISODES)

    def scratch_bytes(steps):
        adapt = jax.jit(lambda state: md.adapt(learner, state, TASK.support, steps=steps))
        return adapt.lower(state).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(100) < 1.1 * scratch_bytes(10)


def test_classification_is_softmax_regression_on_a_linear_model():
    episodes = make_episodes(tasks=1, ways=3)
    task = take(episodes, 0)
    learner = md.learner(md.models.mlp(()), md.classification(3), inner=md.InnerLoop(1, 0.5))
    state = md.init(learner, KEY, episodes)
    kernel, bias = head_of(state)

    def softmax(logits):
        return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)

    error = (softmax(task.support.x @ kernel + bias) - np.eye(3)[task.support.y]) / 4
    expected = softmax(
        task.query.x @ (kernel - 0.5 * task.support.x.T @ error) + bias - 0.5 * error.sum(0)
    )
    found = md.predict_distribution(learner, md.adapt(learner, state, task.support), task.query.x)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    _, info = md.meta_step(learner, state, KEY, episodes)
    assert info.loss == pytest.approx(-np.log(expected[range(5), task.query.y]).mean(), rel=1e-5)
    assert info.metric == pytest.approx((expected.argmax(1) == task.query.y).mean())
