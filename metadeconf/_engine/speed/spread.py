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

# The default size of a chunk, a rule of thumb: it batches most steps whole, and bounds the memory.
_TASKS_AT_ONCE = 64

OnTasks = Callable[[Any, Episodes, jax.Array], Any]


class Share(NamedTuple):
    """Identifies one thread's part of a batch.

    Attributes:
        place: The part's index, which may be traced.
        of: The number of equal parts.
    """

    place: Any
    of: int


class _Chunks(NamedTuple):
    """Describes how a batch is cut into chunks, which run one after another.

    A shard is a block of successive tasks that lies on some devices of a mesh. Since each chunk
    draws on all shards alike, no task has to move, and all devices work on each chunk.

    Attributes:
        tasks: The number of tasks in the batch.
        shards: The number of shards, which is 1 without a mesh.
        turns: The number of chunks.
        size: The number of tasks that a chunk takes from each shard.
    """

    tasks: int
    shards: int
    turns: int
    size: int

    @classmethod
    def of(cls, learner: Learner, episodes: Episodes, shares: int, shards: int) -> "_Chunks":
        """Plans the chunks so that each of the `shares`, a device or thread, gets equally many."""
        tasks = length(episodes.query.x)
        share = math.ceil(tasks // shards / shares)
        turns = math.ceil(share / (learner.tasks_at_once or _default_at_once(learner, episodes)))
        return cls(tasks, shards, shares * turns, math.ceil(share / turns))

    @property
    def real(self) -> jax.Array:
        """Returns a mask `[turns, shards * size]` that is False for the tasks that are padding."""
        places = jnp.arange(self.turns * self.size).reshape(self.turns, self.size)
        return jnp.tile(places < self.tasks // self.shards, self.shards)

    def cut(self, tree: Any) -> Any:
        """Reshapes arrays from `[tasks, ...]` to `[turns, shards * size, ...]`."""

        def cut_one(leaf: jax.Array) -> jax.Array:
            rest = leaf.shape[1:]
            blocks = leaf.reshape(self.shards, self.tasks // self.shards, *rest)
            padded = padded_to(self.turns * self.size, blocks, axis=1)
            by_chunk = padded.reshape(self.shards, self.turns, self.size, *rest).swapaxes(0, 1)
            return jax.lax.collapse(by_chunk, 1, 3)

        return jax.tree.map(cut_one, tree)

    def joined(self, leaf: jax.Array) -> jax.Array:
        """Undoes `cut` for one array."""
        by_shard = leaf.reshape(self.turns, self.shards, self.size, *leaf.shape[2:]).swapaxes(0, 1)
        blocks = jax.lax.collapse(by_shard, 1, 3)[:, : self.tasks // self.shards]
        return jax.lax.collapse(blocks, 0, 2)


def map_tasks(
    learner: Learner,
    function: OnTasks,
    common: Any,
    episodes: Episodes,
    key: jax.Array,
    shards: int = 1,
) -> Any:
    """Stacks `function(common, task, task_key)` over all tasks of a batch.

    `shards` is the number of blocks into which the caller's mesh divides the tasks.
    """

    def in_turn(common: Any, chunks: Any) -> Any:
        one_task = functools.partial(function, common)
        return _scan(lambda _, chunk: (None, together(one_task, *chunk)), None, chunks)[1]

    layout = _Chunks.of(learner, episodes, device_count(learner.devices), shards)
    chunks = layout.cut((episodes, task_keys(key, episodes)))
    stacked = on_every_device(learner.devices, in_shares(learner.devices, in_turn, common, chunks))
    return jax.tree.map(layout.joined, stacked)


def sum_chunks(
    learner: Learner,
    function: OnTasks,
    common: Any,
    episodes: Episodes,
    key: jax.Array,
    share: Share | None = None,
    shards: int = 1,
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
    layout = _Chunks.of(learner, episodes, shares, shards)
    (tasks, keys), real = layout.cut((episodes, task_keys(key, episodes))), layout.real[..., None]
    tasks = Episodes._make(rows._replace(mask=rows.mask & real) for rows in tasks)
    if share is None:
        return sum_of_shares(learner.devices, in_turn, common, (tasks, keys))

    def take_share(leaf: jax.Array) -> jax.Array:
        return leaf.reshape(shares, layout.turns // shares, *leaf.shape[1:])[share.place]

    return in_turn(common, jax.tree.map(take_share, (tasks, keys)))


def together(
    function: Callable[[Episodes, jax.Array], Any], tasks: Episodes, keys: jax.Array
) -> Any:
    """Stacks `function(task, task_key)` over one chunk, with `vmap` if it has several tasks."""
    if len(keys) > 1:
        return jax.vmap(function)(tasks, keys)
    return _stack_of_one(function(*_first((tasks, keys))))


def has_images(episodes: Episodes) -> bool:
    """Tells whether any input has at least three axes in each row, as images do."""
    return any(leaf.ndim >= 5 for leaf in jax.tree.leaves(episodes.support.x))


def _default_at_once(learner: Learner, episodes: Episodes) -> int:
    """Returns the size of a chunk for a learner that does not set `tasks_at_once`."""
    # One image task fills a CPU's cores, and several at once overflow its caches.
    platform = learner.devices[0].platform if learner.devices else jax.default_backend()
    return 1 if has_images(episodes) and platform == "cpu" else _TASKS_AT_ONCE


def _scan(step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, chunks: Any) -> tuple[Any, Any]:
    """Works as `jax.lax.scan`, but compiles no loop for a single chunk."""
    if len(jax.tree.leaves(chunks)[0]) > 1:
        return jax.lax.scan(step, carry, chunks)
    carry, result = step(carry, _first(chunks))
    return carry, _stack_of_one(result)


def _first(tree: Any) -> Any:
    """Returns the first entry of each array."""
    return jax.tree.map(lambda leaf: leaf[0], tree)


def _stack_of_one(tree: Any) -> Any:
    """Gives each array a leading axis of size 1."""
    return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), tree)
