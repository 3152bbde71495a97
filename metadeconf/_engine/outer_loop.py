"""The outer objective and the outer step, which every method shares."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metadeconf._engine.averages import updated_averages
from metadeconf._engine.encoding import in_each_task, with_dense_labels, with_harmless_padding
from metadeconf._engine.forward import as_held
from metadeconf._engine.hook_checks import loss_term
from metadeconf._engine.input_checks import checked_key
from metadeconf._engine.meshes import on_mesh, task_shards
from metadeconf._engine.speed.class_numbers import keeps_class_numbers
from metadeconf._engine.speed.compiling import CompileEffort, program
from metadeconf._engine.speed.devices import on_every_device
from metadeconf._engine.speed.spread import Share, map_tasks, sum_chunks, together
from metadeconf._engine.speed.threads import on_threads, thread_shares
from metadeconf._engine.state_checks import episodes_for_state
from metadeconf._engine.task_loss import TrainingTask
from metadeconf.base.episodes import Episodes, masked_mean
from metadeconf.base.errors import require
from metadeconf.base.learner import Learner
from metadeconf.base.model import plain_taps
from metadeconf.base.parts import Need, overrides
from metadeconf.base.state import State
from metadeconf.base.weight_names import MODEL, Named, differing, overlay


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
        >>> rows = md.Rows(np.zeros((4, 5, 3)), np.full((4, 5, 1), 4.0))
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> learner = md.learner(md.models.mlp(()), md.regression(), inner=md.InnerLoop(1, 0.25))
        >>> state = md.init(learner, key, episodes)
        >>> float(md.meta_loss(learner, state, key, episodes))  # The step halves the error of 4.
        4.0

    References:
        Jiang et al., "The Role of Deconfounding in Meta-learning", ICML 2022, Eqs. 4 and 6.
    """
    key, episodes = checked_key(key), episodes_for_state(learner, state, episodes)
    return _meta_loss(learner, task_shards(learner, episodes), state, key, episodes)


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
        >>> rows = md.Rows(np.zeros((4, 5, 3)), np.full((4, 5, 1), 4.0))
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> learner = md.learner(md.models.mlp(()), md.regression(), inner=md.InnerLoop(1, 0.25))
        >>> state = md.init(learner, key, episodes)
        >>> state, info = md.meta_step(learner, state, key, episodes)
        >>> int(state.step), float(info.loss), float(info.gradient_norm)
        (1, 4.0, 2.0)

    References:
        Finn, Abbeel and Levine, "Model-agnostic meta-learning", ICML 2017.
    """
    key, episodes = checked_key(key), episodes_for_state(learner, state, episodes)
    if (shares := thread_shares(learner, state, episodes)) == 1:
        stepped, info = _meta_step(learner, task_shards(learner, episodes), state, key, episodes)
    else:
        totals = on_threads(_share_totals, (learner, shares), shares, state, key, episodes)
        stepped, info = _step_from_shares(learner, state, key, episodes, totals)
    return with_unchanged_constants(stepped, state.constants), info


def with_unchanged_constants(stepped: State, constants: Any) -> State:
    """Puts the unchanged `constants` back into the state that a compiled step returned.

    The step returns only the constants that changed, by name, since a compiled program copies what
    it returns and a frozen base may be most of the memory.
    """
    changed = stepped.constants
    return stepped.replace(constants=overlay(constants, changed) if changed else constants)


class _Totals(NamedTuple):
    """Holds sums over tasks. `measured` has batch norm's statistics of their support sets."""

    loss: jax.Array
    gradient: Any
    metric: jax.Array
    measured: Any


