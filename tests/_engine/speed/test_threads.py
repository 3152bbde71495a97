"""Shares of a batch on threads, against the one program that takes it whole."""

import chex
import jax
import numpy as np
import optax
import pytest
from helpers import KEY, build, make_episodes

import metadeconf as md
from metadeconf._engine.speed import threads


@pytest.fixture
def three_threads():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads, "_LEAST_WORK", 0)
        patch.setattr(threads, "cores", lambda: 3)
        yield


def test_threads_take_the_same_step_and_stay_out_of_a_trace(three_threads):
    episodes = make_episodes(tasks=5)
    parts = (md.query_dropout(0.3), md.feature_swap([1]), md.weight_decay(0.1))
    learner, state = build(episodes, *parts, optimizer=optax.sgd(0.1), inner=md.InnerLoop(1, 0.1))
    assert threads.thread_shares(learner, state, episodes) == 3
    whole = jax.jit(lambda: md.meta_step(learner, state, KEY, episodes))()
    chex.assert_trees_all_close(md.meta_step(learner, state, KEY, episodes), whole, atol=1e-5)


@pytest.mark.slow
def test_training_on_threads_draws_the_same_tasks(request):
    x = np.random.default_rng(0).normal(size=(60, 3))
    sampler = md.data.task_sampler(x, x[:, :1] ** 2, np.arange(60) % 6, shots=3, queries=3)
    learner = md.learner(md.models.mlp(()), md.regression(), optimizer=optax.sgd(0.1))
    compiled = md.train(learner, sampler, key=KEY, steps=3, task_batch=3)
    request.getfixturevalue("three_threads")
    shared = md.train(learner, sampler, key=KEY, steps=3, task_batch=3)
    chex.assert_trees_all_close(shared, compiled, atol=1e-5)
