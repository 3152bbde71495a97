"""A convolution and its gradients as matrix products, for tasks that each have their own kernel.

Under `vmap`, `lax` turns such tasks into one grouped convolution, which cuDNN runs slowly. These
functions become batched matrix products instead. Each is written for one task.
"""

import jax
import jax.numpy as jnp
from jax import lax

from metadeconf.models.convolution import patches
from metadeconf.models.convolution.geometry import Geometry

# The largest window is 3×3, since the patches take up to one copy of the images for each tap.
MOST_TAPS = 9
# Inputs of up to this many channels, as grey, RGB and RGBA images have, are taken as full patches.
_FEW_CHANNELS = 4
# A kernel's gradient is a small matrix, so only many partial sums can fill the GPU. Each covers at
# least this many output positions, which is a rule of thumb.
_PLACES_PER_SUM = 768


def outputs(geometry: Geometry, images: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves the images with the kernel."""
    if _suits_crossing(geometry, images):
        return _crossed_outputs(geometry, images, kernel)
    matrices = patches.as_matrix(geometry, images), lax.collapse(kernel, 0, 3)
    product = jnp.matmul(*matrices, precision=geometry.precision)
    return product.reshape(len(images), *geometry.output_size, -1)


def images(geometry: Geometry, kernel: jax.Array, errors: jax.Array) -> jax.Array:
    """Returns the gradient with respect to the images."""
    if geometry.strides != (1, 1):
        return patches.images(geometry, kernel, errors)
    return outputs(geometry.backward, errors, kernel[::-1, ::-1].mT)


def kernel(geometry: Geometry, images: jax.Array, errors: jax.Array) -> jax.Array:
    """Returns the gradient with respect to the kernel."""
    if _suits_crossing(geometry, images):
        across, down = patches.crossing(geometry)
        matrices = patches.as_matrix(across, images), patches.as_matrix(down, errors)
        return patches.uncrossed(geometry, _in_partial_sums(geometry, *matrices))
    matrices = patches.as_matrix(geometry, images), lax.collapse(errors, 0, 3)
    return _in_partial_sums(geometry, *matrices).reshape(*geometry.window, images.shape[-1], -1)


def _suits_crossing(geometry: Geometry, images: jax.Array) -> bool:
    """Returns whether to split the window into a row and a column; see `patches.crossing`."""
    return geometry.strides == (1, 1) and images.shape[-1] > _FEW_CHANNELS


def _crossed_outputs(geometry: Geometry, images: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves with stride 1, from patches that are only one pixel high.

    The patches are multiplied by each row of the kernel, and the products are shifted vertically
    and added.
    """
    (across, _), height = patches.crossing(geometry), geometry.window[0]
    rows = kernel.transpose(1, 2, 0, 3).reshape(-1, height * kernel.shape[3])
    product = jnp.matmul(patches.as_matrix(across, images), rows, precision=geometry.precision)
    product = product.reshape(len(images), *across.output_size, height, -1)
    down = Geometry(across.output_size, (height, 1), (1, 1), (geometry.padding[0], (0, 0)))
    first, *others = (patches.shifted(down, product[..., row, :])[row] for row in range(height))
    return sum(others, first)


def _in_partial_sums(geometry: Geometry, left: jax.Array, right: jax.Array) -> jax.Array:
    """Returns `left.T @ right` as a sum of products over blocks of rows, which run in parallel."""
    places = len(left)
    most = max(places // _PLACES_PER_SUM, 1)
    sums = max(count for count in range(1, most + 1) if places % count == 0)
    left, right = (matrix.reshape(sums, places // sums, -1) for matrix in (left, right))
    return jnp.matmul(left.mT, right, precision=geometry.precision).sum(0)
