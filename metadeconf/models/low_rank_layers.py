"""Makes a Linen or NNX dense layer add a low-rank change, without forming the changed kernel."""

import contextlib
import string
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.base.model import Factors
from metadeconf.models.kernel_layouts import marked
from metadeconf.models.layers import has_usual_product


def with_factors(
    layer: Any, path: str, factors: Factors | None, call: Callable[..., jax.Array]
) -> Callable[..., jax.Array]:
    """Wraps a layer's `call(inputs, ...)` so that it adds the change `down @ up` to its kernel.

    Without factors, it only marks the kernel for `kernel_layouts`. A layer with a custom product is
    left alone. It is never marked, so it gets a merged kernel.
    """
    if not has_usual_product(layer):
        return call
    wrap = _as_einsum if hasattr(layer, "einsum_str") else _as_dense
    return wrap(layer, path, factors, call)


def _as_dense(layer: Any, path: str, factors: Factors | None, call: Any) -> Any:
    """Implements `with_factors` for a dense layer, by replacing its `dot_general`."""

    def product(inputs: jax.Array, kernel: jax.Array, axes: Any, **options: Any) -> jax.Array:
        if factors is None:
            return jax.lax.dot_general(inputs, marked(path, kernel), axes, **options)
        outputs = jax.lax.dot_general(inputs, kernel, axes, **options)
        down, up = _shaped(factors, kernel, len(axes[0][1]))
        narrow = jax.lax.dot_general(inputs, down, axes, layer.precision)
        return outputs + jnp.tensordot(narrow, up, 1, precision=layer.precision)

    def changed(*args: Any, **kwargs: Any) -> jax.Array:
        with _replaced(layer, "dot_general", product):
            return call(*args, **kwargs)

    return changed


def _as_einsum(layer: Any, path: str, factors: Factors | None, call: Any) -> Any:
    """Implements `with_factors` for an `Einsum` layer.

    Linen's `Einsum` has no product to replace, so the operands are captured as they pass through
    `promote_dtype`.
    """

    def changed(inputs: jax.Array, einsum_str: str | None = None, **kwargs: Any) -> jax.Array:
        promote = layer.promote_dtype
        operands: list[jax.Array] = []

        def watched(*arrays: Any, **options: Any) -> Any:
            inputs, kernel, bias = promote(*arrays, **options)
            operands.extend((inputs, kernel))
            return inputs, kernel if factors else marked(path, kernel), bias

        with _replaced(layer, "promote_dtype", watched):
            outputs = call(inputs, einsum_str, **kwargs)
        if factors is None:
            return outputs
        subscripts = (einsum_str or layer.einsum_str).replace(" ", "")
        of_inputs, of_kernel, of_outputs = subscripts.replace("->", ",").split(",")
        input_axes = len(set(of_kernel) - set(of_outputs))
        rank = next(letter for letter in string.ascii_letters if letter not in subscripts)
        return outputs + jnp.einsum(
            f"{of_inputs},{of_kernel[:input_axes]}{rank},{rank}{of_kernel[input_axes:]}->{of_outputs}",
            operands[0],
            *_shaped(factors, operands[1], input_axes),
            optimize=[(0, 1), (0, 1)],
            precision=layer.precision,
        )

    return changed


def _shaped(factors: Factors, kernel: jax.Array, input_axes: int) -> Factors:
    """Casts the factors to the kernel's dtype, and reshapes them to its input and output axes."""
    down, up = (factor.astype(kernel.dtype) for factor in factors)
    return Factors(
        down.reshape(*kernel.shape[:input_axes], -1), up.reshape(-1, *kernel.shape[input_axes:])
    )


@contextlib.contextmanager
def _replaced(layer: Any, attribute: str, value: Any) -> Iterator[None]:
    """Temporarily replaces an attribute of a layer, even a frozen Linen one."""
    original = getattr(layer, attribute)
    object.__setattr__(layer, attribute, value)
    try:
        yield
    finally:
        object.__setattr__(layer, attribute, original)
