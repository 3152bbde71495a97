"""A fast path for the first block of a pooled `ConvNet`, on a CPU.

A network's first feature maps are its largest, and batch norm's derivatives pass over them many
times. But a convolution is the product of the images' patches with the kernel, so the outputs' mean
and variance follow from the patches' mean and covariance. Those are small, and the same in every
inner step.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from metadeconf.models.convolution.geometry import CHANNELS_LAST
from metadeconf.models.convolution.on_cpu import FEW_CHANNELS, map_blocks
from metadeconf.models.convolution.primitive import fast_conv, is_ordinary
from metadeconf.models.pooling import max_pool

# Added to a variance, so that the derivatives of its root are finite for a blank image. It is far
# below batch norm's own epsilon.
_TINY = 1e-12
# Images are taken in blocks of about this many values, so that their feature maps stay in the
# CPU's last-level cache. The size is rough, since caches differ.
_BLOCK_VALUES = 120_000


class Convolved(NamedTuple):
    """Records a convolution's call. In a pooled `ConvNet` it is 3×3, and keeps the maps' size."""

    images: jax.Array
    kernel: jax.Array
    outputs: jax.Array

    @property
    def is_first_block(self) -> bool:
        """Whether the fast path applies to this call, and is quicker than the plain one."""
        _, height, width, channels = self.images.shape
        return (
            jax.default_backend() == "cpu"
            and channels <= FEW_CHANNELS
            and height % 2 == width % 2 == 0
            and self.images.dtype == self.kernel.dtype
            and all(map(is_ordinary, self))
            and jnp.finfo(self.images.dtype).bits >= 32
        )

    def summarised_and_pooled(self, sign: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """Returns a small stand-in for batch norm's statistics, and the outputs' `max_pool`.

        For each image and filter, the stand-in has the same mean and variance as the outputs.
        """

        def one_block(images: jax.Array) -> tuple[jax.Array, jax.Array]:
            outputs = fast_conv(images, self.kernel, (1, 1), "SAME", None, None, CHANNELS_LAST)
            return _with_same_moments(images, self.kernel), max_pool(outputs, sign)

        return map_blocks(one_block, self.images, _BLOCK_VALUES)


def _with_same_moments(images: jax.Array, kernel: jax.Array) -> jax.Array:
    """Returns `[rows, 2, 4, filters]` values with the mean and variance of the outputs.

    For each of the four corners of the pooling windows, they are the outputs' mean minus and plus
    their standard deviation.
    """
    shifted = [
        jnp.pad(kernel, [(top, 1 - top), (left, 1 - left), (0, 0), (0, 0)])
        for top, left in itertools.product(range(2), repeat=2)
    ]
    corners, patches = lax.collapse(jnp.stack(shifted, 3), 0, 3), _patches(images)
    centre = patches.mean(1)
    centred = patches - centre[:, None]
    covariance = centred.mT @ centred / patches.shape[1]
    variance = (jnp.tensordot(covariance, corners, 1) * corners).sum(1)
    mean, spread = jnp.tensordot(centre, corners, 1), jnp.sqrt(jnp.maximum(variance, 0) + _TINY)
    return jnp.stack([mean - spread, mean + spread], 1)


def _patches(images: jax.Array) -> jax.Array:
    """Returns the 4×4 pixels behind each pooling window, `[rows, windows, 16 · channels]`.

    Together they are less than half the size of the outputs' own 3×3 patches.
    """
    rows, height, width, channels = images.shape
    padded = jnp.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
    pairs = padded.reshape(rows, height // 2 + 1, 2, width // 2 + 1, 2 * channels)
    pieces = [
        pairs[:, top // 2 :, top % 2, left:][:, : height // 2, : width // 2]
        for top, left in itertools.product(range(4), range(2))
    ]
    return lax.collapse(jnp.concatenate(pieces, -1), 1, 3)