class _Batch:
    """Holds one outer step's tasks, after the regularizers' `rewrite_batch`, and sums over them.

    `shards` is the number of blocks into which a mesh divides the tasks.

    Attributes:
        contributing: True for each task that counts toward the outer loss.
        supported: True for each of those tasks that also has support rows.
    """

    def __init__(
        self, learner: Learner, state: State, key: jax.Array, episodes: Episodes, shards: int = 1
    ) -> None:
        self._learner, self._state, self._shards = learner, state, shards
        batch_key, self._tasks_key = jax.random.split(key)
        objective = learner.objective
        episodes = in_each_task(functools.partial(with_harmless_padding, objective), episodes)
        # One-hot labels of a large vocabulary would fill the memory, so they are made for each
        # task in its turn, unless a method pairs the tasks.
        self._dense = functools.partial(with_dense_labels, objective, bin_count=learner.head.groups)
        if any(overrides(part, "rewrite_batch") for part in learner.regularizers):
            episodes, self._dense = in_each_task(self._dense, episodes), lambda rows: rows  # type: ignore[assignment]
        for index, part in enumerate(learner.regularizers):
            episodes = part.rewrite_batch(jax.random.fold_in(batch_key, index), episodes, objective)
            require(
                isinstance(episodes, Episodes),
                f"{part.name}.rewrite_batch must return md.Episodes.",
            )
        self._episodes = episodes
        self.contributing = self._contributing(episodes)
        self.supported = self._supported(episodes)

    def for_each_task(self, params: Any, function: Callable[[TrainingTask], Any]) -> Any:
        """Stacks `function(task)` over all tasks, with these meta-learned `params`."""
        one_task, state = (
            functools.partial(self._on_task, function),
            self._state.replace(params=params),
        )
        arguments = (state, self._episodes, self._tasks_key)
        return map_tasks(self._learner, one_task, *arguments, self._shards)

    def totals(self, share: Share | None = None) -> _Totals:
        """Sums the loss, meta-gradient and metric over all tasks, or over one thread's `share`."""
        arguments = (self._state, self._episodes, self._tasks_key)
        return sum_chunks(self._learner, self._chunk_totals, *arguments, share, self._shards)

    def means(self, totals: _Totals) -> _Totals:
        """Divides each of the totals by the number of tasks that count toward it."""
        return _Totals(
            _mean_from_totals(totals.loss, self.contributing),
            _mean_from_totals(totals.gradient, self.contributing),
            _mean_from_totals(totals.metric, self._scored(self._episodes)),
            _mean_from_totals(totals.measured, self.supported),
        )

    def penalty(self, params: Any) -> jax.Array:
        """Returns the terms of the outer loss that belong to no single task."""

        @functools.cache
        def initial_losses() -> tuple[jax.Array, jax.Array]:
            losses = self.for_each_task(params, TrainingTask.initial_loss)
            return losses, self.supported

        terms = (
            loss_term(part.penalty(part_params, params["weights"]), part, "penalty")
            + loss_term(part.batch_penalty(part_params, initial_losses), part, "batch_penalty")
            for _, part, part_params in self._learner.regularizers_with(params)
        )
        return jnp.asarray(sum(terms, 0.0))

    def changed_constants(self) -> Named:
        """Returns, by name, the model's constants that one training pass changes.

        This serves layers that keep state between steps, such as spectral norm.
        """
        state, model = self._state, self._learner.model
        if not jax.tree.leaves(state.constants):
            return {}
        support, query = _first_marked(self._episodes, self.contributing)
        rows = query if len(query.mask) else support
        taps = plain_taps(rows.mask, self._tasks_key, training=True)
        weights = as_held(state.signature, state.params["weights"])[MODEL]
        after = model.updated_constants(weights, state.constants, rows.x, taps)
        return differing(after, state.constants)

    def _chunk_totals(self, state: State, tasks: Episodes, keys: jax.Array) -> _Totals:
        """Returns the totals of one chunk of tasks.

        Differentiating chunk by chunk frees each one's activations before the next starts.
        """
        contributing, scored = self._contributing(tasks), self._scored(tasks)
        supported = self._supported(tasks)
        # An empty task may give NaN, which a weight of 0 would not keep out of the gradient.
        tasks = jax.tree.map(
            lambda leaf, filler: jnp.where(_aligned_with(contributing, leaf), leaf, filler),
            tasks,
            _first_marked(tasks, contributing),
        )

        def totals(params: Any) -> tuple[jax.Array, Any]:
            one_task = functools.partial(
                self._on_task, TrainingTask.outer_loss, state.replace(params=params)
            )
            losses, metrics, measured = together(one_task, tasks, keys)
            measured = jax.tree.map(lambda leaf: _sum_of_marked(leaf, supported), measured)
            return losses.sum(where=contributing), (metrics.sum(where=scored), measured)

        (loss, metric_and_measured), gradient = jax.value_and_grad(totals, has_aux=True)(
            state.params
        )
        gradient = jax.tree.map(lambda leaf: jnp.where(contributing.any(), leaf, 0), gradient)
        return _Totals(loss, gradient, *metric_and_measured)

    def _on_task(
        self, function: Callable[[TrainingTask], Any], state: State, task: Episodes, key: jax.Array
    ) -> Any:
        """Encodes one task's labels, and calls `function` on its `TrainingTask`."""
        if not keeps_class_numbers(self._learner):
            task = Episodes._make(map(self._dense, task))
        return function(TrainingTask(self._learner, state, task, key))

    def _supported(self, tasks: Episodes) -> jax.Array:
        """Marks the contributing tasks that have a real support row."""
        return self._contributing(tasks) & tasks.support.mask.any(axis=1)

    def _contributing(self, tasks: Episodes) -> jax.Array:
        """Marks the tasks that have a real query row, or support row if there is no query loss."""
        rows = tasks.support if Need.QUERY_LOSS in self._learner.backbone.lacks else tasks.query
        return rows.mask.any(axis=1)

    def _scored(self, tasks: Episodes) -> jax.Array:
        """Marks the contributing tasks that have a real query row, and so have a metric."""
        return self._contributing(tasks) & tasks.query.mask.any(axis=1)


