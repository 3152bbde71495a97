"""The data that every function takes: tasks, each with a support set and a query set."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metadeconf.base.errors import require

Moments = tuple[jax.Array, jax.Array]


class Rows(NamedTuple):
    """Holds labelled examples, as NumPy or JAX arrays.

    The shapes below are one task's, and `Episodes` add a leading axis of tasks. Pad ragged tasks to
    one size and mark the real rows. Inputs and targets are not rescaled, so bring them to about ±1,
    or lower the inner rate.

    Attributes:
        x: Inputs: an array `[rows, ...]`, or any pytree of such arrays. uint8 images of `[height,
            width, channels]` are divided by 255; give grids of codes as int32.
        y: Regression targets `[rows, targets]`, or integer class labels `[rows]`. For a label per
            token or pixel, those axes follow the rows. An `objective` of your own takes any pytree.
        mask: True for real rows and False for padding, `[rows]`, or the same for each label.
            Padded rows and masked labels may hold any value. Numbers are weights: a row of weight 2
            counts as that row twice, except in batch norm's statistics. So their overall scale
            matters to the Bayesian backbones and `in_context`, and to no mean loss. The gradient
            with respect to a weight of 0 is that of a slight weight, if the row's values are valid.
        bins: Integer bin labels for `bins`, for each row or each label.
        classes: True for the classes that the task has, `[ways]`. No other is ever predicted.
        weights: The library sets this for hooks, whose `mask` is one boolean for each row. It holds
            the given mask if that said more, and is None otherwise.
    """

    x: Any
    y: Any
    mask: Any = None
    bins: Any = None
    classes: Any = None
    weights: Any = None


class Episodes(NamedTuple):
    """Holds a batch of tasks, each with support rows to adapt on and query rows to be scored on.

    Attributes:
        support: `Rows` whose arrays have the shape `[tasks, rows, ...]`.
        query: `Rows` for the same tasks. Their number may differ.
    """

    support: Rows
    query: Rows


def length(tree: Any) -> int:
    """Returns the size of the first axis, which all of the tree's arrays share."""
    return len(jax.tree.leaves(tree)[0])


def task_keys(key: jax.Array, episodes: Episodes) -> jax.Array:
    """Returns a key for each task, which depends only on its place in the batch."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(length(episodes.query.x)))


def is_array(tree: Any) -> bool:
    """Tells whether `tree` is a single leaf, such as an array, and not a container or None."""
    return jax.tree_util.all_leaves([tree])


def is_float_array(tree: Any) -> bool:
    """Tells whether `tree` is a single array of floats."""
    return is_array(tree) and jnp.issubdtype(tree.dtype, jnp.floating)


def label_weights(rows: Rows) -> jax.Array:
    """Tells how much each row, or each label, counts.

    Args:
        rows: Rows as a hook gets them.

    Returns:
        Their weights if the caller gave any, and otherwise their mask.

    Example:
        >>> import metadeconf as md
        >>> md.label_weights(md.Rows(x=None, y=None, mask=[True, False]))
        [True, False]
    """
    return rows.mask if rows.weights is None else rows.weights


def masked_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    """Averages values over their leading axes, without the padding.

    Args:
        values: An array whose leading axes are those of the mask.
        mask: Booleans that mark the real entries, or weights.

    Returns:
        The mean, or 0 if nothing has any weight.

    Example:
        >>> import metadeconf as md
        >>> import jax.numpy as jnp
        >>> float(md.masked_mean(jnp.array([1.0, 3.0, jnp.nan]), jnp.array([True, True, False])))
        2.0
    """
    axes, aligned = tuple(range(mask.ndim)), _aligned(mask, values)
    if mask.dtype == bool:
        total = jnp.maximum(mask.sum(), 1)
        return jnp.where(aligned, values, 0).sum(axes) / total.astype(jnp.result_type(values, 0.0))
    # A finite value of weight 0 is kept, since the gradient with respect to its weight needs it.
    weighted = jnp.where((aligned > 0) | jnp.isfinite(values), values, 0) * aligned
    return weighted.sum(axes) / jnp.where(mask.any(), mask.sum(), 1)


def masked_moments(
    values: jax.Array, axes: tuple[int, ...], mask: jax.Array, entries: jax.Array | None = None
) -> Moments:
    """Returns batch norm's mean and variance over `axes`, without the padding.

    `mask` marks the real rows. `entries`, if given, marks the entries of those rows that count.
    """
    require(
        0 in axes and len(values) == len(mask),
        f"A batch norm layer got shape {list(values.shape)} for {len(mask)} rows; keep rows on "
        "axis 0 and features on another, so that padding can be left out.",
    )
    count = mask.sum() * math.prod(values.shape[axis] for axis in axes[1:])
    if entries is not None:
        entries = jnp.broadcast_to(entries, values.shape).astype(bool) & _aligned(mask, values)
        count = entries.sum(axes, keepdims=True)[0]

    def mean(array: jax.Array) -> jax.Array:
        if entries is None:
            return masked_mean(array.mean(axes[1:], keepdims=True), mask)
        return array.sum(axes, keepdims=True, where=entries)[0] / jnp.maximum(count, 1)

    centre = mean(values)
    # The variance is the same about any fixed point, and this one saves its derivatives a pass.
    fixed = jax.lax.stop_gradient(centre)
    variance = mean(jnp.square(values - fixed)) - jnp.square(centre - fixed)
    # A single value has no spread, and dividing other rows by none would blow them up.
    return centre, jnp.where(count > 1, variance, 1)


def fill_padding(values: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Replaces padding by the first real row, or by zeros if there is none.

    NaN in padding would reach the gradients through a masked loss. Zeros would do the same in a
    model that divides by its input's norm. With a `mask` of None, every row is real.
    """
    return jnp.asarray(values) if mask is None or not len(values) else _filled(values, mask)


