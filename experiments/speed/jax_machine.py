"""What the JAX contenders need of the machine, and how fast it can multiply."""

import timeit

import jax
import jax.numpy as jnp

from metadeconf._engine.speed.devices import full_precision_matmuls

_SIDES = {"cpu": 2048}
_ACCELERATOR_SIDE = 8192


def accelerator_bytes() -> int | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def product_rate() -> tuple[str, float]:
    """The device, and its best operations per second in a large matrix product."""
    side = _SIDES.get(jax.default_backend(), _ACCELERATOR_SIDE)
    matrix = jax.random.normal(jax.random.key(0), (side, side))
    with full_precision_matmuls():
        times = timeit.repeat(
            lambda: jnp.dot(matrix, matrix).block_until_ready(), number=1, repeat=12
        )
    return jax.devices()[0].device_kind, 2 * side**3 / min(times)
