"""Runs a function of one task over a batch. The choice made here affects speed, never results."""

from collections.abc import Callable
from typing import Any

import jax

from metadeconf.episodes import Episodes
from metadeconf.pairing import task_keys
from metadeconf.settings import Learner

_TASKS_AT_ONCE = 64


def map_tasks(
    learner: Learner,
    function: Callable[[Episodes, jax.Array], Any],
    episodes: Episodes,
    key: jax.Array,
) -> Any:
    """Stacks `function(task, task_key)`. A task's key depends only on its place in the batch."""

    keyed = (episodes, task_keys(key, episodes))
    at_once = learner.tasks_at_once or _default_at_once(episodes)
    if at_once >= len(episodes.query.x):
        return jax.vmap(function)(*keyed)
    batch_size = at_once if at_once > 1 else None
    return jax.lax.map(lambda pair: function(*pair), keyed, batch_size=batch_size)


def _default_at_once(episodes: Episodes) -> int:
    # One image task fills a CPU's cores, and several at once overflow its caches.
    images = episodes.support.x.ndim >= 5
    return 1 if images and jax.default_backend() == "cpu" else _TASKS_AT_ONCE
