"""The data that every function takes: tasks, each with a support set and a query set."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metadeconf.errors import require
from metadeconf.model import Moments


class Rows(NamedTuple):
    """Labelled examples. The shapes below are one task's; `Episodes` add a leading task axis.

    Attributes:
        x: Inputs, `[rows, ...]`. uint8 images of `[height, width, channels]` are divided by 255.
        y: Regression targets `[rows, targets]`, or integer class labels `[rows]`.
        mask: True for real rows and False for padding, `[rows]`. Padding may hold any value.
        bins: Integer bin labels for `bins`, `[rows]`.
    """

    x: Any
    y: Any
    mask: Any = None
    bins: Any = None


class Episodes(NamedTuple):
    """A batch of tasks. Each adapts on its support rows and is scored on its query rows."""

    support: Rows
    query: Rows


def masked_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    """Averages over the leading axis where `mask` is set; gives 0 where it never is."""
    kept = jnp.where(_aligned(mask, values), values, 0)
    return kept.sum(0) / jnp.maximum(mask.sum(), 1).astype(values.dtype)


def masked_moments(values: jax.Array, axes: tuple[int, ...], mask: jax.Array) -> Moments:
    """The mean and variance over `axes`, of the real rows only."""
    require(
        0 in axes and len(values) == len(mask),
        f"A batch norm layer got shape {list(values.shape)} for {len(mask)} rows; keep rows on "
        "axis 0 and features on another, so that padding can be left out.",
    )

    def mean(array: jax.Array) -> jax.Array:
        return masked_mean(array.mean(axes[1:], keepdims=True), mask)

    centre = mean(values)
    # A single value has no spread, and dividing other rows by none would blow them up.
    several = mask.sum() * math.prod(values.shape[axis] for axis in axes[1:]) > 1
    # The variance is the same about any fixed point, and this one saves its derivatives a pass.
    fixed = jax.lax.stop_gradient(centre)
    variance = mean(jnp.square(values - fixed)) - jnp.square(centre - fixed)
    return centre, jnp.where(several, variance, 1)


def fill_padding(values: jax.Array, mask: jax.Array) -> jax.Array:
    """Replaces padding by the first real row, or by zeros if there is none.

    NaN in padding would reach the gradients through a masked loss. Zeros would do the same in a
    model that divides by its input's norm.
    """
    if not len(values):
        return values
    filler = jnp.where(mask.any(), values[jnp.argmax(mask)], jnp.zeros_like(values[0]))
    return jnp.where(_aligned(mask, values), values, filler)


def holds_pixels(x: Any, row_axes: int = 1) -> bool:
    """Whether the rows are uint8 images of `[height, width, channels]`."""
    return x.dtype == jnp.uint8 and x.ndim == row_axes + 3


def network_inputs(x: jax.Array, mask: jax.Array) -> jax.Array:
    """One task's inputs with harmless padding, and with uint8 images as floats in [0, 1]."""
    filled = fill_padding(x, mask)
    return filled.astype(jnp.float32) / 255 if holds_pixels(x) else filled


def real_rows(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """One task's mask as booleans, with every row real by default."""
    return jnp.ones(len(x), bool) if mask is None else mask.astype(bool)


def _aligned(mask: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.expand_dims(mask, range(1, values.ndim))
