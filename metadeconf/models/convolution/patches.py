"""A convolution's gradients as matrix products with shifted views of the images."""

import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax

from metadeconf.models.convolution.geometry import Geometry


def images(geometry: Geometry, kernel: jax.Array, errors: jax.Array) -> jax.Array:
    """One product gives the gradient at each patch, and those that overlap are added."""
    product = jnp.matmul(
        lax.collapse(errors, 0, 3), lax.collapse(kernel, 0, 3).T, precision=geometry.precision
    )
    values = product.reshape(*errors.shape[:3], *kernel.shape[:3])
    for side in (1, 0):
        values = _overlapped(geometry, side, values)
    return values


def planar_kernel(geometry: Geometry, images: jax.Array, errors: jax.Array) -> jax.Array:
    """Computes the kernel's gradient for few channels, whose patches are quicker as whole
    planes."""
    product = _planes(geometry, images) @ lax.collapse(errors, 0, 3)
    return product.reshape(*geometry.window, images.shape[-1], -1)


def crossed_kernel(geometry: Geometry, images: jax.Array, errors: jax.Array) -> jax.Array:
    """Computes the kernel's gradient for stride 1.

    Images shifted across meet errors shifted down, which takes 3 + 3 copies and not 9.
    """
    across, down = crossing(geometry)
    return uncrossed(geometry, _plain_product(_planes(across, images), as_matrix(down, errors)))


def crossing(geometry: Geometry) -> tuple[Geometry, Geometry]:
    """Returns the windows that shift the images across, and the errors down."""
    (height, width), ((top, bottom), sides) = geometry.window, geometry.padding
    across = Geometry(geometry.size, (1, width), (1, 1), ((0, 0), sides))
    ends = (height - 1 - top, height - 1 - bottom)
    return across, Geometry(geometry.output_size, (height, 1), (1, 1), (ends, (0, 0)))


def uncrossed(geometry: Geometry, product: jax.Array) -> jax.Array:
    """Arranges the product of those two windows' patches as a kernel."""
    height, width = geometry.window
    return product.reshape(width, len(product) // width, height, -1).transpose(2, 0, 1, 3)[::-1]


def as_matrix(geometry: Geometry, images: jax.Array) -> jax.Array:
    """Returns a row for each place of the outputs, with all that its window sees."""
    return lax.collapse(jnp.concatenate(shifted(geometry, images), axis=-1), 0, 3)


def shifted(geometry: Geometry, images: jax.Array) -> list[jax.Array]:
    """Returns what each tap of the window sees, `[rows, *output_size, channels]`."""
    padded = _padded(_padded(images, 1, *geometry.padding[0]), 2, *geometry.padding[1])
    (height, width), (down, across) = geometry.output_size, geometry.strides

    def taken(values: jax.Array, axis: int, start: int, count: int, stride: int) -> jax.Array:
        return lax.slice_in_dim(values, start, start + (count - 1) * stride + 1, stride, axis)

    return [
        taken(taken(padded, 1, top, height, down), 2, left, width, across)
        for top, left in itertools.product(*map(range, geometry.window))
    ]


def _plain_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """XLA would fold transposes into the product, and then use a slower routine for it."""
    return lax.optimization_barrier(lax.optimization_barrier(left) @ right)


def _planes(geometry: Geometry, images: jax.Array) -> jax.Array:
    """Returns the patches' transpose.

    It is quicker to transpose the images, and then shift them.
    """
    channels = lax.optimization_barrier(lax.collapse(jnp.moveaxis(images, -1, 0), 0, 2))
    planes = jnp.concatenate(shifted(geometry, channels))
    return planes.reshape(-1, len(images) * math.prod(geometry.output_size))


def _overlapped(geometry: Geometry, side: int, values: jax.Array) -> jax.Array:
    """Adds tap t of window w into place w·stride + t, along one side."""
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
    edges = [(low, high, 0) if place == axis else (0, 0, 0) for place in range(values.ndim)]
    return lax.pad(values, jnp.zeros((), values.dtype), edges)
