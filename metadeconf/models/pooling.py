"""2×2 max-pooling whose derivatives, of any order, are single elementwise passes.

Once each window's winner (its argmax) is known, pooling is linear. With `takes`, the primitive
selects the winners' values. Without it, the primitive is its own transpose, and scatters values
back to the winners' positions.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_route = Primitive("metadeconf_pooling")


class PooledBatchNorm(nn.BatchNorm):
    """Batch norm, then `max_pool`.

    A learner pools first, so that it has only a quarter of the values to normalise.
    """

    @nn.compact
    def __call__(self, x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        return max_pool(super().__call__(x, *args, **kwargs))


def max_pool(x: jax.Array, sign: jax.Array | None = None) -> jax.Array:
    """Takes the maximum of each 2×2 window, or the minimum in channels where `sign` is negative.

    That lets pooling come before a batch norm whose scale has that sign. Ties go to the first
    value, and an odd last row or column is dropped.
    """
    even = x[:, : x.shape[1] // 2 * 2, : x.shape[2] // 2 * 2]
    a, b, c, d = _corners(jax.lax.stop_gradient(even if sign is None else even * sign))
    lower = jnp.maximum(a, b) < jnp.maximum(c, d)
    winners = 2 * lower.astype(jnp.int8) + jnp.where(lower, c < d, a < b)
    # The name keeps the backward pass from recomputing the winners, with different rounding.
    return _route.bind(checkpoint_name(winners, "winners"), even, takes=True)


def _corners(x: jax.Array) -> list[jax.Array]:
    """Returns the four corners of every 2×2 window, as four arrays in row-major order."""
    *leading, height, width, channels = x.shape
    windows = x.reshape(*leading, height // 2, 2, width // 2, 2, channels)
    return [windows[..., i, :, j, :] for i, j in itertools.product((0, 1), repeat=2)]


def _routed(winners: jax.Array, values: jax.Array, *, takes: bool) -> jax.Array:
    """Implements the primitive: selects the winners' values, or scatters values among zeros."""
    if takes:
        return jax.lax.select_n(winners, *_corners(values))
    chosen = winners[..., None, :, None, :] == jnp.arange(4, dtype=jnp.int8).reshape(2, 1, 2, 1)
    return jnp.where(chosen, values[..., None, :, None, :], 0).reshape(_unpooled(values.shape))


def _unpooled(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns a pooled shape with its height and width doubled."""
    return (*shape[:-3], 2 * shape[-3], 2 * shape[-2], shape[-1])


def _result_type(winners: Any, values: Any, *, takes: bool) -> Any:
    """The primitive's abstract evaluation rule, which gives the result's shape and dtype."""
    return values.update(shape=winners.shape if takes else _unpooled(winners.shape))


def _transpose(cotangent: Any, winners: jax.Array, values: Any, *, takes: bool) -> list[Any]:
    """The primitive's transpose rule, which swaps selecting and scattering."""
    return [None, _route.bind(winners, ad.instantiate_zeros(cotangent), takes=not takes)]


def _batched(operands: Any, axes: Any, *, takes: bool) -> tuple[jax.Array, int]:
    """The primitive's `vmap` rule, which gives both operands the mapped axis in front."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    return _route.bind(*(batching.bdim_at_front(*pair, size) for pair in pairs), takes=takes), 0


_route.def_impl(_routed)
_route.def_abstract_eval(_result_type)
ad.defjvp(
    _route, None, lambda tangent, winners, _, takes: _route.bind(winners, tangent, takes=takes)
)
ad.primitive_transposes[_route] = _transpose
batching.primitive_batchers[_route] = _batched
mlir.register_lowering(_route, mlir.lower_fun(_routed, multiple_results=False))
