"""Draws rows from tasks of unequal size, in time and memory that do not grow with the largest."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class RaggedRows(NamedTuple):
    """Holds the row indices of tasks of unequal size, without padding.

    Attributes:
        rows: All tasks' row indices, one task after another.
        starts: Where each task begins in `rows`, `[tasks]`.
        sizes: Each task's number of rows, `[tasks]`.
    """

    rows: jax.Array
    starts: jax.Array
    sizes: jax.Array

    @classmethod
    def of(cls, rows: np.ndarray, sizes: np.ndarray) -> "RaggedRows":
        """Builds one from the `rows` that `sorted_rows` returns, and each task's number of rows."""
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

        The task's first `skipped` rows are left out. The next `in_order` come first, and the rest
        are drawn at random. Padding repeats a row of the same task, so no other task's data can
        leak in.
        """
        size = self.sizes[task] - skipped
        drawn = in_order + _distinct(key, size - in_order, count - in_order)
        mask = jnp.arange(count) < size
        places = jnp.where(mask, jnp.concatenate([jnp.arange(in_order), drawn]), 0)
        return self.rows[self.starts[task] + skipped + places], mask


def sorted_rows(
    tasks: np.ndarray, times: np.ndarray | None = None, in_order: int = 0, seed: int = 0
) -> np.ndarray:
    """Returns row indices grouped by task, and shuffled within each task.

    `tasks` is each row's task, or -1 to leave the row out. With `times`, a task's earliest
    `in_order` rows come first, in the order of time.
    """
    rows = np.flatnonzero(tasks >= 0)
    rows = rows[np.lexsort((rows if times is None else times[rows], tasks[rows]))]
    owners = tasks[rows]
    early = np.arange(len(rows)) - np.searchsorted(owners, owners) < in_order * (times is not None)
    sort_keys = np.where(early, -1, np.random.RandomState(seed).random_sample(len(rows)))
    return rows[np.lexsort((sort_keys, owners))]


def _distinct(key: jax.Array, size: jax.Array, count: int) -> jax.Array:
    """Draws `count` distinct integers below `size`, in random order.

    The range is cut into `count` strata, one integer is drawn from each, and all are shifted by a
    random offset modulo `size`. So every integer is equally likely, and the cost does not depend on
    `size`. If `size` is less than `count`, the first `size` results hold all the integers.
    """
    shift_key, pick_key, order_key = jax.random.split(key, 3)
    steps, strata = jnp.arange(count + 1), jnp.minimum(count, size)
    edges = steps * (size // strata) + jnp.minimum(steps, size % strata)
    picks = jax.random.randint(pick_key, (count,), edges[:-1], edges[1:])
    sort_keys = jnp.where(steps[:-1] < strata, jax.random.uniform(order_key, (count,)), 2)
    return ((picks + jax.random.randint(shift_key, (), 0, size)) % size)[jnp.argsort(sort_keys)]
