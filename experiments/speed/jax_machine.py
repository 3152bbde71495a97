"""Measures the device under JAX: its peak memory, and the speed of its matrix products."""

import timeit

import jax
import jax.numpy as jnp

from metadeconf._engine.speed.devices import full_precision_matmuls

# The side of the square matrices. Both are rules of thumb, large enough to keep the device busy.
_SIDES = {"cpu": 2048}
_ACCELERATOR_SIDE = 8192


def accelerator_bytes() -> int | None:
    """Returns the peak memory in use on JAX's first device, or None on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def product_rate() -> tuple[str, float]:
    """Returns the device's name, and its best FLOP/s in a large float32 matrix product."""
    side = _SIDES.get(jax.default_backend(), _ACCELERATOR_SIDE)
    matrix = jax.random.normal(jax.random.key(0), (side, side))
    with full_precision_matmuls():
        times = timeit.repeat(
            lambda: jnp.dot(matrix, matrix).block_until_ready(), number=1, repeat=12
        )
    return jax.devices()[0].device_kind, 2 * side**3 / min(times)
