"""The layers that the bundled networks and the adapters share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.linen import dtypes as linen_dtypes
from flax.nnx.nn import dtypes as nnx_dtypes

from metadeconf.base.model import Averaging, Taps
from metadeconf.models.first_block import Convolved
from metadeconf.models.pooling import PooledBatchNorm, max_pool


class Site(nn.Module):
    """Marks a place in a Linen or NNX module where methods may act: `Site(name="block1")(x)`.

    Outside a learner it returns its input. Give each site a name of its own, and put none on the
    output, or dropout would act there twice.

    Every model also has the site "input", or "input/NAME" for each array of floats in a pytree, and
    the site "features". That is the model's output, or with `head=False` the inputs of a Flax
    module's last dense or convolutional layer.
    """

    def __call__(self, x: jax.Array) -> jax.Array:
        return x


def has_usual_product(layer: Any) -> bool:
    """Returns whether a Linen or NNX dense or einsum layer uses Flax's default product."""
    return (
        getattr(layer, "dot_general", None) in (None, jax.lax.dot_general)
        and getattr(layer, "dot_general_cls", None) is None
        and getattr(layer, "einsum_op", jnp.einsum) is jnp.einsum
        and layer.promote_dtype in (linen_dtypes.promote_dtype, nnx_dtypes.promote_dtype)
    )


def feature_axes(layer: Any, x: jax.Array) -> list[int]:
    """Returns the axes of `x` that a Linen or NNX `BatchNorm` keeps statistics for."""
    return sorted(int(axis) % x.ndim for axis in np.atleast_1d(layer.axis))


def uses_running_average(layer: Any, use_running_average: bool | None = None, **_: Any) -> bool:
    """Returns whether a `BatchNorm` call asks for running averages, by argument or attribute."""
    return bool(layer.use_running_average if use_running_average is None else use_running_average)


def task_batch_norm(
    layer: Any,
    name: str,
    x: jax.Array,
    scale: Any,
    bias: Any,
    mask: Any,
    taps: Taps,
    averaging: Averaging,
    convolved: Convolved | None = None,
) -> jax.Array:
    """Applies the batch norm `layer` with the task's statistics, which leave padding out.

    `convolved` is the call that gave `x`, if `x` is the unaltered output of a convolution.
    """
    kept = feature_axes(layer, x)
    input_dtype, x = x.dtype, x.astype(jnp.promote_types(x.dtype, jnp.float32))
    values = x
    if isinstance(layer, PooledBatchNorm):
        sign = None if scale is None else jnp.sign(scale)
        if convolved and convolved.is_first_block:
            values, x = convolved.summarised_and_pooled(sign)
        else:
            x = max_pool(x, sign)
    mean, variance = taps.moments(
        name, values, tuple(axis for axis in range(x.ndim) if axis not in kept), mask, averaging
    )
    factor = jax.lax.rsqrt(variance + layer.epsilon)
    if scale is not None:
        factor *= scale.reshape(mean.shape)
    normalised = (x - mean) * factor
    if bias is not None:
        normalised += bias.reshape(mean.shape)
    learned = [weight for weight in (scale, bias) if weight is not None]
    return normalised.astype(layer.dtype or jnp.result_type(input_dtype, 0.0, *learned))
