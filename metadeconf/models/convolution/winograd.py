"""Winograd's F(4×4, 3×3) algorithm for 3×3 convolutions of stride 1.

It takes a quarter of the multiplications of a direct convolution.

Lavin and Gray, "Fast algorithms for convolutional neural networks", CVPR 2016.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metadeconf.models.convolution.geometry import Geometry
from metadeconf.models.convolution.patches import shifted

# The sides of the kernel and of an output tile, which define F(4×4, 3×3).
WINDOW, TILE = 3, 4
_UNPADDED = ((0, 0), (0, 0))
# The side of the input tile that one output tile depends on.
_SPAN = TILE + WINDOW - 1
# The interpolation points, besides infinity. They give less rounding error than the usual 0, ±1, ±2
# (Barabasz et al., ACM TOMS 2020).
_POINTS = (0, 1, -1, 0.5, -2)


def _evaluation(terms: int) -> np.ndarray:
    """Returns the matrix `[span, terms]` that evaluates a polynomial at `_POINTS` and infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_TO_KERNEL, _TO_OUTPUTS = _evaluation(WINDOW), _evaluation(TILE)
_TO_IMAGES = np.linalg.inv(_evaluation(_SPAN)).T


def transformed_kernel(kernel: jax.Array) -> jax.Array:
    """Transforms a 3×3 kernel to the Winograd domain, `[span², channels, filters]`."""
    return _transform(_TO_KERNEL, lax.collapse(kernel, 0, 2))


def outputs(geometry: Geometry, images: jax.Array, transformed: jax.Array) -> jax.Array:
    """Convolves the images with a kernel from `transformed_kernel`."""
    tiles = _transform(_TO_OUTPUTS.T, _image_tiles(geometry, images) @ transformed)
    (height, width), (down, across) = geometry.output_size, _tile_counts(geometry)
    tiles = tiles.reshape(TILE, TILE, len(images), down, across, -1).transpose(2, 3, 0, 4, 1, 5)
    return tiles.reshape(len(images), down * TILE, across * TILE, -1)[:, :height, :width]


def transformed_gradient(geometry: Geometry, images: jax.Array, errors: jax.Array) -> jax.Array:
    """Returns the gradient with respect to the transformed kernel."""
    counts, size = _tile_counts(geometry), geometry.output_size
    padding = tuple((0, count * TILE - side) for count, side in zip(counts, size, strict=True))
    tiles = _tiles(_TO_OUTPUTS, Geometry(size, (TILE, TILE), (TILE, TILE), padding), errors)
    return _image_tiles(geometry, images).mT @ tiles


def kernel_gradient(transformed: jax.Array) -> jax.Array:
    """Maps the result of `transformed_gradient` back to the gradient of the 3×3 kernel."""
    return _transform(_TO_KERNEL.T, transformed).reshape(WINDOW, WINDOW, *transformed.shape[1:])


def _tile_counts(geometry: Geometry) -> tuple[int, ...]:
    """Returns how many tiles cover the outputs' height and width."""
    return tuple(math.ceil(side / TILE) for side in geometry.output_size)


def _image_tiles(geometry: Geometry, images: jax.Array) -> jax.Array:
    """Cuts the images into overlapping input tiles, and transforms them to the Winograd domain."""
    sides = zip(geometry.padding, geometry.output_size, strict=True)
    padding = tuple((low, high + -side % TILE) for (low, high), side in sides)
    return _tiles(_TO_IMAGES, Geometry(geometry.size, (_SPAN,) * 2, (TILE,) * 2, padding), images)


def _tiles(matrix: np.ndarray, tiling: Geometry, images: jax.Array) -> jax.Array:
    """Cuts images into tiles and transforms them, as `[span², tiles, channels]`."""
    (side, _), (down, across), values = tiling.window, tiling.strides, _framed(tiling, images)
    # One side at a time takes fewer slices and fewer products than both at once.
    for window, strides in (((1, side), (1, across)), ((side, 1), (down, 1))):
        taps = jnp.stack(shifted(Geometry(values.shape[1:3], window, strides, _UNPADDED), values))
        product = jnp.asarray(matrix, taps.dtype) @ lax.collapse(taps, 1)
        values = product.reshape(-1, *taps.shape[2:])
    return values.reshape(_SPAN**2, -1, images.shape[-1])


def _framed(tiling: Geometry, images: jax.Array) -> jax.Array:
    """Pads the images by copying them into zeros, which is several times as quick as `lax.pad`."""
    if tiling.padding == _UNPADDED or np.min(tiling.padding) < 0:
        return shifted(tiling._replace(window=(1, 1), strides=(1, 1)), images)[0]
    (top, bottom), (left, right) = tiling.padding
    shape = np.add(images.shape, (0, top + bottom, left + right, 0))
    frame = lax.optimization_barrier(jnp.zeros(shape, images.dtype))
    return lax.dynamic_update_slice(frame, images, (0, top, left, 0))


def _transform(matrix: np.ndarray, values: jax.Array) -> jax.Array:
    """Applies `matrix` along both sides of a tile, whose entries lie along the leading axis."""
    product = jnp.asarray(np.kron(matrix, matrix), values.dtype) @ lax.collapse(values, 1)
    return product.reshape(-1, *values.shape[1:])
