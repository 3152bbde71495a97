"""The geometry of a channels-last 2-D convolution, with its outputs and gradients from `lax`.

Throughout this package, `outputs` is the forward convolution, and the functions `images` and
`kernel` compute the gradients with respect to those operands. `errors` is the gradient with respect
to the outputs, and a tap is one position in the kernel's window.
"""

from typing import Any, NamedTuple

import jax
from jax import lax

# The dimension numbers of the layouts NHWC, HWIO and NHWC.
CHANNELS_LAST = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))

Pair = tuple[int, ...]


class Geometry(NamedTuple):
    """The static description of a 2-D convolution.

    Images are `[rows, *size, channels]`, and the kernel is `[*window, channels, filters]`.

    Attributes:
        padding: The padding before and after, for the height and then the width.
        on_accelerators: Whether to use the algorithms of `on_cpu` on a GPU or TPU too.
        stacks_tasks: Whether `vmap` adds leading task axes to the operands, for `on_gpu`.
    """

    size: Pair
    window: Pair
    strides: Pair
    padding: tuple[Pair, ...]
    precision: Any = None
    on_accelerators: bool = False
    stacks_tasks: bool = False

    @property
    def output_size(self) -> Pair:
        sides = zip(self.size, self.window, self.strides, self.padding, strict=True)
        return tuple(
            max((size + sum(pads) - window) // stride + 1, 0)
            for size, window, stride, pads in sides
        )

    @property
    def backward(self) -> "Geometry":
        """The convolution by the flipped kernel that gives the images' gradient, for stride 1."""
        sides = zip(self.window, self.padding, strict=True)
        padding = tuple(tuple(window - 1 - pad for pad in pads) for window, pads in sides)
        return self._replace(size=self.output_size, padding=padding)

    def outputs(self, images: jax.Array, kernel: jax.Array) -> jax.Array:
        """Convolves the images with the kernel."""
        return lax.conv_general_dilated(
            images,
            kernel,
            self.strides,
            self.padding,  # type: ignore[arg-type]
            dimension_numbers=CHANNELS_LAST,
            precision=self.precision,
        )

    def images(self, kernel: jax.Array, errors: jax.Array) -> jax.Array:
        """Returns the gradient with respect to the images."""
        spec = jax.ShapeDtypeStruct((len(errors), *self.size, kernel.shape[2]), errors.dtype)
        return jax.linear_transpose(lambda images: self.outputs(images, kernel), spec)(errors)[0]

    def kernel(self, images: jax.Array, errors: jax.Array) -> jax.Array:
        """Returns the gradient with respect to the kernel."""
        shape = (*self.window, images.shape[-1], errors.shape[-1])
        spec = jax.ShapeDtypeStruct(shape, errors.dtype)
        return jax.linear_transpose(lambda kernel: self.outputs(images, kernel), spec)(errors)[0]
