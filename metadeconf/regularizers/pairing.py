"""Pairs rows, or tasks, for the methods that pass values between them. Padding plays no part."""

import jax
import jax.numpy as jnp

from metadeconf.base.episodes import Episodes, length
from metadeconf.base.errors import require


def pair_rows(key: jax.Array, receivers: jax.Array, donors: jax.Array) -> jax.Array:
    """Deals the real donors out in a random order, round and round. Both arguments are masks."""
    lottery = jax.random.uniform(key, donors.shape)[jnp.cumsum(donors) - 1]
    order = jnp.argsort(jnp.where(donors, lottery, 2))
    return order[(jnp.cumsum(receivers) - 1) % jnp.maximum(donors.sum(), 1)]


def other_tasks(key: jax.Array, episodes: Episodes, method: str) -> Episodes:
    """Puts another real task in each real task's place, unless there is only one."""
    require(
        length(episodes.query.x) > 1,
        f"{method} pairs the tasks of a batch, and this one has a single task; give at least 2.",
    )
    real = episodes.support.mask.any(axis=1) | episodes.query.mask.any(axis=1)
    count = jnp.maximum(real.sum(), 1)
    shift = jax.random.randint(key, (), 1, count)
    partners = jnp.argsort(~real)[(jnp.cumsum(real) - 1 + shift) % count]
    return jax.tree.map(lambda leaf: leaf[partners], episodes)


def mix(share: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    share = share.astype(jnp.result_type(first, 0.0))
    return share * first + (1 - share) * second


def check_whole_rows(method: str, task: Episodes) -> None:
    require(
        all(rows.weights is None or rows.weights.ndim == rows.mask.ndim for rows in task),
        f"{method} mixes the labels of two rows, so the mask must mark whole rows, not targets.",
    )
