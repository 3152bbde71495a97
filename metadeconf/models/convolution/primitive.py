"""A JAX primitive for convolution, which lets each derivative use its quickest algorithm.

The inner product ⟨conv(images, kernel), outputs⟩ is linear in each of the three arrays. The
primitive takes two of them, and gives the gradient with respect to the `missing` one. So all its
derivatives are the same primitive again.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from metadeconf.base.sequential import map_in_turn
from metadeconf.models.convolution import on_cpu, on_gpu
from metadeconf.models.convolution.geometry import CHANNELS_LAST, Geometry

_SLOTS = ("images", "kernel", "outputs")
# The number of axes of one task's images or kernel. Any axes before these are task axes.
_RANK = 4
# The largest window is 7×7, as a rule of thumb, since each tap adds operations to compile.
_MOST_TAPS = 49
_convolution = Primitive("metadeconf_convolution")


def fast_conv(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    *,
    on_accelerators: bool = False,
    **options: Any,
) -> jax.Array:
    """Convolves as `lax.conv_general_dilated` does, but more quickly on a CPU or a GPU.

    XLA is many times slower than it could be at the convolutions of a meta-gradient. So
    channels-last 2-D convolutions without dilation or groups take our own forms: on a CPU those of
    up to 7×7, and on a GPU those of up to 3×3 whose kernel differs by task under `vmap`. Anything
    else goes to `lax`. A learner puts this into Flax's `Conv` by itself.

    Args:
        lhs, rhs, window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers: As in
            `lax`.
        feature_group_count, options: As in `lax`.
        on_accelerators: Take the CPU's forms on a GPU or TPU too.

    Returns:
        The outputs of the convolution.

    Example:
        >>> import metadeconf as md
        >>> import jax.numpy as jnp
        >>> images, kernel = jnp.ones((2, 8, 8, 1)), jnp.ones((3, 3, 1, 4))
        >>> layout = ("NHWC", "HWIO", "NHWC")
        >>> md.models.fast_conv(images, kernel, (2, 2), "SAME", dimension_numbers=layout).shape
        (2, 4, 4, 4)
    """
    layout = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    plain = (
        layout == CHANNELS_LAST
        and feature_group_count == 1
        and math.prod(rhs.shape[:2]) <= _MOST_TAPS
        and set(lhs_dilation or ()) | set(rhs_dilation or ()) <= {1}
        and all(value is None for name, value in options.items() if name != "precision")
        and lhs.shape[-1] == rhs.shape[2]
        and lhs.dtype == rhs.dtype
        and all(map(is_ordinary, (lhs, rhs)))
    )
    as_on_cpu = on_accelerators or jax.default_backend() == "cpu"
    on_a_gpu = jax.default_backend() == "gpu" and math.prod(rhs.shape[:2]) <= on_gpu.MOST_TAPS
    if plain and (as_on_cpu or on_a_gpu):
        size, window, strides = lhs.shape[1:3], rhs.shape[:2], tuple(window_strides)
        if isinstance(padding, str):
            padding = lax.padtype_to_pads(size, window, strides, padding)
        pads = tuple((int(low), int(high)) for low, high in padding)
        # The algorithms are traced at lowering, when the caller's precision context has ended.
        precision = options.get("precision") or jax.default_matmul_precision.value
        geometry = Geometry(size, window, strides, pads, precision, on_accelerators, not as_on_cpu)
        if all(geometry.output_size):
            return _convolution.bind(lhs, rhs, missing="outputs", geometry=geometry)
    return lax.conv_general_dilated(
        lhs,
        rhs,
        window_strides,
        padding,
        lhs_dilation,
        rhs_dilation,
        layout,
        feature_group_count,
        **options,
    )


def is_ordinary(array: jax.Array) -> bool:
    """Returns whether the primitive can take an array: non-empty, of floats, and not sharded.

    The primitive has no rules for explicit or manual sharding.
    """
    kind = jax.typeof(array)
    sharded = kind.manual_axis_type.varying or any(kind.sharding.spec)
    return bool(array.size and jnp.issubdtype(kind.dtype, jnp.floating) and not sharded)


def _operand_names(missing: str) -> list[str]:
    """Returns the names of the two operands from which `missing` is computed, in order."""
    return [slot for slot in _SLOTS if slot != missing]


def _on_accelerator(first: Any, second: Any, *, missing: str, geometry: Geometry) -> jax.Array:
    """Implements the primitive on a GPU or TPU: by `on_gpu` for stacked tasks, or else by `lax`."""
    if geometry.on_accelerators:
        return _on_cpu(first, second, missing=missing, geometry=geometry)
    if first.ndim == _RANK:
        return getattr(geometry, missing)(first, second)
    form = functools.partial(getattr(on_gpu, missing), geometry)
    for _ in range(first.ndim - _RANK):
        form = jax.vmap(form)
    return form(first, second)


def _on_cpu(first: Any, second: Any, *, missing: str, geometry: Geometry) -> jax.Array:
    """Implements the primitive on a CPU, and in eager calls."""
    if geometry.stacks_tasks:  # The default device is a GPU, so the operands may be stacks.
        return _on_accelerator(first, second, missing=missing, geometry=geometry)
    return getattr(on_cpu, missing)(geometry, first, second)


def _result_type(first: Any, second: Any, *, missing: str, geometry: Geometry) -> Any:
    """The primitive's abstract evaluation rule, which gives the result's shape and dtype."""
    shape = {
        "images": (second.shape[-_RANK], *geometry.size, first.shape[-2]),
        "kernel": (*geometry.window, first.shape[-1], second.shape[-1]),
        "outputs": (first.shape[-_RANK], *geometry.output_size, second.shape[-1]),
    }[missing]
    return first.update(shape=(*first.shape[:-_RANK], *shape), weak_type=False)


def _transpose(
    place: int, cotangent: Any, *operands: Any, missing: str, geometry: Geometry
) -> jax.Array:
    """The primitive's transpose rule, which gives the cotangent of the operand at index `place`."""
    known = dict(zip(_operand_names(missing), operands, strict=True)) | {missing: cotangent}
    wanted = _operand_names(missing)[place]
    return _convolution.bind(
        *map(known.get, _operand_names(wanted)), missing=wanted, geometry=geometry
    )


