"""Runs a function of one task over a batch. The choice made here affects speed, never results."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.episodes import Episodes
from metadeconf.settings import Learner

_TASKS_AT_ONCE = 64


def map_tasks(
    learner: Learner,
    function: Callable[[Episodes, jax.Array], Any],
    episodes: Episodes,
    key: jax.Array,
) -> Any:
    """Stacks `function(task, task_key)`. A task's key depends only on its place in the batch."""

    def run(numbered: tuple[jax.Array, Episodes]) -> Any:
        index, task = numbered
        return function(task, jax.random.fold_in(key, index))

    tasks = len(episodes.query.x)
    numbered = (jnp.arange(tasks), episodes)
    at_once = learner.tasks_at_once or _default_at_once(episodes)
    if at_once >= tasks:
        return jax.vmap(run)(numbered)
    return jax.lax.map(run, numbered, batch_size=at_once if at_once > 1 else None)


def _default_at_once(episodes: Episodes) -> int:
    # One image task fills a CPU's cores, and several at once overflow its caches.
    images = episodes.support.x.ndim >= 5
    return 1 if images and jax.default_backend() == "cpu" else _TASKS_AT_ONCE
