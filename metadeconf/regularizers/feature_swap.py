"""Feature swap, which replaces the columns that could identify a task with another task's."""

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
    """The regularizer that `feature_swap` builds."""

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
        >>> import jax, numpy as np
        >>> x = np.array([[[0.0]], [[1.0]]])  # Two tasks, whose only column gives the label away.
        >>> episodes, key = md.Episodes(md.Rows(x, x), md.Rows(x, x)), jax.random.key(0)
        >>> model, inner = md.models.mlp(()), md.InnerLoop(steps=0)
        >>> part = md.feature_swap()
        >>> learner = md.learner(model, md.regression(), inner=inner, regularizers=part)
        >>> state = md.init(learner, key, episodes)
        >>> state = md.with_parameters(state, {"head/kernel": np.ones((1, 1))})  # It predicts x.
        >>> # That shortcut would have no loss, but each task gets the other's column.
        >>> round(md.meta_loss(learner, state, key, episodes).item(), 2)
        1.0
    """
    return FeatureSwap(as_columns("feature_swap", columns))


def _joined(task: Episodes) -> Rows:
    """Concatenates the inputs and masks of a task's support and query rows, without labels."""
    x, mask = (jnp.concatenate([getattr(rows, field) for rows in task]) for field in ("x", "mask"))
    return Rows(x, None, mask)


def _constant_columns(task: Episodes) -> jax.Array:
    """Marks the input columns that have the same value in all of a task's real rows."""
    rows = _joined(task)
    x = fill_padding(rows.x, rows.mask)
    return (x == x[0]).all(axis=0)


def _take_columns(swapped: jax.Array, key: jax.Array, task: Episodes, donor: Episodes) -> Episodes:
    """Replaces the `swapped` columns of a task's rows with those of random rows of `donor`."""
    rows, donor_rows = _joined(task), _joined(donor)
    x = jnp.where(swapped, donor_rows.x[pair_rows(key, rows.mask, donor_rows.mask)], rows.x)
    parts = jnp.split(x, [len(task.support.x)])
    return Episodes._make(rows._replace(x=x) for rows, x in zip(task, parts, strict=True))
