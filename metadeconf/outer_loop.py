"""The outer objective and the outer step, which every method shares."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metadeconf.episodes import Episodes, masked_mean
from metadeconf.inner_loop import task_loss
from metadeconf.inputs import checked_episodes, checked_key, encode_episodes
from metadeconf.settings import Learner
from metadeconf.spread import map_tasks
from metadeconf.state import State


class Info(NamedTuple):
    """What one outer step measured, before its update.

    Attributes:
        loss: The outer loss, as `meta_loss` gives it.
        metric: The query MSE or accuracy after the last inner step, with training noise on.
        gradient_norm: The norm of the meta-gradient.
    """

    loss: jax.Array
    metric: jax.Array
    gradient_norm: jax.Array


def meta_loss(learner: Learner, state: State, key: jax.Array, episodes: Episodes) -> jax.Array:
    """The outer loss, averaged over tasks with query rows. Differentiable in `state.params`."""
    return _meta_loss(learner, state, checked_key(key), checked_episodes(learner, episodes, state))


def meta_step(
    learner: Learner, state: State, key: jax.Array, episodes: Episodes
) -> tuple[State, Info]:
    """One update of the outer optimizer on a batch of tasks. Give each step a fresh key."""
    return _meta_step(learner, state, checked_key(key), checked_episodes(learner, episodes, state))


@functools.partial(jax.jit, static_argnums=0)
def _meta_loss(learner: Learner, state: State, key: jax.Array, episodes: Episodes) -> jax.Array:
    def one_task(task: Episodes, task_key: jax.Array) -> jax.Array:
        return task_loss(learner, state, task, task_key)[0]

    return _mean_over_tasks(learner, one_task, key, episodes) + _penalty(learner, state.params)


@functools.partial(jax.jit, static_argnums=0)
def _meta_step(
    learner: Learner, state: State, key: jax.Array, episodes: Episodes
) -> tuple[State, Info]:
    # Differentiating task by task frees each task's activations before the next one starts.
    def one_task(task: Episodes, task_key: jax.Array) -> Any:
        return jax.value_and_grad(
            lambda params: task_loss(learner, state.replace(params=params), task, task_key),
            has_aux=True,
        )(state.params)

    (loss, metric), gradient = _mean_over_tasks(learner, one_task, key, episodes)
    penalty, penalty_gradient = jax.value_and_grad(_penalty, argnums=1)(learner, state.params)
    gradient = optax.tree.add(gradient, penalty_gradient)
    updates, optimizer_state = learner.optimizer.update(
        gradient, state.optimizer_state, state.params
    )
    updated = state.replace(
        step=state.step + 1,
        params=optax.apply_updates(state.params, updates),
        optimizer_state=optimizer_state,
    )
    return updated, Info(loss + penalty, metric, optax.tree.norm(gradient))


def _mean_over_tasks(
    learner: Learner,
    function: Callable[[Episodes, jax.Array], Any],
    key: jax.Array,
    episodes: Episodes,
) -> Any:
    batch_key, tasks_key = jax.random.split(key)
    episodes = encode_episodes(learner, episodes)
    for index, part in enumerate(learner.regularizers):
        episodes = part.rewrite_batch(jax.random.fold_in(batch_key, index), episodes)
    scored = episodes.query.mask.any(axis=1)
    results = map_tasks(learner, function, episodes, tasks_key)
    return jax.tree.map(lambda stacked: masked_mean(stacked, scored), results)


def _penalty(learner: Learner, params: Any) -> jax.Array:
    terms = (
        part.penalty(own, params["weights"])
        for part, own in zip(learner.regularizers, params["parts"][1:], strict=True)
    )
    return jnp.asarray(sum(terms, 0.0))
