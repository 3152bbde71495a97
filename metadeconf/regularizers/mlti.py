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
    """The regularizer that `mlti` builds."""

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
        """Interpolates one task with another, with the same share for support and query rows."""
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
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.zeros((2, 1, 1)), np.array([[[0.0]], [[4.0]]]))  # Two tasks.
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> model, inner = md.models.mlp(()), md.InnerLoop(steps=0)  # It predicts 0.
        >>> part = md.mlti(concentration=1e6)  # So high that λ is about 1/2.
        >>> learner = md.learner(model, md.regression(), inner=inner, regularizers=part)
        >>> state = md.init(learner, key, episodes)
        >>> # Both labels become about 2, so the loss is 2² instead of (0² + 4²) / 2.
        >>> round(md.meta_loss(learner, state, key, episodes).item(), 1)
        4.0

    References:
        Yao, Zhang and Finn, "Meta-learning with fewer tasks through task interpolation", ICLR 2022.
    """
    require_number("The concentration", concentration, positive=True)
    return Mlti(float(concentration))


def _blended(
    share: jax.Array, matches: jax.Array | None, key: jax.Array, rows: Rows, other: Rows
) -> Rows:
    """Mixes each of `rows` with a partner from `other`, keeping `share` of the row.

    `matches` maps each class to its partner class, and is None in regression. Class labels are not
    mixed, since each pair of classes forms a new class.
    """
    if not len(rows.x):
        return rows
    if matches is None:
        partners, found = pair_rows(key, rows.mask, other.mask), other.mask.any()
    else:
        partners, found = _pair_classes(key, matches, rows, other)
    shares = jnp.where(jnp.broadcast_to(found, rows.mask.shape), share, 1)

    def mixed(values: jax.Array, other_values: jax.Array) -> jax.Array:
        return jax.vmap(mix)(shares, values, other_values[partners])

    return rows._replace(
        x=mixed(rows.x, other.x),
        y=mixed(rows.y, other.y) if matches is None else rows.y,
        bins=jax.tree.map(mixed, rows.bins, other.bins),
    )


def _pair_classes(
    key: jax.Array, matches: jax.Array, rows: Rows, other: Rows
) -> tuple[jax.Array, jax.Array]:
    """Returns each row's partner from the matching class of `other`, and whether it has one."""
    labels = rows.y.argmax(-1)
    receivers = rows.mask & (labels == jnp.arange(len(matches))[:, None])
    donors = other.mask & (other.y.argmax(-1) == matches[:, None])
    by_class = jax.vmap(pair_rows)(jax.random.split(key, len(matches)), receivers, donors)
    return by_class[labels, jnp.arange(len(labels))], donors.any(axis=1)[labels]
