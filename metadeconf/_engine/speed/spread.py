"""Runs a function over a batch of tasks. The choices made here affect speed, never results.

Each device or thread takes a share of the tasks. It runs that in chunks, one after another, and a
chunk's tasks together. A task's key depends only on its place in the batch.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metadeconf._engine.speed.devices import (
    device_count,
    in_shares,
    on_every_device,
    padded_to,
    sum_of_shares,
)
from metadeconf.base.episodes import Episodes, length, task_keys
from metadeconf.base.learner import Learner

_TASKS_AT_ONCE = 64

OnTasks = Callable[[Any, Episodes, jax.Array], Any]


class Share(NamedTuple):
    """Names one `of` so many equal parts of a batch, by its `place`, which may be traced."""

    place: Any
    of: int


def map_tasks(
    learner: Learner, function: OnTasks, common: Any, episodes: Episodes, key: jax.Array
) -> Any:
    """Stacks `function(common, task, task_key)`."""

    def in_turn(common: Any, chunks: Any) -> Any:
        one_task = functools.partial(function, common)
        return _scan(lambda _, chunk: (None, together(one_task, *chunk)), None, chunks)[1]

    chunks = _chunked(learner, episodes, key, device_count(learner.devices))
    stacked = on_every_device(learner.devices, in_shares(learner.devices, in_turn, common, chunks))
    tasks = length(episodes.query.x)
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:tasks], stacked)


def sum_chunks(
    learner: Learner,
    function: OnTasks,
    common: Any,
    episodes: Episodes,
    key: jax.Array,
    share: Share | None = None,
) -> Any:
    """Adds `function(common, tasks, task_keys)` over the chunks, in the memory that one takes.

    The episodes need masks. The tasks that pad a chunk have no real rows. With a `share`, only
    that part of the chunks is added.
    """

    def in_turn(common: Any, chunks: Any) -> Any:
        if len(chunks[1]) == 1:
            return function(common, *_first(chunks))
        traced_once = jax.jit(function)

        def add(total: Any, chunk: Any) -> tuple[Any, None]:
            return optax.tree.add(total, traced_once(common, *chunk)), None

        zero = optax.tree.zeros_like(traced_once.eval_shape(common, *_first(chunks)))
        return _scan(add, zero, chunks)[0]

    shares = share.of if share else device_count(learner.devices)
    tasks, keys = _chunked(learner, episodes, key, shares)
    chunks, size = keys.shape[:2]
    real = (jnp.arange(chunks * size) < length(episodes.query.x)).reshape(chunks, size, 1)
    tasks = Episodes._make(rows._replace(mask=rows.mask & real) for rows in tasks)
    if share is None:
        return sum_of_shares(learner.devices, in_turn, common, (tasks, keys))

    def own(leaf: jax.Array) -> jax.Array:
        return leaf.reshape(shares, chunks // shares, *leaf.shape[1:])[share.place]

    return in_turn(common, jax.tree.map(own, (tasks, keys)))


def together(
    function: Callable[[Episodes, jax.Array], Any], tasks: Episodes, keys: jax.Array
) -> Any:
    """Stacks `function(task, task_key)` over one chunk."""
    if len(keys) > 1:
        return jax.vmap(function)(tasks, keys)
    return _stack_of_one(function(*_first((tasks, keys))))


def has_images(episodes: Episodes) -> bool:
    return any(leaf.ndim >= 5 for leaf in jax.tree.leaves(episodes.support.x))


def _chunked(
    learner: Learner, episodes: Episodes, key: jax.Array, shares: int
) -> tuple[Episodes, jax.Array]:
    """Tasks and their keys as `[chunks, size, ...]`, with as many chunks for each share."""
    share = math.ceil(length(episodes.query.x) / shares)
    turns = math.ceil(share / (learner.tasks_at_once or _default_at_once(learner, episodes)))
    chunks, size = shares * turns, math.ceil(share / turns)
    keyed = padded_to(chunks * size, (episodes, task_keys(key, episodes)))
    return jax.tree.map(lambda leaf: leaf.reshape(chunks, size, *leaf.shape[1:]), keyed)


def _default_at_once(learner: Learner, episodes: Episodes) -> int:
    # One image task fills a CPU's cores, and several at once overflow its caches.
    platform = learner.devices[0].platform if learner.devices else jax.default_backend()
    return 1 if has_images(episodes) and platform == "cpu" else _TASKS_AT_ONCE


def _scan(step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, chunks: Any) -> tuple[Any, Any]:
    if len(jax.tree.leaves(chunks)[0]) > 1:
        return jax.lax.scan(step, carry, chunks)
    carry, result = step(carry, _first(chunks))
    return carry, _stack_of_one(result)


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], tree)


def _stack_of_one(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), tree)
