"""Encodes checked rows for the loops and hooks: fills the padding, and makes classes one-hot."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.base.episodes import (
    Episodes,
    Rows,
    fill_padding,
    network_inputs,
    real_rows,
    without_masked_labels,
)
from metadeconf.base.objectives import Objective, one_hot

# What stands in for a row weight of 0 under differentiation, as a share of the task's greatest
# weight. It is below float32's rounding error, and its square is still a normal float32.
_SLIGHT_WEIGHT = 1e-8


def encode_rows(objective: Objective, rows: Rows, bin_count: int = 1) -> Rows:
    """Returns one task's rows with harmless padding, a mask, dense targets and one-hot bins."""
    return with_dense_labels(objective, with_harmless_padding(objective, rows), bin_count)


def encode_episodes(objective: Objective, episodes: Episodes, bin_count: int = 1) -> Episodes:
    """Applies `encode_rows` to the support and query rows of every task."""
    return in_each_task(functools.partial(encode_rows, objective, bin_count=bin_count), episodes)


def in_each_task(encode: Any, episodes: Episodes) -> Episodes:
    """Applies a function of one task's rows to all support and query sets."""
    return Episodes._make(map(jax.vmap(encode), episodes))


def with_harmless_padding(objective: Objective, rows: Rows) -> Rows:
    """Replaces one task's masked inputs and labels by valid values, so that no NaN can spread.

    The result's `mask` has one boolean for each row. If the given mask said more, by being numbers
    or by marking single labels, it becomes the result's `weights`.
    """
    mask, weights = real_rows(rows.x, rows.mask), None
    kept = mask if rows.mask is None else rows.mask > 0
    if rows.mask is not None and rows.mask.dtype != bool:
        weights = rows.mask.astype(jnp.promote_types(rows.mask.dtype, jnp.float32))
        # The gradient with respect to a weight of 0 depends on its row, so that row must be kept.
        # A slight weight lets methods that take roots or logarithms of weights see it too.
        revived = ~kept & _is_differentiated(weights) & _is_valid(objective, rows)
        slight = _SLIGHT_WEIGHT * jax.lax.stop_gradient(weights.max(initial=0))
        weights, kept = weights + revived * slight, kept | revived
    elif rows.mask is not None and rows.mask.ndim > 1:
        weights = rows.mask
    kept_rows = None if rows.mask is None else real_rows(rows.x, kept)

    def filled(labels: jax.Array) -> jax.Array:
        labels = without_masked_labels(labels, kept) if kept.ndim > 1 else labels
        return fill_padding(labels, kept_rows)

    y, bins = jax.tree.map(filled, (rows.y, rows.bins))
    return Rows(network_inputs(rows.x, kept_rows), y, mask, bins, rows.classes, weights)


def with_dense_labels(objective: Objective, rows: Rows, bin_count: int) -> Rows:
    """Makes one task's classes and bins one-hot."""
    y = None if rows.y is None else objective.encode(rows.y)
    bins = None if rows.bins is None or bin_count == 1 else one_hot(rows.bins, bin_count)
    if bins is not None and isinstance(y, jax.Array) and bins.ndim < y.ndim:
        # Each label has its row's bin.
        bins = jnp.expand_dims(bins, range(bins.ndim - 1, y.ndim - 1))
        bins = jnp.broadcast_to(bins, (*y.shape[:-1], bin_count))
    return rows._replace(y=y, bins=bins)


def _is_valid(objective: Objective, rows: Rows) -> jax.Array:
    """Marks the entries of the mask whose inputs and labels could be those of a real row."""
    shape = rows.mask.shape

    def for_each_entry(valid: jax.Array, is_label: bool) -> jax.Array:
        axes = len(shape) if is_label and valid.shape[: len(shape)] == shape else 1
        return jnp.expand_dims(valid.all(tuple(range(axes, valid.ndim))), range(axes, len(shape)))

    checks = [for_each_entry(jnp.isfinite(leaf), False) for leaf in jax.tree.leaves(rows.x)]
    checks += [for_each_entry(jnp.isfinite(leaf), True) for leaf in jax.tree.leaves(rows.y)]
    if objective.ways and rows.y is not None:
        checks.append(for_each_entry((rows.y >= 0) & (rows.y < objective.ways), True))
    if rows.bins is not None:
        checks.append(for_each_entry(rows.bins >= 0, True))
    return functools.reduce(jnp.logical_and, checks)


def _is_differentiated(weights: jax.Array) -> jax.Array:
    """Tells whether a derivative with respect to these weights is being taken.

    Otherwise rows of no weight stay padding, which may hold any value, even one that overflows.
    """
    return _one_under_derivative(weights.sum()) > 0


@jax.custom_jvp
def _one_under_derivative(value: jax.Array) -> jax.Array:
    """Returns 0, but 1 while it is being differentiated, through its custom JVP rule."""
    return jnp.zeros_like(value)


_one_under_derivative.defjvp(lambda values, _: (jnp.ones_like(*values), jnp.zeros_like(*values)))
