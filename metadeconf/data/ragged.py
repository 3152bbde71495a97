"""Draws rows from tasks of unequal size, in time and memory that do not grow with the largest."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class RaggedRows(NamedTuple):
    """Holds all tasks' row numbers in one array, each task's `sizes` of them from its `starts`."""

    rows: jax.Array
    starts: jax.Array
    sizes: jax.Array

    @classmethod
    def of(cls, rows: np.ndarray, sizes: np.ndarray) -> "RaggedRows":
        """Takes rows as `arranged` orders them, and each task's number of them."""
        return cls._make(map(jnp.asarray, (rows, sizes.cumsum() - sizes, sizes)))

    def draw(
        self,
        key: jax.Array,
        task: jax.Array,
        count: int,
        in_order: int = 0,
        skipped: jax.Array | int = 0,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns `count` rows of one task without replacement, and a mask of the real ones.

        The task's first `skipped` rows are left out, and the next `in_order` come first. Padding
        repeats a row of the same task, so that nothing of another task is ever handed out.
        """
        size = self.sizes[task] - skipped
        drawn = in_order + _distinct(key, size - in_order, count - in_order)
        mask = jnp.arange(count) < size
        places = jnp.where(mask, jnp.concatenate([jnp.arange(in_order), drawn]), 0)
        return self.rows[self.starts[task] + skipped + places], mask


def arranged(
    tasks: np.ndarray, times: np.ndarray | None = None, in_order: int = 0, seed: int = 0
) -> np.ndarray:
    """Returns the rows of each task together: its earliest `in_order` by time, and then the
    others at random. Task -1 is left out."""
    rows = np.flatnonzero(tasks >= 0)
    rows = rows[np.lexsort((rows if times is None else times[rows], tasks[rows]))]
    owners = tasks[rows]
    early = np.arange(len(rows)) - np.searchsorted(owners, owners) < in_order * (times is not None)
    lottery = np.where(early, -1, np.random.RandomState(seed).random_sample(len(rows)))
    return rows[np.lexsort((lottery, owners))]


def _distinct(key: jax.Array, size: jax.Array, count: int) -> jax.Array:
    """Returns `count` different numbers below `size`, in random order; all of them, if too few.

    One comes from each of `count` stretches of a circle that is turned at random, so every number
    is equally likely.
    """
    shift_key, pick_key, order_key = jax.random.split(key, 3)
    steps, taken = jnp.arange(count + 1), jnp.minimum(count, size)
    edges = steps * (size // taken) + jnp.minimum(steps, size % taken)
    picks = jax.random.randint(pick_key, (count,), edges[:-1], edges[1:])
    lottery = jnp.where(steps[:-1] < taken, jax.random.uniform(order_key, (count,)), 2)
    return ((picks + jax.random.randint(shift_key, (), 0, size)) % size)[jnp.argsort(lottery)]
