"""A convolution whose first and second derivatives are fast on a CPU."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_CHANNELS_LAST = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


def fast_conv(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    **options: Any,
) -> jax.Array:
    """Stands in for `lax.conv_general_dilated`: `nn.Conv(..., conv_general_dilated=fast_conv)`.

    XLA's CPU convolution is many times slower than a matrix product for the shapes that
    meta-gradients need. On a CPU, a channels-last 2-D convolution without dilation or groups
    therefore runs as shifted slices and one product. Anything else goes to `lax`.
    """
    layout = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    plain = (
        layout == _CHANNELS_LAST
        and feature_group_count == 1
        and set(lhs_dilation or ()) | set(rhs_dilation or ()) <= {1}
        and all(value is None for name, value in options.items() if name != "precision")
    )
    if plain and jax.default_backend() == "cpu":
        return patch_conv(lhs, rhs, window_strides, padding, options.get("precision"))
    return lax.conv_general_dilated(
        lhs,
        rhs,
        window_strides,
        padding,
        lhs_dilation,
        rhs_dilation,
        layout,
        feature_group_count,
        **options,
    )


def patch_conv(
    images: jax.Array,
    kernel: jax.Array,
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    precision: Any = None,
) -> jax.Array:
    """Convolves `[rows, height, width, channels]` with `[height, width, channels, filters]`."""
    height, width, channels, filters = kernel.shape
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(images.shape[1:3], (height, width), strides, padding)
    edges = [(low, high, 0) for low, high in ((0, 0), *padding, (0, 0))]
    padded = lax.pad(images, jnp.zeros((), images.dtype), edges)
    down, across = (max(padded.shape[axis + 1] - kernel.shape[axis] + 1, 0) for axis in (0, 1))
    shifted = [
        padded[:, top : top + down : strides[0], left : left + across : strides[1]]
        for top, left in itertools.product(range(height), range(width))
    ]
    patches = jnp.concatenate(shifted, axis=-1)
    depth = height * width * channels
    product = jnp.dot(
        patches.reshape(-1, depth), kernel.reshape(depth, filters), precision=precision
    )
    return product.reshape(*patches.shape[:3], filters)
