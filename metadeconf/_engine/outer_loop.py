"""The outer objective and the outer step, which every method shares."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metadeconf._engine.hook_checks import loss_term
from metadeconf._engine.input_checks import checked_key, encode_episodes
from metadeconf._engine.speed.compiling import Effort, program
from metadeconf._engine.speed.devices import on_every_device
from metadeconf._engine.speed.spread import Share, map_tasks, sum_chunks, together
from metadeconf._engine.speed.threads import on_threads, thread_shares
from metadeconf._engine.state_checks import episodes_for_state
from metadeconf._engine.task_loss import TrainingTask
from metadeconf.base.episodes import Episodes, fill_padding, masked_mean
from metadeconf.base.errors import require
from metadeconf.base.learner import Learner
from metadeconf.base.model import plain_taps
from metadeconf.base.parts import LossAndMetric, Need
from metadeconf.base.state import State
from metadeconf.base.weight_names import MODEL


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
    """Computes the outer loss, which `meta_step` lowers.

    Args:
        learner: The learner, as `md.learner` built it.
        state: Its state, from `init`, `meta_step` or `train`.
        key: A fresh PRNG key. The same key draws the same dropout masks.
        episodes: A batch of tasks. Every task that has a query row counts equally.

    Returns:
        The mean over tasks, as a scalar. Differentiate it through `state.replace(params=...)`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((4, 5, 3)), np.ones((4, 5, 1)))
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> learner = md.learner(md.models.mlp(()), md.regression())
        >>> state = md.init(learner, key, episodes)
        >>> md.meta_loss(learner, state, key, episodes).shape
        ()

    References:
        Jiang et al., "The Role of Deconfounding in Meta-learning", ICML 2022, Eqs. 4 and 6.
    """
    return _meta_loss(
        learner, state, checked_key(key), episodes_for_state(learner, state, episodes)
    )


def meta_step(
    learner: Learner, state: State, key: jax.Array, episodes: Episodes
) -> tuple[State, Info]:
    """Takes one step of the outer optimizer on a batch of tasks.

    It is a pure function that compiles itself, and also works inside your own `jit`, `vmap` and
    `scan`. It never raises an error for a loss that is not finite.

    Args:
        learner: The learner, as `md.learner` built it.
        state: Its state, from `init`, `meta_step` or `train`.
        key: A fresh PRNG key. The same key draws the same dropout masks.
        episodes: A batch of tasks. Every task that has a query row counts equally.

    Returns:
        The next `State`, and an info with the `loss`, the query `metric` and the `gradient_norm`.
        Those are measured before the update, with training noise on.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((4, 5, 3)), np.ones((4, 5, 1)))
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> learner = md.learner(md.models.mlp(()), md.regression())
        >>> state = md.init(learner, key, episodes)
        >>> state, info = md.meta_step(learner, state, key, episodes)
        >>> int(state.step), info.loss.shape
        (1, ())

    References:
        Finn, Abbeel and Levine, "Model-agnostic meta-learning", ICML 2017.
    """
    key, episodes = checked_key(key), episodes_for_state(learner, state, episodes)
    if (shares := thread_shares(learner, state, episodes)) == 1:
        return _meta_step(learner, state, key, episodes)
    totals = on_threads(_share_totals, (learner, shares), shares, state, key, episodes)
    return _step_from_shares(learner, state, key, episodes, totals)


class _Batch:
    """One outer step's tasks, as the regularizers rewrite them."""

    def __init__(self, learner: Learner, state: State, key: jax.Array, episodes: Episodes) -> None:
        self._learner, self._state = learner, state
        batch_key, self._tasks_key = jax.random.split(key)
        episodes = encode_episodes(learner.objective, episodes, learner.head.groups)
        for index, part in enumerate(learner.regularizers):
            part_key = jax.random.fold_in(batch_key, index)
            episodes = part.rewrite_batch(part_key, episodes, learner.objective)
            require(
                isinstance(episodes, Episodes),
                f"{part.name}.rewrite_batch must return md.Episodes.",
            )
        self._episodes = episodes
        self.contributing = self._contributing(episodes)

    def for_each_task(self, params: Any, function: Callable[[TrainingTask], Any]) -> Any:
        """Stacks what `function` returns."""
        one_task, state = (
            functools.partial(self._on_task, function),
            self._state.replace(params=params),
        )
        return map_tasks(self._learner, one_task, state, self._episodes, self._tasks_key)

    def totals(self, share: Share | None = None) -> Any:
        """Sums the tasks' outer losses, their gradients and their metrics."""
        given = (self._state, self._episodes, self._tasks_key)
        return sum_chunks(self._learner, self._chunk_totals, *given, share)

    def means(self, totals: Any) -> tuple[jax.Array, Any, jax.Array]:
        *sums, metric = totals
        return *_divided(sums, self.contributing), _divided(metric, self._scored(self._episodes))

    def penalty(self, params: Any) -> jax.Array:
        """Returns the terms of the outer loss that belong to no single task."""

        @functools.cache
        def initial_losses() -> tuple[jax.Array, jax.Array]:
            losses = self.for_each_task(params, TrainingTask.initial_loss)
            return losses, self.contributing & self._episodes.support.mask.any(axis=1)

        terms = (
            loss_term(part.penalty(part_params, params["weights"]), part, "penalty")
            + loss_term(part.batch_penalty(part_params, initial_losses), part, "batch_penalty")
            for _, part, part_params in self._learner.regularizers_with(params)
        )
        return jnp.asarray(sum(terms, 0.0))

    def updated_constants(self) -> Any:
        """Gives a model that keeps state of its own, as spectral norm does, one training pass."""
        state, model = self._state, self._learner.model
        if not jax.tree.leaves(state.constants):
            return state.constants
        support, query = jax.tree.map(
            lambda leaf: leaf[jnp.argmax(self.contributing)], self._episodes
        )
        rows = query if len(query.mask) else support
        taps = plain_taps(rows.mask, self._tasks_key, training=True)
        return model.updated_constants(
            state.params["weights"][MODEL], state.constants, rows.x, taps
        )

    def _chunk_totals(self, state: State, tasks: Episodes, keys: jax.Array) -> tuple[Any, Any, Any]:
        """Sums one chunk's losses, gradients and metrics.

        Differentiating chunk by chunk frees each one's activations before the next starts.
        """
        contributing, scored = self._contributing(tasks), self._scored(tasks)
        # An empty task may give NaN, which a weight of 0 would not keep out of the gradient.
        tasks = jax.tree.map(lambda leaf: fill_padding(leaf, contributing), tasks)

        def totals(params: Any) -> LossAndMetric:
            one_task = functools.partial(
                self._on_task, TrainingTask.outer_loss, state.replace(params=params)
            )
            losses, metrics = together(one_task, tasks, keys)
            return losses.sum(where=contributing), metrics.sum(where=scored)

        (loss, metric), gradient = jax.value_and_grad(totals, has_aux=True)(state.params)
        return (
            loss,
            jax.tree.map(lambda leaf: jnp.where(contributing.any(), leaf, 0), gradient),
            metric,
        )

    def _on_task(
        self, function: Callable[[TrainingTask], Any], state: State, task: Episodes, key: jax.Array
    ) -> Any:
        return function(TrainingTask(self._learner, state, task, key))

    def _contributing(self, tasks: Episodes) -> jax.Array:
        rows = tasks.support if Need.QUERY_LOSS in self._learner.backbone.lacks else tasks.query
        return rows.mask.any(axis=1)

    def _scored(self, tasks: Episodes) -> jax.Array:
        return self._contributing(tasks) & tasks.query.mask.any(axis=1)


