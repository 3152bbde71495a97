"""A convolution's gradients as matrix products with the images' patches (im2col)."""

import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax

from metadeconf.models.convolution.geometry import Geometry


def images(geometry: Geometry, kernel: jax.Array, errors: jax.Array) -> jax.Array:
    """Returns the gradient with respect to the images, for any stride.

    One matrix product gives the gradient of every patch, and overlapping patches are then added
    (col2im).
    """
    product = jnp.matmul(
        lax.collapse(errors, 0, 3), lax.collapse(kernel, 0, 3).T, precision=geometry.precision
    )
    values = product.reshape(*errors.shape[:3], *kernel.shape[:3])
    for side in (1, 0):
        values = _overlap_add(geometry, side, values)
    return values


def planar_kernel(geometry: Geometry, images: jax.Array, errors: jax.Array) -> jax.Array:
    """Computes the kernel's gradient for few channels, where channels-first patches are quicker."""
    product = _planes(geometry, images) @ lax.collapse(errors, 0, 3)
    return product.reshape(*geometry.window, images.shape[-1], -1)


def crossed_kernel(geometry: Geometry, images: jax.Array, errors: jax.Array) -> jax.Array:
    """Computes the kernel's gradient for stride 1, with the window split by `crossing`."""
    across, down = crossing(geometry)
    return uncrossed(geometry, _plain_product(_planes(across, images), as_matrix(down, errors)))


def crossing(geometry: Geometry) -> tuple[Geometry, Geometry]:
    """Splits a window of stride 1 into a row for the images, and a column for the errors.

    Shifting the images horizontally and the errors vertically takes 3 + 3 copies for a 3×3 kernel,
    where full patches take 9.
    """
    (height, width), ((top, bottom), sides) = geometry.window, geometry.padding
    across = Geometry(geometry.size, (1, width), (1, 1), ((0, 0), sides))
    ends = (height - 1 - top, height - 1 - bottom)
    return across, Geometry(geometry.output_size, (height, 1), (1, 1), (ends, (0, 0)))


def uncrossed(geometry: Geometry, product: jax.Array) -> jax.Array:
    """Reshapes the product of the patches of the two `crossing` windows into a kernel."""
    height, width = geometry.window
    return product.reshape(width, len(product) // width, height, -1).transpose(2, 0, 1, 3)[::-1]


def as_matrix(geometry: Geometry, images: jax.Array) -> jax.Array:
    """Returns the patches as a matrix, `[rows · output positions, taps · channels]`."""
    return lax.collapse(jnp.concatenate(shifted(geometry, images), axis=-1), 0, 3)


def shifted(geometry: Geometry, images: jax.Array) -> list[jax.Array]:
    """Returns the pixels under each tap of the window, each `[rows, *output_size, channels]`."""
    padded = _padded(_padded(images, 1, *geometry.padding[0]), 2, *geometry.padding[1])
    (height, width), (down, across) = geometry.output_size, geometry.strides

    def taken(values: jax.Array, axis: int, start: int, count: int, stride: int) -> jax.Array:
        return lax.slice_in_dim(values, start, start + (count - 1) * stride + 1, stride, axis)

    return [
        taken(taken(padded, 1, top, height, down), 2, left, width, across)
        for top, left in itertools.product(*map(range, geometry.window))
    ]


def _plain_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """Returns `left @ right`, behind barriers that keep XLA from folding transposes into it.

    XLA would use a slower routine for the folded product.
    """
    return lax.optimization_barrier(lax.optimization_barrier(left) @ right)


def _planes(geometry: Geometry, images: jax.Array) -> jax.Array:
    """Returns the transpose of `as_matrix`.

    Transposing the images and then shifting them is quicker than transposing the patches.
    """
    channels = lax.optimization_barrier(lax.collapse(jnp.moveaxis(images, -1, 0), 0, 2))
    planes = jnp.concatenate(shifted(geometry, channels))
    return planes.reshape(-1, len(images) * math.prod(geometry.output_size))


def _overlap_add(geometry: Geometry, side: int, values: jax.Array) -> jax.Array:
    """Adds up overlapping patches along the height (`side` 0) or the width (`side` 1).

    Tap t of window w goes to position w·stride + t of the padded image.
    """
    axis, stride, (low, _) = side + 1, geometry.strides[side], geometry.padding[side]
    cells = math.ceil(geometry.size[side] / stride)
    shape = (
        *values.shape[:axis],
        cells,
        *values.shape[axis + 1 : side + 3],
        *values.shape[side + 4 :],
    )
    phases = [jnp.zeros(shape, values.dtype)] * stride
    for place, tap in enumerate(jnp.unstack(values, axis=side + 3)):
        shift, phase = divmod(place - low, stride)
        phases[phase] += _padded(tap, axis, shift, cells - shift - tap.shape[axis])
    joined = lax.collapse(jnp.stack(phases, axis + 1), axis, axis + 2)
    return lax.slice_in_dim(joined, 0, geometry.size[side], axis=axis)


def _padded(values: jax.Array, axis: int, low: int, high: int) -> jax.Array:
    """Pads one axis with zeros, or crops it where `low` or `high` is negative."""
    edges = [(low, high, 0) if place == axis else (0, 0, 0) for place in range(values.ndim)]
    return lax.pad(values, jnp.zeros((), values.dtype), edges)
