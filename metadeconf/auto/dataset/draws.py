"""Draws episodes whose inputs are row numbers, so that no table is copied to be sampled."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from metadeconf.data.samplers import PoolSampler, each_task
from metadeconf.episodes import Episodes, Rows


class Trial(NamedTuple):
    """Fixed episodes on which every method is scored. Episode e is a draw of task e mod `tasks`.

    `units` has each query row's task, group or class. Only those are independent of each other.
    """

    episodes: Episodes
    tasks: int
    units: np.ndarray

    def by_unit(self, row_scores: np.ndarray) -> np.ndarray:
        """Each unit's mean, in which every episode weighs the same."""
        mask = self.episodes.query.mask
        shares = (mask / mask.sum(1, keepdims=True))[mask]
        _, units = np.unique(self.units[mask], return_inverse=True)
        return np.bincount(units, shares * row_scores[mask]) / np.bincount(units, shares)


class RowSampler(PoolSampler):
    """Its memory and time do not grow with the largest task, as `TaskSampler`'s do.

    Attributes:
        rows: Each task's rows together, from `starts`. They are in random order, except that the
            earliest `shots` come first if `ordered`, and are then always the support set.
    """

    rows: jax.Array
    labels: jax.Array
    starts: jax.Array
    sizes: jax.Array
    shots: int = struct.field(pytree_node=False)
    queries: int = struct.field(pytree_node=False)
    ordered: bool = struct.field(pytree_node=False)

    def trial(self, key: jax.Array, episodes: int, most_tasks: int) -> tuple[Episodes, int]:
        """Draws each task equally often, for at least `episodes` in all, and counts the tasks."""
        order = np.random.default_rng(0).permutation(len(self.sizes))[:most_tasks]
        places = np.tile(order, math.ceil(episodes / len(order)))
        return jax.device_get(self._of_tasks(key, places)), len(order)

    @jax.jit
    def _of_tasks(self, key: jax.Array, tasks: jax.Array) -> Episodes:
        return each_task(
            lambda own, key, place: own._draw(key, tasks[place]), self, key, len(tasks)
        )

    def _task(self, key: jax.Array, place: jax.Array) -> Episodes:
        task_key, row_key = jax.random.split(key)
        return self._draw(row_key, jax.random.randint(task_key, (), 0, len(self.sizes)))

    def _draw(self, key: jax.Array, task: jax.Array) -> Episodes:
        fixed, count = self.shots * self.ordered, self.shots + self.queries
        drawn = fixed + _distinct(key, self.sizes[task] - fixed, count - fixed)
        mask = jnp.arange(count) < self.sizes[task]
        places = jnp.where(mask, jnp.concatenate([jnp.arange(fixed), drawn]), 0)
        rows = self.rows[self.starts[task] + places]
        part = functools.partial(_part, Rows(rows, self.labels[rows], mask))
        return Episodes(part(slice(self.shots)), part(slice(self.shots, None)))


def _part(rows: Rows, which: slice) -> Rows:
    return jax.tree.map(lambda leaf: leaf[which], rows)


def _distinct(key: jax.Array, size: jax.Array, count: int) -> jax.Array:
    """`count` different numbers below `size`, in random order; all of them first, if too few.

    One comes from each of `count` stretches of a circle that is turned at random.
    """
    shift_key, pick_key, order_key = jax.random.split(key, 3)
    steps, taken = jnp.arange(count + 1), jnp.minimum(count, size)
    edges = steps * (size // taken) + jnp.minimum(steps, size % taken)
    picks = jax.random.randint(pick_key, (count,), edges[:-1], edges[1:])
    lottery = jnp.where(steps[:-1] < taken, jax.random.uniform(order_key, (count,)), 2)
    return ((picks + jax.random.randint(shift_key, (), 0, size)) % size)[jnp.argsort(lottery)]


def arranged(tasks: np.ndarray, times: np.ndarray | None, shots: int, seed: int) -> np.ndarray:
    """The rows of all tasks, in the order that `RowSampler` takes. Task -1 is left out."""
    rows = np.flatnonzero(tasks >= 0)
    rows = rows[np.lexsort((rows if times is None else times[rows], tasks[rows]))]
    owners = tasks[rows]
    early = np.arange(len(rows)) - np.searchsorted(owners, owners) < shots * (times is not None)
    lottery = np.where(early, -1, np.random.RandomState(seed).random_sample(len(rows)))
    return rows[np.lexsort((lottery, owners))]
