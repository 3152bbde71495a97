"""Draws episodes whose inputs are row numbers, so that no table is copied to be sampled."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from flax import struct

from metadeconf.auto.dataset.batches import joined
from metadeconf.base.episodes import Episodes, Rows
from metadeconf.data.ragged import RaggedRows
from metadeconf.training.programs import run_compiled

_DRAWN_AT_ONCE = 256


class ScoringSet(NamedTuple):
    """Fixed episodes on which every method is scored. Episode e is a draw of task e mod `tasks`.

    `units` has each query row's task, group or class. Only those are independent of each other.
    """

    episodes: Episodes
    tasks: int
    units: np.ndarray

    @property
    def once_each(self) -> Episodes:
        return jax.tree.map(lambda leaf: leaf[: self.tasks], self.episodes)

    def shares(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each real query row's weight, and its unit as a number from 0.

        A unit's weights add up to 1, and within it every episode weighs the same.
        """
        mask = self.episodes.query.mask
        shares = (mask / np.maximum(mask.sum(1, keepdims=True), 1))[mask]
        _, units = np.unique(self.units[mask], return_inverse=True)
        return shares / np.bincount(units, shares)[units], units

    def by_unit(self, row_scores: np.ndarray) -> np.ndarray:
        """Returns each unit's mean of scores `[episodes, rows]`."""
        shares, units = self.shares()
        return np.bincount(units, shares * row_scores[self.episodes.query.mask])


class RowSampler(struct.PyTreeNode):
    """Draws episodes of chosen tasks, with the support rows first where there is an order.

    Attributes:
        members: Each task's rows. If they are `ordered`, a support set is a run of them,
            and the queries come after it. Otherwise their order is random.
        late_share: The chance that an ordered support set starts at a random row, and not at the
            first. That multiplies the situations that training sees.
    """

    members: RaggedRows
    labels: jax.Array
    late_share: jax.Array
    shots: int = struct.field(pytree_node=False)
    queries: int = struct.field(pytree_node=False)
    ordered: bool = struct.field(pytree_node=False)

    def of_tasks(self, key: jax.Array, tasks: np.ndarray) -> Episodes:
        """Returns an episode of each of `tasks`, as NumPy arrays."""
        places = np.arange(len(tasks) + -len(tasks) % _DRAWN_AT_ONCE).reshape(-1, _DRAWN_AT_ONCE)
        parts = [
            jax.device_get(run_compiled(_draw_each, (), self, key, tasks[some % len(tasks)], some))
            for some in places
        ]
        return jax.tree.map(lambda leaf: leaf[: len(tasks)], joined(parts))

    def _draw(self, key: jax.Array, task: jax.Array) -> Episodes:
        fixed, skipped = self.shots * self.ordered, 0
        if self.ordered:
            late, share = jax.random.uniform(jax.random.fold_in(key, 3), (2,))
            spare = self.members.sizes[task] - fixed
            skipped = ((late < self.late_share) * share * spare).astype(int)
        rows, mask = self.members.draw(key, task, self.shots + self.queries, fixed, skipped)
        part = functools.partial(_part, Rows(rows, self.labels[rows], mask))
        return Episodes(part(slice(self.shots)), part(slice(self.shots, None)))


def _draw_each(
    sampler: RowSampler, key: jax.Array, tasks: jax.Array, places: jax.Array
) -> Episodes:
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, places)
    return jax.vmap(sampler._draw)(keys, tasks)


def _part(rows: Rows, which: slice) -> Rows:
    return jax.tree.map(lambda leaf: leaf[which], rows)