@jax.jit  # Many programs call it several times, and this traces it once for each shape.
def _filled(values: jax.Array, mask: jax.Array) -> jax.Array:
    """Does the work of `fill_padding`, for rows that have a mask."""
    filler = jnp.where(mask.any(), values[jnp.argmax(mask)], jnp.zeros_like(values[0]))
    return jnp.where(_aligned(mask, values), values, filler)


def without_masked_labels(labels: jax.Array, kept: jax.Array) -> jax.Array:
    """Puts zeros in place of the labels that are not `kept`."""
    if labels.shape[: kept.ndim] != kept.shape:
        return labels
    return jnp.where(_aligned(kept, labels), labels, jnp.zeros((), labels.dtype))


def by_label(rows: Rows, features: jax.Array) -> tuple[jax.Array, Rows]:
    """Flattens any axes of tokens or pixels into rows, so that a head gets one row for each label.

    Returns the flat features and the matching `Rows`. Their `x` is the features, unless the inputs
    were already one array with a row for each label.
    """
    places = features.shape[:-1]
    if len(places) == 1:
        return features, rows if is_array(rows.x) else rows._replace(x=features)

    def flat(values: jax.Array) -> jax.Array:
        return values.reshape(math.prod(places), values.shape[-1])

    weights = label_weights(rows)
    weights = jnp.broadcast_to(_aligned(weights, features[..., 0]), places).reshape(-1)
    y, bins = jax.tree.map(flat, (rows.y, rows.bins))
    return flat(features), Rows(flat(features), y, weights > 0, bins, rows.classes, weights)


def holds_pixels(x: Any, row_axes: int = 1) -> bool:
    """Tells whether the rows are uint8 images of `[height, width, channels]`."""
    return x.dtype == jnp.uint8 and x.ndim == row_axes + 3


def network_inputs(x: Any, mask: jax.Array | None = None) -> Any:
    """Returns one task's inputs with the padding filled, and uint8 images as floats in [0, 1].

    Without a `mask`, every row is real.
    """

    def prepared(leaf: jax.Array) -> jax.Array:
        filled = fill_padding(leaf, mask)
        return filled.astype(jnp.float32) / 255 if holds_pixels(leaf) else filled

    return jax.tree.map(prepared, x)


def real_rows(x: Any, mask: jax.Array | None) -> jax.Array:
    """Returns a boolean for each of one task's rows: True if any entry of its mask is not 0.

    Without a mask, every row is real.
    """
    if mask is None:
        return jnp.ones(length(x), bool)
    return mask.astype(bool).any(tuple(range(1, mask.ndim))) if mask.ndim > 1 else mask.astype(bool)


def _aligned(mask: jax.Array, values: jax.Array) -> jax.Array:
    """Adds trailing axes to `mask`, so that it broadcasts against `values`."""
    return jnp.expand_dims(mask, range(mask.ndim, values.ndim))