def _batched(operands: Any, axes: Any, *, missing: str, geometry: Geometry) -> tuple[Any, int]:
    """The primitive's `vmap` rule.

    If the kernel or its gradient differs along the mapped axis, the operands are stacked for
    `on_gpu`, or else computed one after another. With a shared kernel, the mapped axis is merged
    into the rows.
    """
    bind = functools.partial(_convolution.bind, missing=missing, geometry=geometry)
    slots = dict(zip(_operand_names(missing), operands, strict=True))
    stacks = {
        slot: jnp.moveaxis(slots[slot], axis, 0)
        for slot, axis in zip(slots, axes, strict=True)
        if axis is not None
    }

    common = {slot: operand for slot, operand in slots.items() if slot not in stacks}

    def with_entries(common: dict[str, jax.Array], entries: dict[str, jax.Array]) -> jax.Array:
        return bind(*map((common | entries).get, _operand_names(missing)))

    has_kernels = "kernel" in (missing, *stacks)
    size, *entry_shape = next(iter(stacks.values())).shape
    if geometry.stacks_tasks and (has_kernels or len(entry_shape) > _RANK):
        pairs = zip(operands, axes, strict=True)
        return bind(*(batching.bdim_at_front(*pair, size) for pair in pairs)), 0
    if has_kernels:  # As one grouped convolution, this would be far slower.
        return map_in_turn(with_entries, common, stacks), 0
    ((slot, stack),) = stacks.items()
    result = with_entries(common, {slot: lax.collapse(stack, 0, 2)})
    return result.reshape(*stack.shape[:2], *result.shape[1:]), 0


_convolution.def_impl(_on_cpu)
_convolution.def_abstract_eval(_result_type)
ad.defbilinear(_convolution, functools.partial(_transpose, 0), functools.partial(_transpose, 1))
batching.primitive_batchers[_convolution] = _batched
mlir.register_lowering(_convolution, mlir.lower_fun(_on_accelerator, multiple_results=False))
mlir.register_lowering(_convolution, mlir.lower_fun(_on_cpu, multiple_results=False), "cpu")
