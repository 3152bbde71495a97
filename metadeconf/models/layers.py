"""The layers that the bundled networks and the adapters share."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.linen import dtypes as linen_dtypes
from flax.nnx.nn import dtypes as nnx_dtypes

from metadeconf.base.episodes import Moments, length
from metadeconf.base.model import Averaging, Factors, Model, Taps, plain_taps
from metadeconf.models.kernel_layouts import product_with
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


class Modes(NamedTuple):
    """Says how a Flax module's layers behave in one pass.

    Attributes:
        silent: Whether dropout and the layers' own switches are turned off.
        task_norms: The batch norm layers that take a task's statistics in training.
        averages: Whether those may use their running averages here, if the module asks for that.
    """

    silent: bool = False
    task_norms: Collection[str] = ()
    averages: bool = False


def with_factors(layer: Any, path: str, factors: Factors | None, call: Any) -> Callable[..., Any]:
    """Wraps the call of a Linen or NNX dense layer, so that its product adds a low-rank change."""

    def changed(*args: Any, **kwargs: Any) -> Any:
        own = layer.dot_general
        object.__setattr__(layer, "dot_general", product_with(path, factors, own))
        try:
            return call(*args, **kwargs)
        finally:
            object.__setattr__(layer, "dot_general", own)

    return changed


def dense_inputs(layer: Any, inputs: jax.Array) -> jax.Array | None:
    """Returns the inputs of a Linen or NNX dense call, unless the layer has a product of its
    own."""
    usual = (
        layer.dot_general in (None, jax.lax.dot_general)
        and getattr(layer, "dot_general_cls", None) is None
        and layer.promote_dtype in (linen_dtypes.promote_dtype, nnx_dtypes.promote_dtype)
    )
    return inputs if usual else None


def feature_axes(layer: Any, x: jax.Array) -> list[int]:
    """Returns the axes of `x` that a Linen or NNX `BatchNorm` keeps statistics for."""
    return sorted(int(axis) % x.ndim for axis in np.atleast_1d(layer.axis))


def uses_running_average(layer: Any, use_running_average: bool | None = None, **_: Any) -> bool:
    """Reads a `BatchNorm` call's arguments as Flax does."""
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
) -> jax.Array:
    """Computes what `layer` does, but with the task's statistics, which leave padding out."""
    kept = feature_axes(layer, x)
    given, x = x.dtype, x.astype(jnp.promote_types(x.dtype, jnp.float32))
    mean, variance = taps.moments(
        name, x, tuple(axis for axis in range(x.ndim) if axis not in kept), mask, averaging
    )
    factor = jax.lax.rsqrt(variance + layer.epsilon)
    if scale is not None:
        factor *= scale.reshape(mean.shape)
    if isinstance(layer, PooledBatchNorm):
        x = max_pool(x, None if scale is None else jnp.sign(scale))
    normalised = (x - mean) * factor
    if bias is not None:
        normalised += bias.reshape(mean.shape)
    learned = [weight for weight in (scale, bias) if weight is not None]
    return normalised.astype(layer.dtype or jnp.result_type(given, 0.0, *learned))


def norms_of_training(model: Model, weights: Any, constants: Any, x: Any) -> list[str]:
    """Returns the batch norm layers that take a task's statistics in training, in the order of
    calls."""
    found, plain = [], plain_taps(length(x), training=True)

    def moments(name: str, *given: Any) -> Moments:
        found.append(name)
        return plain.moments(name, *given)

    jax.eval_shape(lambda: model.apply(weights, constants, x, plain._replace(moments=moments)))
    return found
