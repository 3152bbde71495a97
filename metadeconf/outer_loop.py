"""The outer objective and the outer step, which every method shares."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metadeconf.episodes import Episodes, masked_mean
from metadeconf.errors import require
from metadeconf.hook_checks import loss_term
from metadeconf.initialization import fitted_episodes
from metadeconf.inputs import checked_key, encode_episodes
from metadeconf.parts import Need
from metadeconf.settings import Learner
from metadeconf.spread import map_tasks
from metadeconf.state import State
from metadeconf.task_loss import TrainingTask


class Info(NamedTuple):
    """What one outer step measured, before its update.

    Attributes:
        loss: The outer loss, as `meta_loss` gives it.
        metric: The query metric after the last inner step, with training noise on.
        gradient_norm: The norm of the meta-gradient.
    """

    loss: jax.Array
    metric: jax.Array
    gradient_norm: jax.Array


def meta_loss(learner: Learner, state: State, key: jax.Array, episodes: Episodes) -> jax.Array:
    """The outer loss, averaged over tasks with query rows. Differentiable in `state.params`."""
    return _meta_loss(learner, state, checked_key(key), fitted_episodes(learner, state, episodes))


def meta_step(
    learner: Learner, state: State, key: jax.Array, episodes: Episodes
) -> tuple[State, Info]:
    """One update of the outer optimizer on a batch of tasks. Give each step a fresh key."""
    return _meta_step(learner, state, checked_key(key), fitted_episodes(learner, state, episodes))


class _Batch:
    """One outer step's tasks, as the regularizers rewrite them."""

    def __init__(self, learner: Learner, state: State, key: jax.Array, episodes: Episodes) -> None:
        self._learner, self._state = learner, state
        batch_key, self._tasks_key = jax.random.split(key)
        episodes = encode_episodes(learner, episodes)
        for index, part in enumerate(learner.regularizers):
            part_key = jax.random.fold_in(batch_key, index)
            episodes = part.rewrite_batch(part_key, episodes, learner.objective)
            require(
                isinstance(episodes, Episodes),
                f"{part.name}.rewrite_batch must return md.Episodes.",
            )
        self._episodes = episodes
        self.queried = episodes.query.mask.any(axis=1)
        self.supported = episodes.support.mask.any(axis=1)
        self.taught = self.supported if Need.QUERY_LOSS in learner.backbone.lacks else self.queried

    def for_each_task(self, function: Callable[[Callable[[Any], TrainingTask]], Any]) -> Any:
        """Stacks what `function` returns. It gets the task as a function of the parameters."""

        def one_task(task: Episodes, key: jax.Array) -> Any:
            return function(
                lambda params: TrainingTask(
                    self._learner, self._state.replace(params=params), task, key
                )
            )

        return map_tasks(self._learner, one_task, self._episodes, self._tasks_key)

    def penalty(self, params: Any) -> jax.Array:
        """The terms of the outer loss that belong to no single task."""

        @functools.cache
        def initial_losses() -> tuple[jax.Array, jax.Array]:
            losses = self.for_each_task(lambda task_at: task_at(params).initial_loss())
            return losses, self.taught & self.supported

        terms = (
            loss_term(part.penalty(own, params["weights"]), part, "penalty")
            + loss_term(part.batch_penalty(own, initial_losses), part, "batch_penalty")
            for _, part, own in self._learner.regularizers_with(params)
        )
        return jnp.asarray(sum(terms, 0.0))


@functools.partial(jax.jit, static_argnums=0)
def _meta_loss(learner: Learner, state: State, key: jax.Array, episodes: Episodes) -> jax.Array:
    batch = _Batch(learner, state, key, episodes)
    losses, _ = batch.for_each_task(lambda task_at: task_at(state.params).outer_loss())
    return masked_mean(losses, batch.taught) + batch.penalty(state.params)


@functools.partial(jax.jit, static_argnums=0)
def _meta_step(
    learner: Learner, state: State, key: jax.Array, episodes: Episodes
) -> tuple[State, Info]:
    # Differentiating task by task frees each task's activations before the next one starts.
    def differentiate(task_at: Callable[[Any], TrainingTask]) -> Any:
        return jax.value_and_grad(lambda params: task_at(params).outer_loss(), has_aux=True)(
            state.params
        )

    batch = _Batch(learner, state, key, episodes)
    (losses, metrics), gradients = batch.for_each_task(differentiate)
    loss, gradient = optax.tree.add(
        jax.tree.map(lambda stacked: masked_mean(stacked, batch.taught), (losses, gradients)),
        jax.value_and_grad(batch.penalty)(state.params),
    )
    updates, optimizer_state = learner.optimizer.update(
        gradient, state.optimizer_state, state.params
    )
    updated = state.replace(
        step=state.step + 1,
        params=optax.apply_updates(state.params, updates),
        optimizer_state=optimizer_state,
    )
    return updated, Info(loss, masked_mean(metrics, batch.queried), optax.tree.norm(gradient))