def _typed_like(new: Any, old: jax.Array) -> jax.Array:
    """Some optimizers put a Python number in their state, which would compile the step again."""
    return jnp.asarray(new, old.dtype) if jax.typeof(new).weak_type else new


def _divided(totals: Any, counted: jax.Array) -> Any:
    count = jnp.maximum(counted.sum(), 1)
    return jax.tree.map(lambda total: total / count.astype(total.dtype), totals)


@program(Effort.BRIEF, static_argnums=0)
def _meta_loss(learner: Learner, state: State, key: jax.Array, episodes: Episodes) -> jax.Array:
    batch = _Batch(learner, state, key, episodes)
    losses, _ = batch.for_each_task(state.params, TrainingTask.outer_loss)
    return masked_mean(losses, batch.contributing) + batch.penalty(state.params)


@program(Effort.STEPS, static_argnums=(0, 1))
def _share_totals(
    learner: Learner, shares: int, place: int, state: State, key: jax.Array, episodes: Episodes
) -> Any:
    return _Batch(learner, state, key, episodes).totals(Share(place, shares))


@program(Effort.STEPS, static_argnums=0)
def _meta_step(
    learner: Learner, state: State, key: jax.Array, episodes: Episodes
) -> tuple[State, Info]:
    return _updated(learner, state, key, episodes, _Batch.totals)


@program(Effort.BRIEF, static_argnums=0)
def _step_from_shares(
    learner: Learner, state: State, key: jax.Array, episodes: Episodes, totals: list[Any]
) -> tuple[State, Info]:
    summed = functools.reduce(optax.tree.add, totals)
    return _updated(learner, state, key, episodes, lambda _: summed)


def _updated(
    learner: Learner,
    state: State,
    key: jax.Array,
    episodes: Episodes,
    totals_of: Callable[[_Batch], Any],
) -> tuple[State, Info]:
    batch = _Batch(learner, state, key, episodes)
    loss, gradient, metric = batch.means(totals_of(batch))
    loss, gradient = optax.tree.add(
        (loss, gradient), jax.value_and_grad(batch.penalty)(state.params)
    )
    updates, optimizer_state = optax.with_extra_args_support(learner.optimizer).update(
        gradient,
        state.optimizer_state,
        state.params,
        value=loss,
        grad=gradient,
        value_fn=lambda params: _meta_loss(learner, state.replace(params=params), key, episodes),
    )
    updated = state.replace(
        step=state.step + 1,
        params=optax.apply_updates(state.params, updates),
        constants=batch.updated_constants(),
        optimizer_state=jax.tree.map(_typed_like, optimizer_state, state.optimizer_state),
    )
    info = Info(loss, metric, optax.tree.norm(gradient))
    return on_every_device(learner.devices, (updated, info))
