"""The cures that alter a task's rows before any model sees them, in training and prediction alike.

They blank columns that only name the task, or measure values from the support set's mean.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from metadeconf.auto.dataset.identifying import Identity
from metadeconf.auto.dataset.schema import Schema
from metadeconf.columns import column_mask
from metadeconf.episodes import Episodes, masked_mean
from metadeconf.errors import require

PREPARATIONS = ("drop", "center", "center_inputs")


@dataclasses.dataclass(frozen=True, eq=False)
class Preparation:
    """What is centred is divided by its spread within tasks. Labels need a `label_spread`."""

    inputs: Sequence[int] = ()
    input_spreads: Sequence[float] = ()
    label_spread: float | None = None
    dropped: Sequence[int] = ()

    @classmethod
    def of(
        cls, cures: Collection[str], identity: Identity, schema: Schema, ways: int | None
    ) -> "Preparation":
        drop, labels, inputs = (name in cures for name in PREPARATIONS)
        require(not (labels and ways), "center is for numbers, and the target holds classes.")
        places = identity.inputs(schema, informative=True) if inputs else []
        spreads = [identity.input_spreads[place] for place in places]
        dropped = identity.inputs(schema, informative=False) if drop else []
        return cls(places, spreads, identity.label_spread if labels else None, dropped)

    def apply(self, episodes: Episodes) -> Episodes:
        if not (self.inputs or self.dropped) and self.label_spread is None:
            return episodes
        return self._each(episodes)

    def restore(self, predicted: np.ndarray, uncentred: Episodes) -> np.ndarray:
        """Takes `[tasks, rows, any]` back to the labels' scale."""
        if self.label_spread is None:
            return predicted
        _, y, mask, _ = uncentred.support
        level = (y[..., 0] * mask).sum(1) / np.maximum(mask.sum(1), 1)
        return predicted * self.label_spread + level[:, None, None]

    @functools.partial(jax.jit, static_argnums=0)
    def _each(self, episodes: Episodes) -> Episodes:
        return jax.vmap(self._one)(episodes)

    def _one(self, task: Episodes) -> Episodes:
        x, y, mask, _ = task.support
        if self.dropped:
            dropped = column_mask(tuple(self.dropped), x.shape[-1])
            task = Episodes._make(rows._replace(x=jnp.where(dropped, 0, rows.x)) for rows in task)
        if self.inputs:
            centred, factors = np.zeros(x.shape[-1], np.float32), np.ones(x.shape[-1], np.float32)
            centred[list(self.inputs)] = 1
            factors[list(self.inputs)] = np.reciprocal(self.input_spreads)
            # With no support rows there is no centre, and every row counts as being at it.
            scale, shift = (
                jnp.where(mask.any(), factors, 1 - centred),
                centred * masked_mean(x, mask),
            )
            task = Episodes._make(rows._replace(x=(rows.x - shift) * scale) for rows in task)
        if self.label_spread is not None:
            level, spread = masked_mean(y, mask), self.label_spread
            task = Episodes._make(rows._replace(y=(rows.y - level) / spread) for rows in task)
        return task
