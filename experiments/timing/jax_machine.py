"""What the JAX contenders need of the machine, and how fast it can multiply."""

import contextlib
import timeit
from typing import Any

import jax
import jax.numpy as jnp

_SIDES = {"cpu": 2048}
_ACCELERATOR_SIDE = 8192


def in_float32() -> contextlib.AbstractContextManager[Any]:
    """An accelerator would otherwise round its products to fewer bits than the peers'."""
    on_cpu = jax.default_backend() == "cpu"
    return contextlib.nullcontext() if on_cpu else jax.default_matmul_precision("highest")


def accelerator_bytes() -> int | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def product_rate() -> tuple[str, float]:
    """The device, and its best operations per second in a large matrix product."""
    side = _SIDES.get(jax.default_backend(), _ACCELERATOR_SIDE)
    matrix = jax.random.normal(jax.random.key(0), (side, side))
    with in_float32():
        times = timeit.repeat(
            lambda: jnp.dot(matrix, matrix).block_until_ready(), number=1, repeat=12
        )
    return jax.devices()[0].device_kind, 2 * side**3 / min(times)
