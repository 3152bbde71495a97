"""MLTI, which interpolates between tasks."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from metadeconf.base.contexts import Layout
from metadeconf.base.episodes import Episodes, Rows, task_keys
from metadeconf.base.errors import require_number
from metadeconf.base.model import INPUT
from metadeconf.base.objectives import Objective
from metadeconf.base.parts import Regularizer
from metadeconf.regularizers.pairing import check_whole_rows, mix, other_tasks, pair_rows


@dataclasses.dataclass(frozen=True)
class Mlti(Regularizer):
    concentration: float

    def init(self, key: jax.Array, layout: Layout) -> None:
        layout.check_alterable(self.name, [INPUT])
        layout.check_dense_labels(self.name, one_for_each_row=True)

    def rewrite_batch(self, key: jax.Array, episodes: Episodes, objective: Objective) -> Episodes:
        check_whole_rows(self.name, episodes)
        task_key, mix_key = jax.random.split(key)
        partners = other_tasks(task_key, episodes, self.name)
        blend = functools.partial(self._blend, objective.ways)
        return jax.vmap(blend)(task_keys(mix_key, episodes), episodes, partners)

    def _blend(self, ways: int | None, key: jax.Array, task: Episodes, other: Episodes) -> Episodes:
        share_key, class_key, *row_keys = jax.random.split(key, 4)
        share = jax.random.beta(share_key, self.concentration, self.concentration)
        # One matching serves both sets, so that they show the same new classes.
        matches = jax.random.permutation(class_key, ways) if ways else None
        return Episodes._make(
            map(functools.partial(_blended, share, matches), row_keys, task, other)
        )


def mlti(concentration: float = 2.0) -> Regularizer:
    """Blends each training task with another: support with support, and query with query.

    In regression, inputs and labels are mixed alike. In classification the two tasks' classes are
    matched at random, and each pair is a new class. A row that finds no partner stays as it is.

    It needs at least two tasks in a batch. It mixes at the input only, and always with another
    task; its paper also mixes hidden layers, and a task with itself.

    Args:
        concentration: a, where the task's own share λ ~ Beta(a, a).

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> part = md.mlti()
        >>> learner = md.learner(md.models.mlp((40,)), md.regression(), regularizers=part)
        >>> part in learner.parts
        True

    References:
        Yao, Zhang and Finn, "Meta-learning with fewer tasks through task interpolation", ICLR 2022.
    """
    require_number("The concentration", concentration, positive=True)
    return Mlti(float(concentration))


def _blended(
    share: jax.Array, matches: jax.Array | None, key: jax.Array, rows: Rows, other: Rows
) -> Rows:
    if not len(rows.x):
        return rows
    if matches is None:
        partners, found = pair_rows(key, rows.mask, other.mask), other.mask.any()
    else:
        partners, found = _pair_classes(key, matches, rows, other)
    shares = jnp.where(jnp.broadcast_to(found, rows.mask.shape), share, 1)

    def mixed(ours: jax.Array, theirs: jax.Array) -> jax.Array:
        return jax.vmap(mix)(shares, ours, theirs[partners])

    return rows._replace(
        x=mixed(rows.x, other.x),
        y=mixed(rows.y, other.y) if matches is None else rows.y,
        bins=jax.tree.map(mixed, rows.bins, other.bins),
    )


def _pair_classes(
    key: jax.Array, matches: jax.Array, rows: Rows, other: Rows
) -> tuple[jax.Array, jax.Array]:
    """Returns each row's partner in the class that matches its own, and whether there is one."""
    labels = rows.y.argmax(-1)
    receivers = rows.mask & (labels == jnp.arange(len(matches))[:, None])
    donors = other.mask & (other.y.argmax(-1) == matches[:, None])
    by_class = jax.vmap(pair_rows)(jax.random.split(key, len(matches)), receivers, donors)
    return by_class[labels, jnp.arange(len(labels))], donors.any(axis=1)[labels]