def _aligned_with(marks: jax.Array, leaf: jax.Array) -> jax.Array:
    """Adds trailing axes to a mask of tasks, so that it broadcasts against `leaf`."""
    return jnp.expand_dims(marks, range(1, leaf.ndim))


def _sum_of_marked(leaf: jax.Array, marks: jax.Array) -> jax.Array:
    """Sums an array `[tasks, ...]` over the marked tasks."""
    return leaf.sum(0, where=_aligned_with(marks, leaf)).astype(leaf.dtype)


def _first_marked(tasks: Episodes, marks: jax.Array) -> Episodes:
    """Returns the first marked task, or zeros if none is marked.

    It uses a masked sum, since indexing would gather a sharded batch.
    """
    first = marks & (jnp.arange(len(marks)) == jnp.argmax(marks))
    return jax.tree.map(lambda leaf: _sum_of_marked(leaf, first), tasks)


def _typed_like(new: Any, old: jax.Array) -> jax.Array:
    """Gives a weakly typed leaf of the optimizer's new state the dtype of the old leaf.

    Some optimizers put a Python number in their state, which would compile the step again.
    """
    return jnp.asarray(new, old.dtype) if jax.typeof(new).weak_type else new


def _mean_from_totals(totals: Any, counted: jax.Array) -> Any:
    """Divides sums over tasks by the number of `counted` tasks, or by 1 if there are none."""
    count = jnp.maximum(counted.sum(), 1)
    return jax.tree.map(lambda total: total / count.astype(total.dtype), totals)


@program(CompileEffort.BRIEF, static_argnums=(0, 1))
def _meta_loss(
    learner: Learner, shards: int, state: State, key: jax.Array, episodes: Episodes
) -> jax.Array:
    """The compiled part of `meta_loss`."""
    loss = functools.partial(_outer_loss, learner, shards)
    return on_mesh(learner, loss, state, key, episodes)


def _outer_loss(
    learner: Learner, shards: int, state: State, key: jax.Array, episodes: Episodes
) -> jax.Array:
    """Returns the mean of the tasks' outer losses, plus the regularizers' batch-wide penalties."""
    batch = _Batch(learner, state, key, episodes, shards)
    losses = batch.for_each_task(state.params, lambda task: task.outer_loss()[0])
    return masked_mean(losses, batch.contributing) + batch.penalty(state.params)


@program(CompileEffort.SHARE, static_argnums=(0, 1))
def _share_totals(
    learner: Learner, shares: int, place: int, state: State, key: jax.Array, episodes: Episodes
) -> Any:
    """Returns the totals of one thread's tasks: the share at index `place` among `shares`."""
    return _Batch(learner, state, key, episodes).totals(Share(place, shares))


@program(CompileEffort.STEPS, static_argnums=(0, 1))
def _meta_step(
    learner: Learner, shards: int, state: State, key: jax.Array, episodes: Episodes
) -> tuple[State, Info]:
    """The compiled part of `meta_step`, when one program takes the whole batch."""
    step = functools.partial(_outer_update, learner, shards, _Batch.totals)
    return on_mesh(learner, step, state, key, episodes)


@program(CompileEffort.BRIEF, static_argnums=0)
def _step_from_shares(
    learner: Learner, state: State, key: jax.Array, episodes: Episodes, totals: list[Any]
) -> tuple[State, Info]:
    """Finishes an outer step from the totals that the threads have computed."""
    summed = functools.reduce(optax.tree.add, totals)
    return _outer_update(learner, 1, lambda _: summed, state, key, episodes)


def _outer_update(
    learner: Learner,
    shards: int,
    totals_of: Callable[[_Batch], _Totals],
    state: State,
    key: jax.Array,
    episodes: Episodes,
) -> tuple[State, Info]:
    """Takes the outer optimizer's step, with the sums over tasks that `totals_of` gives.

    The new state has only the constants that changed; see `with_unchanged_constants`.
    """
    batch = _Batch(learner, state, key, episodes, shards)
    loss, gradient, metric, measured = batch.means(totals_of(batch))
    loss, gradient = optax.tree.add(
        (loss, gradient), jax.value_and_grad(batch.penalty)(state.params)
    )
    updates, optimizer_state = optax.with_extra_args_support(learner.optimizer).update(
        gradient,
        state.optimizer_state,
        state.params,
        value=loss,
        grad=gradient,
        value_fn=lambda params: _outer_loss(
            learner, shards, state.replace(params=params), key, episodes
        ),
    )
    updated = state.replace(
        step=state.step + 1,
        params=optax.apply_updates(state.params, updates),
        constants=batch.changed_constants(),
        averages=updated_averages(state.averages, measured, batch.supported.any()),
        optimizer_state=jax.tree.map(_typed_like, optimizer_state, state.optimizer_state),
    )
    info = Info(loss, metric, optax.tree.norm(gradient))
    return on_every_device(learner.devices, (updated, info))
