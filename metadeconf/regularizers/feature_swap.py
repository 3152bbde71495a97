"""Feature swap, our own: the columns that could name a task come from another task."""

import dataclasses
import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from metadeconf.base.columns import Columns, as_columns, check_columns, check_flat_rows, column_mask
from metadeconf.base.contexts import Layout
from metadeconf.base.episodes import Episodes, Rows, fill_padding, task_keys
from metadeconf.base.objectives import Objective
from metadeconf.base.parts import Regularizer
from metadeconf.regularizers.pairing import other_tasks, pair_rows


@dataclasses.dataclass(frozen=True)
class FeatureSwap(Regularizer):
    columns: Columns

    def init(self, key: jax.Array, layout: Layout) -> None:
        check_flat_rows(self.name, layout)
        check_columns(self.name, self.columns, layout)

    def rewrite_batch(self, key: jax.Array, episodes: Episodes, objective: Objective) -> Episodes:
        task_key, row_key = jax.random.split(key)
        if self.columns is None:
            swapped = jax.vmap(_constant_columns)(episodes).all(axis=0)
        else:
            swapped = jnp.asarray(column_mask(self.columns, episodes.query.x.shape[-1]))
        donors = other_tasks(task_key, episodes, self.name)
        take = functools.partial(_take_columns, swapped)
        return jax.vmap(take)(task_keys(row_key, episodes), episodes, donors)


def feature_swap(columns: Iterable[int] | None = None) -> Regularizer:
    """Gives each training task some columns of another one, in support and query rows alike.

    The columns then say nothing about the labels, so the model learns to ignore them. That hurts
    where they hold real information, so compare it with its absence on validation tasks.

    It needs flat rows, and at least two tasks in a batch. The method is our own.

    Args:
        columns: By default, those that are constant within every task of the batch. Name them if
            they vary within a task, as a noisy id does.

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> part = md.feature_swap()
        >>> learner = md.learner(md.models.mlp((40,)), md.regression(), regularizers=part)
        >>> part in learner.parts
        True
    """
    return FeatureSwap(as_columns("feature_swap", columns))


def _joined(task: Episodes) -> Rows:
    x, mask = (jnp.concatenate([getattr(rows, field) for rows in task]) for field in ("x", "mask"))
    return Rows(x, None, mask)


def _constant_columns(task: Episodes) -> jax.Array:
    rows = _joined(task)
    x = fill_padding(rows.x, rows.mask)
    return (x == x[0]).all(axis=0)


def _take_columns(swapped: jax.Array, key: jax.Array, task: Episodes, donor: Episodes) -> Episodes:
    rows, other = _joined(task), _joined(donor)
    x = jnp.where(swapped, other.x[pair_rows(key, rows.mask, other.mask)], rows.x)
    parts = jnp.split(x, [len(task.support.x)])
    return Episodes._make(rows._replace(x=x) for rows, x in zip(task, parts, strict=True))
