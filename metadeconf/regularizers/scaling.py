"""Task augmentation by random scaling, which turns each training task into a range of tasks."""

import dataclasses
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from metadeconf.base.columns import Columns, as_columns, check_columns, column_mask
from metadeconf.base.contexts import Layout
from metadeconf.base.episodes import Episodes
from metadeconf.base.errors import require, require_number
from metadeconf.base.learner import Learner
from metadeconf.base.model import INPUT
from metadeconf.base.parts import Regularizer


@dataclasses.dataclass(frozen=True)
class LabelScale(Regularizer):
    """The regularizer that `label_scale` builds."""

    limit: float

    def check(self, learner: Learner) -> None:
        require(
            not learner.objective.ways, "Class labels cannot be scaled; use label_shuffle instead."
        )

    def init(self, key: jax.Array, layout: Layout) -> None:
        layout.check_dense_labels(self.name)

    def rewrite_task(self, key: jax.Array, task: Episodes) -> Episodes:
        factors = _factors(key, self.limit, task.support.y)
        return Episodes._make(rows._replace(y=rows.y * factors) for rows in task)


@dataclasses.dataclass(frozen=True)
class InputScale(Regularizer):
    """The regularizer that `input_scale` builds."""

    limit: float
    columns: Columns

    def init(self, key: jax.Array, layout: Layout) -> None:
        layout.check_alterable(self.name, [INPUT])
        check_columns(self.name, self.columns, layout)

    def rewrite_task(self, key: jax.Array, task: Episodes) -> Episodes:
        drawn = _factors(key, self.limit, task.support.x)
        factors = jnp.where(column_mask(self.columns, len(drawn)), drawn, 1)
        return Episodes._make(rows._replace(x=rows.x * factors) for rows in task)


def label_scale(limit: float = 2.0) -> Regularizer:
    """Multiplies all of a training task's labels by one factor for each target.

    Args:
        limit: The factor is log-uniform from 1 / `limit` to `limit`.

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.zeros((1, 1, 1)), np.ones((1, 1, 1)))  # One task: x = 0, y = 1.
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> model, inner = md.models.mlp(()), md.InnerLoop(steps=0)  # It predicts 0.
        >>> part = md.label_scale(2.0)
        >>> learner = md.learner(model, md.regression(), inner=inner, regularizers=part)
        >>> state = md.init(learner, key, episodes)
        >>> keys = jax.random.split(key, 30)
        >>> losses = np.array([md.meta_loss(learner, state, key, episodes) for key in keys])
        >>> labels = np.sqrt(losses)  # The label in each draw.
        >>> bool(0.5 <= labels.min() < 1 < labels.max() <= 2)
        True
    """
    return LabelScale(_checked_limit(limit))


def input_scale(limit: float = 1.1, *, columns: Iterable[int] | None = None) -> Regularizer:
    """Multiplies all of a training task's inputs by one factor for each column, or image channel.

    Args:
        limit: As in `label_scale`.
        columns: Scale only these entries of the input's last axis.

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((1, 1, 1)), np.zeros((1, 1, 1)))  # One task: x = 1, y = 0.
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> model, inner = md.models.mlp(()), md.InnerLoop(steps=0)
        >>> part = md.input_scale(2.0)
        >>> learner = md.learner(model, md.regression(), inner=inner, regularizers=part)
        >>> state = md.init(learner, key, episodes)
        >>> state = md.with_parameters(state, {"head/kernel": np.ones((1, 1))})  # It predicts x.
        >>> keys = jax.random.split(key, 30)
        >>> losses = np.array([md.meta_loss(learner, state, key, episodes) for key in keys])
        >>> inputs = np.sqrt(losses)  # The input in each draw.
        >>> bool(0.5 <= inputs.min() < 1 < inputs.max() <= 2)
        True
    """
    return InputScale(_checked_limit(limit), as_columns("input_scale", columns))


def _checked_limit(limit: float) -> float:
    """Returns the largest factor as a float, and raises an error if it is below 1."""
    require_number("The scale's limit", limit)
    require(limit >= 1, f"The scale's limit is {limit}; give the largest factor, at least 1.")
    return float(limit)


def _factors(key: jax.Array, limit: float, values: jax.Array) -> jax.Array:
    """Draws a log-uniform factor within [1 / limit, limit] for each column of `values`."""
    log_limit = math.log(limit)
    return jnp.exp(
        jax.random.uniform(key, values.shape[1:][-1:], values.dtype, -log_limit, log_limit)
    )
