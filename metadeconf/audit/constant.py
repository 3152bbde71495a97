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
    """Returns the constant prediction with the least loss on encoded query sets.

    That is the mean target for regression and classification. For any other objective it is found
    by L-BFGS. `like` has the shapes of one row's scores, and the result keeps only their last axis.
    """
    if isinstance(objective, Regression | Classification):
        return _mean_target(queries)
    from scipy import optimize  # Slow to import.

    zeros, unravel = ravel_pytree(jax.tree.map(lambda row: jnp.zeros(row.shape[-1:]), like))

    @jax.jit
    @jax.value_and_grad
    def loss(flat: jax.Array, queries: Rows) -> jax.Array:
        losses = constant_scores(objective, queries, like, unravel(flat)).losses
        return jax.vmap(label_mean)(losses, label_weights(queries)).mean()

    def on_host(flat: np.ndarray) -> tuple[Any, ...]:
        return tuple(
            np.asarray(output, float) for output in loss(flat.astype(zeros.dtype), queries)
        )

    return unravel(
        optimize.minimize(on_host, zeros, jac=True, method="L-BFGS-B").x.astype(zeros.dtype)
    )


def constant_scores(objective: Objective, queries: Rows, like: Any, constant: Any) -> Score:
    """Scores the `constant` prediction on each task's query set."""

    def one_task(rows: Rows) -> Score:
        def model(x: Any) -> Any:
            spread = functools.partial(_repeat_for_rows, length(x))
            return among_classes(jax.tree.map(spread, constant, like), rows.classes)

        return objective.score(model(rows.x), rows, model, jax.random.key(0))

    return jax.vmap(one_task)(queries)


def _repeat_for_rows(rows: int, constant: jax.Array, like: Any) -> jax.Array:
    """Repeats a constant prediction for a number of rows, each with the shape of `like`."""
    return jnp.broadcast_to(constant, (rows, *like.shape))


@jax.jit
def _mean_target(queries: Rows) -> jax.Array:
    """Returns the mean target, with each task weighted equally.

    For one-hot classes this gives the class frequencies, so the commonest class scores highest.
    """

    def one_task(rows: Rows) -> jax.Array:
        weights = jnp.expand_dims(label_weights(rows), range(label_weights(rows).ndim, rows.y.ndim))
        columns = (
            jax.lax.collapse(array, 0, -1) for array in jnp.broadcast_arrays(rows.y, weights)
        )
        return jax.vmap(masked_mean, 1)(*columns)

    return jax.vmap(one_task)(queries).mean(0)
