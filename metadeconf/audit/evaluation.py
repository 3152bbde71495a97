"""Scores a state on tasks, with an interval over those tasks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from metadeconf._engine.encoding import encode_rows
from metadeconf._engine.forward import forward, objective_score
from metadeconf._engine.inference import adapt, key_or_default
from metadeconf._engine.meshes import on_mesh, task_shards
from metadeconf._engine.speed.compiling import CompileEffort, program
from metadeconf._engine.speed.spread import map_tasks
from metadeconf._engine.state_checks import episodes_for_state
from metadeconf.audit.estimate import Estimate
from metadeconf.base.contexts import Pass
from metadeconf.base.episodes import Episodes, Rows, label_weights, length
from metadeconf.base.errors import require
from metadeconf.base.learner import Learner
from metadeconf.base.objectives import Objective, Score, label_mean
from metadeconf.base.state import State


def evaluate(
    learner: Learner,
    state: State,
    episodes: Episodes,
    *,
    key: jax.Array | None = None,
    steps: int | None = None,
) -> Estimate:
    """Scores a state on tasks, after adapting to each one's support set.

    It runs on the host, so call it outside `jit`.

    Args:
        learner: The learner, as `md.learner` built it.
        state: Its state, from `init`, `meta_step` or `train`.
        episodes: The tasks. Those without query rows are left out.
        key, steps: As in `adapt`.

    Returns:
        The objective's metric as `(mean, ci95, tasks)`, where `ci95` is half of Student's 95%
        interval over tasks.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((4, 5, 3)), np.ones((4, 5, 1)))
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> learner = md.learner(md.models.mlp(()), md.regression())
        >>> state = md.init(learner, key, episodes)
        >>> md.evaluate(learner, state, episodes).tasks
        4
    """
    return Estimate.of(metrics_and_errors(learner, state, episodes, key, steps)[0])


def metrics_and_errors(
    learner: Learner,
    state: State,
    episodes: Episodes,
    key: jax.Array | None = None,
    steps: int | None = None,
) -> np.ndarray:
    """Returns each task's metric and error after adaptation, as `[2, tasks]`.

    Tasks without a query row are left out.
    """
    episodes = episodes_for_state(learner, state, episodes)
    places = task_places(episodes)
    return task_metrics(learner, state, episodes, None, key_or_default(key), steps)[places].T


def metric_and_error(objective: Objective, score: Score, rows: Rows) -> jax.Array:
    """Returns one task's metric, and an error by which models are compared."""
    if objective.judged_by_loss:
        return jnp.stack([score.metric, label_mean(score.losses, label_weights(rows))])
    return jnp.stack([score.metric, objective.error(score.metric)])


def scorable_tasks(episodes: Episodes) -> Episodes:
    """Leaves out the tasks that have no query row."""
    kept = np.array(task_places(episodes))
    if len(kept) == length(episodes.query.x):
        return episodes
    return jax.tree.map(lambda leaf: leaf[kept], episodes)


def task_places(episodes: Episodes) -> list[int]:
    """Returns the indices of the tasks that have a query row."""
    mask = episodes.query.mask
    if not getattr(mask, "is_fully_addressable", True):
        mask = multihost_utils.process_allgather(mask, tiled=True)
    shape = jax.tree.leaves(episodes.query.x)[0].shape[:2]
    real = np.ones(shape, bool) if mask is None else np.asarray(mask, bool)
    kept = real.any(axis=tuple(range(1, real.ndim)))
    require(kept.any(), "No task has a query row; give some, or check the query mask.")
    return np.flatnonzero(kept).tolist()


def task_metrics(
    learner: Learner,
    state: State,
    episodes: Episodes,
    scored: np.ndarray | None,
    key: jax.Array,
    steps: int | None,
) -> np.ndarray:
    """Adapts to each task's support set, and returns its metric and error, as `[tasks, 2]`.

    The model that adapted to task t is scored on the query set of task `scored[t]`, or of task t if
    `scored` is None.
    """
    arguments = (state, episodes, scored, key, steps, task_shards(learner, episodes))
    return np.asarray(_task_metrics(learner, *arguments), np.float64)


@program(CompileEffort.BRIEF, static_argnums=(0, 5, 6))
def _task_metrics(
    learner: Learner,
    state: State,
    episodes: Episodes,
    scored: jax.Array | None,
    key: jax.Array,
    steps: int | None,
    shards: int,
) -> jax.Array:
    """Computes `task_metrics` in one compiled program, with the tasks split into `shards`."""

    def one_task(common: tuple[State, Any], task: Episodes, task_key: jax.Array) -> jax.Array:
        state, queries = common
        adapt_key, predict_key = jax.random.split(task_key)
        adapted = adapt(learner, state, task.support, key=adapt_key, steps=steps)
        query = task.query
        if queries is not None:
            query = jax.tree.map(lambda leaf: leaf[task.query.x[0]], queries)
        query = encode_rows(learner.objective, query)
        arguments = (learner, adapted, query, Pass("query", False, predict_key))
        score = objective_score(*arguments, forward(*arguments).scores)
        return metric_and_error(learner.objective, score, query)

    def all_tasks(state: State, tasks: Episodes, scored: Any, key: jax.Array) -> jax.Array:
        queries = None
        if scored is not None:
            # Indices stand in for the query sets, since copies of large images may not fit.
            queries, tasks = tasks.query, tasks._replace(query=Rows(scored[:, None], None))
        return map_tasks(learner, one_task, (state, queries), tasks, key, shards)

    return on_mesh(learner, all_tasks, state, episodes, scored, key)
