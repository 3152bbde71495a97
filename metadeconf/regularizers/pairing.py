"""Pairs rows or tasks for the methods that pass values between them, ignoring padding."""

import jax
import jax.numpy as jnp

from metadeconf.base.episodes import Episodes, length
from metadeconf.base.errors import require


def pair_rows(key: jax.Array, receivers: jax.Array, donors: jax.Array) -> jax.Array:
    """Returns the index of a random donor row for each receiver row.

    `receivers` and `donors` are masks of the real rows. The donors are dealt out in a random order,
    which repeats if there are more receivers than donors.
    """
    lottery = jax.random.uniform(key, donors.shape)[jnp.cumsum(donors) - 1]
    order = jnp.argsort(jnp.where(donors, lottery, 2))
    return order[(jnp.cumsum(receivers) - 1) % jnp.maximum(donors.sum(), 1)]


def other_tasks(key: jax.Array, episodes: Episodes, method: str) -> Episodes:
    """Returns a batch that has, in each real task's place, another real task of the batch.

    If only one task is real and the rest are padding, that task is paired with itself.
    """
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
    """Interpolates linearly, giving `first` the weight `share`."""
    share = share.astype(jnp.result_type(first, 0.0))
    return share * first + (1 - share) * second


def check_whole_rows(method: str, task: Episodes) -> None:
    """Raises an error if a mask marks single targets instead of whole rows."""
    require(
        all(rows.weights is None or rows.weights.ndim == rows.mask.ndim for rows in task),
        f"{method} mixes the labels of two rows, so the mask must mark whole rows, not targets.",
    )
