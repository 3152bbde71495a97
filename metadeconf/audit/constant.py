"""The best prediction that reads no input, against which the audit measures skill."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from metadeconf.base.episodes import Rows, label_weights, length, masked_mean
from metadeconf.base.objectives import (
    Classification,
    Objective,
    Regression,
    Score,
    among_classes,
    label_mean,
)


def best_constant(objective: Objective, queries: Rows, like: Any) -> Any:
    """Returns the scores of one label, from encoded query sets.

    `like` has the shapes of a row's scores.
    """
    if isinstance(objective, Regression | Classification):
        return _mean_target(queries)
    from scipy import optimize  # Slow to import.

    first, unravel = ravel_pytree(jax.tree.map(lambda row: jnp.zeros(row.shape[-1:]), like))

    @jax.jit
    @jax.value_and_grad
    def loss(flat: jax.Array, queries: Rows) -> jax.Array:
        losses = constant_scores(objective, queries, like, unravel(flat)).losses
        return jax.vmap(label_mean)(losses, label_weights(queries)).mean()

    def on_host(flat: np.ndarray) -> tuple[Any, ...]:
        return tuple(np.asarray(some, float) for some in loss(flat.astype(first.dtype), queries))

    return unravel(
        optimize.minimize(on_host, first, jac=True, method="L-BFGS-B").x.astype(first.dtype)
    )


def constant_scores(objective: Objective, queries: Rows, like: Any, constant: Any) -> Score:
    """Scores that constant prediction in each task."""

    def one_task(rows: Rows) -> Score:
        def model(x: Any) -> Any:
            spread = functools.partial(_spread, length(x))
            return among_classes(jax.tree.map(spread, constant, like), rows.classes)

        return objective.score(model(rows.x), rows, model, jax.random.key(0))

    return jax.vmap(one_task)(queries)


def _spread(rows: int, constant: jax.Array, like: Any) -> jax.Array:
    return jnp.broadcast_to(constant, (rows, *like.shape))


@jax.jit
def _mean_target(queries: Rows) -> jax.Array:
    """Returns the mean label.

    For classes that is their shares, of which the commonest is the largest.
    """

    def one_task(rows: Rows) -> jax.Array:
        weights = jnp.expand_dims(label_weights(rows), range(label_weights(rows).ndim, rows.y.ndim))
        columns = (jax.lax.collapse(some, 0, -1) for some in jnp.broadcast_arrays(rows.y, weights))
        return jax.vmap(masked_mean, 1)(*columns)

    return jax.vmap(one_task)(queries).mean(0)
