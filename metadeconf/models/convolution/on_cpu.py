"""Picks the quickest algorithm for a convolution and its two gradients, as measured on CPUs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from metadeconf.models.convolution import patches, winograd
from metadeconf.models.convolution.geometry import CHANNELS_LAST, Geometry

# Inputs of up to this many channels, as grey, RGB and RGBA images have, get special algorithms.
FEW_CHANNELS = 4
# Winograd's algorithm is used from this many channels and this side of the outputs. Smaller layers
# have too little work to repay its transforms, as timed on a CPU.
_WINOGRAD_CHANNELS, _WINOGRAD_SIDE = 48, 12
# Images are taken in blocks of about this many input values, so that their patches stay in the
# CPU's cache. The sizes are rough, since caches differ.
_BLOCK_VALUES, _WINOGRAD_BLOCK_VALUES = 100_000, 210_000


def outputs(geometry: Geometry, images: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves the images with the kernel."""
    if _suits_winograd(geometry, kernel.shape[2:], kernel.dtype):
        transformed = winograd.transformed_kernel(kernel)
        one_block = functools.partial(winograd.outputs, geometry, transformed=transformed)
        return map_blocks(one_block, images, _WINOGRAD_BLOCK_VALUES)
    if images.shape[-1] <= FEW_CHANNELS and geometry.output_size[1] % 2 == 0:
        return _outputs_in_pairs(geometry, images, kernel)
    return geometry.outputs(images, kernel)


def images(geometry: Geometry, kernel: jax.Array, errors: jax.Array) -> jax.Array:
    """Returns the gradient with respect to the images."""
    if geometry.strides != (1, 1):
        return patches.images(geometry, kernel, errors)
    # XLA would fold the flip into the convolution, which then takes a path 40 times slower.
    return outputs(geometry.backward, errors, lax.optimization_barrier(kernel[::-1, ::-1].mT))


def kernel(geometry: Geometry, images: jax.Array, errors: jax.Array) -> jax.Array:
    """Returns the gradient with respect to the kernel."""
    if _suits_winograd(geometry, (images.shape[-1], errors.shape[-1]), errors.dtype):
        one_block = functools.partial(winograd.transformed_gradient, geometry)
        total = _sum_blocks(one_block, images, errors, _WINOGRAD_BLOCK_VALUES)
        return winograd.kernel_gradient(total)
    if images.shape[-1] <= FEW_CHANNELS:
        return patches.planar_kernel(geometry, images, errors)
    form = patches.crossed_kernel if geometry.strides == (1, 1) else _kernel_by_convolving
    return _sum_blocks(functools.partial(form, geometry), images, errors, _BLOCK_VALUES)


def _kernel_by_convolving(geometry: Geometry, images: jax.Array, errors: jax.Array) -> jax.Array:
    """Computes the kernel's gradient by convolving the images with the errors.

    The batch axis takes the place of the channels. XLA is quick only where channels come last, so
    the barriers keep it from folding the transposes into the convolution.
    """
    shapes = (geometry.size, geometry.window, geometry.strides, geometry.padding)
    sides = zip(*shapes, geometry.output_size, strict=True)
    padding = [
        (low, (count - 1) * stride + window - size - low)
        for size, window, stride, (low, _), count in sides
    ]
    convolved = lax.conv_general_dilated(
        lax.optimization_barrier(images.transpose(3, 1, 2, 0)),
        lax.optimization_barrier(errors.transpose(1, 2, 0, 3)),
        (1, 1),
        padding,
        rhs_dilation=geometry.strides,
        dimension_numbers=CHANNELS_LAST,
        precision=geometry.precision,
    )
    return lax.optimization_barrier(convolved).transpose(1, 2, 0, 3)


def _outputs_in_pairs(geometry: Geometry, images: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves with a widened kernel that gives two neighbouring outputs at once.

    With few channels, the matrix product for a single output is too small to be efficient.
    """
    down, across = geometry.strides
    pair = [jnp.pad(kernel, [(0, 0), ends, (0, 0), (0, 0)]) for ends in ((0, across), (across, 0))]
    wide = geometry._replace(window=pair[0].shape[:2], strides=(down, 2 * across))
    paired = wide.outputs(images, jnp.concatenate(pair, -1))
    return paired.reshape(len(images), *geometry.output_size, -1)


def _suits_winograd(geometry: Geometry, channels: tuple[int, ...], dtype: Any) -> bool:
    """Returns whether Winograd's algorithm applies, and is quicker and accurate enough."""
    return (
        geometry.window == (winograd.WINDOW,) * 2
        and geometry.strides == (1, 1)
        and min(channels) >= _WINOGRAD_CHANNELS
        and min(geometry.output_size) >= _WINOGRAD_SIDE
        and jnp.finfo(dtype).bits >= 32  # Its transforms magnify rounding errors.
    )


def map_blocks(function: Callable[[jax.Array], Any], images: jax.Array, values: int) -> Any:
    """Applies `function` to blocks of images, and concatenates the results.

    A block holds at most `values` numbers, or else one image.
    """
    (blocks,) = _blocks(images, values=values)
    if len(blocks) == 1:
        return function(images)
    return jax.tree.map(lambda stack: lax.collapse(stack, 0, 2), lax.map(function, blocks))


def _sum_blocks(
    function: Callable[..., jax.Array], images: jax.Array, errors: jax.Array, values: int
) -> jax.Array:
    """Sums `function(images, errors)` over blocks of rows, in at least float32."""
    blocks = _blocks(images, errors, values=values)
    if len(blocks[0]) == 1:
        return function(images, errors)

    def add(total: jax.Array, block: Any) -> tuple[jax.Array, None]:
        return total + function(*block), None

    result_type = jax.eval_shape(lambda: function(images[:1], errors[:1]))
    zero = jnp.zeros(result_type.shape, jnp.promote_types(result_type.dtype, jnp.float32))
    return lax.scan(add, zero, blocks)[0].astype(result_type.dtype)


def _blocks(*arrays: jax.Array, values: int) -> list[jax.Array]:
    """Splits each array's rows into equal blocks, `[blocks, rows per block, ...]`.

    The blocks are the largest in which the first array has at most `values` numbers, or else one
    row.
    """
    rows, most = len(arrays[0]), max(values // math.prod(arrays[0].shape[1:]), 1)
    size = max(size for size in range(1, min(most, rows) + 1) if rows % size == 0)
    return [array.reshape(-1, size, *array.shape[1:]) for array in arrays]
