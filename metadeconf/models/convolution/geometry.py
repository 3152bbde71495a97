"""The shape of one channels-last 2-D convolution, and its three products as `lax` has them."""

from typing import Any, NamedTuple

import jax
from jax import lax

CHANNELS_LAST = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))

Pair = tuple[int, ...]


class Geometry(NamedTuple):
    """Images are `[rows, *size, channels]`, and the kernel `[*window, channels, filters]`."""

    size: Pair
    window: Pair
    strides: Pair
    padding: tuple[Pair, ...]
    precision: Any = None
    on_accelerators: bool = False
    stacks_tasks: bool = False  # Whether `vmap` adds leading axes, for the forms of `on_gpu`.

    @property
    def output_size(self) -> Pair:
        sides = zip(self.size, self.window, self.strides, self.padding, strict=True)
        return tuple(
            max((size + sum(pads) - window) // stride + 1, 0)
            for size, window, stride, pads in sides
        )

    @property
    def backward(self) -> "Geometry":
        """With stride 1, the convolution by the flipped kernel that gives the images' gradient."""
        sides = zip(self.window, self.padding, strict=True)
        padding = tuple(tuple(window - 1 - pad for pad in pads) for window, pads in sides)
        return self._replace(size=self.output_size, padding=padding)

    def outputs(self, images: jax.Array, kernel: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(
            images,
            kernel,
            self.strides,
            self.padding,  # type: ignore[arg-type]
            dimension_numbers=CHANNELS_LAST,
            precision=self.precision,
        )

    def images(self, kernel: jax.Array, errors: jax.Array) -> jax.Array:
        """Returns the gradient at the images, given that at the outputs."""
        like = jax.ShapeDtypeStruct((len(errors), *self.size, kernel.shape[2]), errors.dtype)
        return jax.linear_transpose(lambda images: self.outputs(images, kernel), like)(errors)[0]

    def kernel(self, images: jax.Array, errors: jax.Array) -> jax.Array:
        """Returns the gradient at the kernel."""
        shape = (*self.window, images.shape[-1], errors.shape[-1])
        like = jax.ShapeDtypeStruct(shape, errors.dtype)
        return jax.linear_transpose(lambda kernel: self.outputs(images, kernel), like)(errors)[0]
