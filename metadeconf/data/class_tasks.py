"""Draws classification tasks from a pool of classes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from metadeconf.base.episodes import Episodes, Rows
from metadeconf.base.errors import require, require_choice, require_count
from metadeconf.data.samplers import (
    PoolSampler,
    check_per_example,
    checked_subset,
)


class ClassSampler(PoolSampler):
    """Draws N-way, K-shot tasks from a pool of classes; see `class_sampler`."""

    x: jax.Array
    bins: jax.Array | None
    # [classes, most examples]: each class's rows of x, padded with -1.
    members: jax.Array
    ways: int = struct.field(pytree_node=False)
    shots: int = struct.field(pytree_node=False)
    queries: int = struct.field(pytree_node=False)
    # With fixed labels, the number of classes per label. Row c of `members` has label c mod ways.
    set_sizes: tuple[int, ...] | None = struct.field(pytree_node=False)

    def sample_task(self, key: jax.Array, place: jax.Array) -> Episodes:
        class_key, row_key = jax.random.split(key)
        members = self.members[self._classes(class_key)]
        chosen = _draw_members(row_key, members, self.shots + self.queries)
        return Episodes(self._rows(chosen[:, : self.shots]), self._rows(chosen[:, self.shots :]))

    def _classes(self, key: jax.Array) -> jax.Array:
        """Draws a task's classes, as the row of `members` for each label."""
        if self.set_sizes is None:
            return jax.random.choice(key, len(self.members), (self.ways,), replace=False)
        in_set = jax.random.randint(key, (self.ways,), 0, np.array(self.set_sizes))
        return self.ways * in_set + np.arange(self.ways)

    def _rows(self, chosen: jax.Array) -> Rows:
        """Gathers the examples `chosen`, `[ways, examples]`, and labels each by its first index."""
        rows = chosen.reshape(-1)
        labels = jnp.repeat(jnp.arange(self.ways), chosen.shape[1])
        bins = None if self.bins is None else self.bins[rows]
        return Rows(self.x[rows], labels, bins=bins)


def class_sampler(
    x: Any,
    y: Any,
    *,
    ways: int,
    shots: int,
    queries: int = 1,
    labels: str | Sequence[Sequence[Any]] = "shuffled",
    bins: Any = None,
    key: jax.Array | None = None,
    among: Any = None,
) -> ClassSampler:
    """Draws classification tasks from a pool of labelled examples.

    Args:
        x: All examples, `[examples, ...]`. uint8 images stay uint8.
        y: Each example's class, as a number or a name, `[examples]`.
        ways: Classes per task.
        shots: Support examples per class.
        queries: Query examples per class. They never overlap the support set.
        labels: "shuffled" deals out the labels anew in each task. "fixed" splits the classes into
            `ways` sets and gives each set one label for good: the non-mutually-exclusive setting,
            in which a learner can memorise (Appendix D.4 of the paper). Or give the sets, as a list
            of classes for each label.
        bins: Each example's bin label, `[examples]`.
        key: Decides the sets for fixed labels. Without it, the sorted classes take the labels in
            turn.
        among: True for the examples to draw from, `[examples]`, so that the samplers of several
            splits can share one JAX array `x`.

    Returns:
        A `Sampler`, whose `sample(key, tasks)` gives `Episodes` that depend on the key alone.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> x, y = np.arange(12.0).reshape(6, 2), np.repeat(["ant", "bee"], 3)
        >>> sampler = md.data.class_sampler(x, y, ways=2, shots=2)
        >>> sampler.sample(jax.random.key(0), 8).support.x.shape
        (8, 4, 2)
    """
    require_count("ways", ways, least=2)
    require_count("shots", shots)
    require_count("queries", queries)
    check_per_example(x, y=y, bins=bins, among=among)
    among = checked_subset("among", among, len(x))
    names, sizes = np.unique(np.asarray(y)[among], return_counts=True)
    _check_sizes(names, sizes, ways, shots, queries)
    members = _members_of(np.where(among, np.searchsorted(names, y), -1), len(names))
    if isinstance(labels, str):
        require_choice("labels", labels, ("fixed", "shuffled"))
        order = np.arange(len(names)) if key is None else jax.random.permutation(key, len(names))
        classes_per_label = np.bincount(np.arange(len(names)) % ways).tolist()
        set_sizes = tuple(classes_per_label) if labels == "fixed" else None
    else:
        order, set_sizes = _interleaved(labels, names, ways), tuple(map(len, labels))
    return ClassSampler(
        x=jnp.asarray(x),
        bins=None if bins is None else jnp.asarray(bins),
        members=jnp.asarray(members[np.asarray(order)]),
        ways=ways,
        shots=shots,
        queries=queries,
        set_sizes=set_sizes,
    )


def _check_sizes(names: np.ndarray, sizes: np.ndarray, ways: int, shots: int, queries: int) -> None:
    """Refuses a pool that has too few classes, or a class that is too small, for a task."""
    require(
        len(names) >= ways,
        f"A {ways}-way task needs {ways} classes, but there are {len(names)}; use more classes "
        "or fewer ways.",
    )
    smallest = sizes.argmin()
    require(
        sizes[smallest] >= shots + queries,
        f"Class {names[smallest]} has {sizes[smallest]} examples, but a task needs "
        f"{shots + queries} ({shots} shots and {queries} queries); lower those, or drop the class.",
    )


def _interleaved(sets: Sequence[Sequence[Any]], names: np.ndarray, ways: int) -> np.ndarray:
    """Interleaves the sets' class indices, so that position c holds a class of set c mod ways.

    A short set is repeated to the length of the longest. The repeats are never drawn.
    """
    require(
        len(sets) == ways
        and all(map(len, sets))
        and sorted(name for members in sets for name in members) == names.tolist(),
        f"labels must be {ways} sets that hold each of the {len(names)} classes once.",
    )
    longest = max(map(len, sets))
    return np.stack(
        [np.resize(np.searchsorted(names, members), longest) for members in sets]
    ).T.ravel()


def _members_of(owners: np.ndarray, count: int) -> np.ndarray:
    """Lists each class's example indices as `[count, largest class]`, padded with -1.

    `owners` is each example's class index, or -1 for an example that is left out.
    """
    sizes = np.bincount(owners[owners >= 0], minlength=count)
    members = np.full((count, sizes.max()), -1, np.int32)
    in_order = np.argsort(owners, kind="stable")
    members[np.arange(sizes.max()) < sizes[:, None]] = in_order[owners[in_order] >= 0]
    return members


def _draw_members(key: jax.Array, members: jax.Array, count: int) -> jax.Array:
    """Draws `count` indices along the last axis, without replacement.

    Padding is drawn only after all real examples.
    """
    priorities = jnp.where(members >= 0, jax.random.uniform(key, members.shape), -1)
    return jnp.take_along_axis(members, jax.lax.top_k(priorities, count)[1], axis=-1)
