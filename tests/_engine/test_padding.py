"""Ragged tasks, and where batch norm takes its statistics from."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, adapted_scores, make_episodes, take
from hypothesis import given
from hypothesis import strategies as st

import metadeconf as md

EPISODES = make_episodes(tasks=2, ways=3, bins=2)
LEARNERS = {
    transductive: md.learner(
        md.models.mlp((6,), batch_norm=True),
        md.classification(3),
        regularizers=(md.query_dropout(0.3), md.bins(2)),
        inner=md.InnerLoop(2, 0.1, step_weights=(0.5, 0.5)),
        optimizer=optax.sgd(1.0),
        transductive=transductive,
    )
    for transductive in (False, True)
}


def pad(rows, generator, filler):
    """Scatters each task's rows among 3 rows of padding, and adds a task of padding alone."""
    tasks, count = rows.x.shape[:2]
    mask = np.zeros((tasks + 1, count + 3), bool)
    for task in range(tasks):
        mask[task, generator.choice(count + 3, count, replace=False)] = True

    def spread(values):
        junk = filler if values.dtype.kind == "f" else -7
        padded = np.full(mask.shape + values.shape[2:], junk, values.dtype)
        padded[mask] = values.reshape(-1, *values.shape[2:])
        return padded

    return jax.tree.map(spread, rows)._replace(mask=mask)


@pytest.mark.parametrize("transductive", LEARNERS)
@given(seed=st.integers(0, 1000), filler=st.sampled_from([0.0, np.nan, np.inf, 1e30]))
@pytest.mark.slow
def test_padding_changes_nothing(transductive, seed, filler):
    learner, generator = LEARNERS[transductive], np.random.default_rng(seed)
    state = md.init(learner, KEY, EPISODES)
    padded = md.Episodes(*(pad(rows, generator, filler) for rows in EPISODES))
    chex.assert_trees_all_close(
        md.meta_step(learner, state, KEY, padded),
        md.meta_step(learner, state, KEY, EPISODES),
        rtol=1e-4,
        atol=1e-5,
    )
    assert md.evaluate(learner, state, padded) == pytest.approx(
        md.evaluate(learner, state, EPISODES)
    )


def test_padding_suits_a_model_that_divides_by_its_input():
    def apply(weights, x):
        return x @ weights / jnp.linalg.norm(x @ weights, axis=1, keepdims=True)

    learner = md.learner((lambda key, x: jnp.eye(3), apply), md.regression())
    episodes = make_episodes(targets=2)
    padded = md.Episodes(*(pad(rows, np.random.default_rng(0), np.nan) for rows in episodes))
    state = md.init(learner, KEY, padded)
    chex.assert_trees_all_close(
        md.meta_step(learner, state, KEY, padded)[1],
        md.meta_step(learner, state, KEY, episodes)[1],
        rtol=1e-4,
    )


def test_short_tasks_count_as_much_as_long_ones():
    learner = md.learner(md.models.mlp(()), md.regression())
    episodes = make_episodes(tasks=2)
    mask = np.array([[1, 0, 0, 0, 0], [1, 1, 1, 1, 1]])
    state = md.init(learner, KEY, episodes)
    short, long = (
        (adapted_scores(learner, state, take(episodes, task)) - episodes.query.y[task]) ** 2
        for task in (0, 1)
    )
    ragged = episodes._replace(query=episodes.query._replace(mask=mask))
    expected = (short[0, 0] + long.mean()) / 2
    np.testing.assert_allclose(md.meta_loss(learner, state, KEY, ragged), expected, rtol=1e-5)


def test_an_empty_support_set_leaves_the_model_as_it_was():
    learner = md.learner(md.models.mlp((4,)), md.regression())
    episodes = make_episodes()
    state, task = md.init(learner, KEY, episodes), take(episodes, 0)
    unadapted = adapted_scores(learner, state, task, steps=0)
    for empty in (task.support._replace(mask=np.zeros(4, bool)), take(task.support, slice(0))):
        scores = adapted_scores(learner, state, task._replace(support=empty))
        np.testing.assert_allclose(scores, unadapted, atol=1e-6)


@pytest.mark.parametrize("transductive", LEARNERS)
def test_only_a_transductive_prediction_depends_on_other_rows(transductive):
    learner, task = LEARNERS[transductive], take(EPISODES, 0)
    adapted = md.adapt(learner, md.init(learner, KEY, EPISODES), task.support)
    together = md.predict(learner, adapted, task.query.x)
    apart = md.predict(learner, adapted, task.query.x[:2])
    assert np.allclose(together[:2], apart, atol=1e-5) != transductive
    masked = md.predict(learner, adapted, task.query.x, mask=np.arange(5) < 2)
    np.testing.assert_allclose(masked[:2], apart, atol=1e-5)


def test_inductive_batch_norm_uses_the_adapted_support_statistics():
    task = take(EPISODES, 0)
    state = md.init(LEARNERS[True], KEY, EPISODES)
    on_support = task._replace(query=task.support)
    inductive, transductive = (
        adapted_scores(learner, state, on_support) for learner in LEARNERS.values()
    )
    np.testing.assert_allclose(inductive, transductive, atol=1e-5)
