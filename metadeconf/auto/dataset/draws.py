"""Draws episodes whose inputs are row numbers, so that no table is copied to be sampled."""

import jax
import numpy as np
from flax import struct

from metadeconf.data.ragged import RaggedRows
from metadeconf.training.programs import run_compiled

# Episodes are drawn in batches of one size, an arbitrary one, so that one program is compiled.
_DRAWN_AT_ONCE = 256


class RowSampler(struct.PyTreeNode):
    """Draws an episode's support and query row numbers from each of the chosen tasks.

    Attributes:
        members: Each task's rows. If they are `ordered`, a support set is a run of them, and the
            queries come after it. Otherwise their order is random.
        late_share: The chance that an ordered support set starts at a random row, and not at the
            first. That gives training more varied episodes.
    """

    members: RaggedRows
    late_share: np.float32
    shots: int = struct.field(pytree_node=False)
    queries: int = struct.field(pytree_node=False)
    ordered: bool = struct.field(pytree_node=False)

    def of_tasks(self, key: jax.Array, tasks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns row numbers `[tasks, shots + queries]`, and a mask that is False for padding."""
        places = np.arange(len(tasks) + -len(tasks) % _DRAWN_AT_ONCE).reshape(-1, _DRAWN_AT_ONCE)
        parts = [
            run_compiled(_draw_each, (), self, key, tasks[batch % len(tasks)], batch)
            for batch in places
        ]
        rows, mask = (np.concatenate(part)[: len(tasks)] for part in zip(*parts, strict=True))
        return rows, mask

    def _draw(self, key: jax.Array, task: jax.Array) -> tuple[jax.Array, jax.Array]:
        fixed, skipped = self.shots * self.ordered, 0
        if self.ordered:
            late, share = jax.random.uniform(jax.random.fold_in(key, 3), (2,))
            spare = self.members.sizes[task] - fixed
            skipped = ((late < self.late_share) * share * spare).astype(int)
        return self.members.draw(key, task, self.shots + self.queries, fixed, skipped)


def _draw_each(
    sampler: RowSampler, key: jax.Array, tasks: jax.Array, places: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Draws a batch of episodes, each with a key folded from its position in `places`."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, places)
    return jax.vmap(sampler._draw)(keys, tasks)
