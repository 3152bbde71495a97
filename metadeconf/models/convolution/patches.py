"""Convolutions as one matrix product with the images' patches."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax

from metadeconf.models.convolution.geometry import Geometry


def outputs(geometry: Geometry, images: jax.Array, kernel: jax.Array) -> jax.Array:
    product = _patches(geometry, images) @ lax.collapse(kernel, 0, 3)
    return product.reshape(len(images), *geometry.output_size, -1)


def kernel(geometry: Geometry, images: jax.Array, errors: jax.Array) -> jax.Array:
    # XLA copies a left operand to transpose it, so the narrower one goes there.
    product = (lax.collapse(errors, 0, 3).T @ _patches(geometry, images)).T
    return product.reshape(*geometry.window, images.shape[-1], -1)


def planar_kernel(geometry: Geometry, images: jax.Array, errors: jax.Array) -> jax.Array:
    """For few channels, whose patches are quicker to build as whole planes."""
    planes = jnp.stack([jnp.moveaxis(view, -1, 0) for view in shifted(geometry, images)])
    product = planes.reshape(-1, errors[..., 0].size) @ lax.collapse(errors, 0, 3)
    return product.reshape(*geometry.window, images.shape[-1], -1)


def shifted(geometry: Geometry, images: jax.Array) -> list[jax.Array]:
    """What each tap of the window sees, `[rows, *output_size, channels]`."""
    edges = [(low, high, 0) for low, high in ((0, 0), *geometry.padding, (0, 0))]
    padded = lax.pad(images, jnp.zeros((), images.dtype), edges)
    (height, width), (down, across) = geometry.output_size, geometry.strides
    return [
        lax.slice(
            padded,
            (0, top, left, 0),
            (
                len(padded),
                top + (height - 1) * down + 1,
                left + (width - 1) * across + 1,
                padded.shape[3],
            ),
            (1, down, across, 1),
        )
        for top, left in itertools.product(*map(range, geometry.window))
    ]


def _patches(geometry: Geometry, images: jax.Array) -> jax.Array:
    return lax.collapse(jnp.concatenate(shifted(geometry, images), axis=-1), 0, 3)
