"""Samplers draw episodes. What they draw depends on the key alone."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from metadeconf.episodes import Episodes, Rows
from metadeconf.errors import ShapeError, require, require_choice, require_count


class Sampler(Protocol):
    """A pytree, so that `jit` takes its arrays as arguments and does not compile them in."""

    def sample(self, key: jax.Array, tasks: int) -> Episodes: ...


class ClassSampler(struct.PyTreeNode):
    """Draws N-way, K-shot tasks from a pool of classes; see `class_sampler`."""

    x: jax.Array
    bins: jax.Array | None
    # [classes, most examples]: each class's rows of x, padded with -1.
    members: jax.Array
    ways: int = struct.field(pytree_node=False)
    shots: int = struct.field(pytree_node=False)
    queries: int = struct.field(pytree_node=False)
    fixed_labels: bool = struct.field(pytree_node=False)

    @functools.partial(jax.jit, static_argnames="tasks")
    def sample(self, key: jax.Array, tasks: int) -> Episodes:
        """Draws `tasks` tasks. A task is the same however many are drawn after it."""
        require_count("tasks", tasks)
        return jax.vmap(lambda index: self._task(jax.random.fold_in(key, index)))(jnp.arange(tasks))

    def _task(self, key: jax.Array) -> Episodes:
        class_key, row_key = jax.random.split(key)
        members = self.members[self._classes(class_key)]
        lottery = jnp.where(members >= 0, jax.random.uniform(row_key, members.shape), -1)
        _, winners = jax.lax.top_k(lottery, self.shots + self.queries)
        chosen = jnp.take_along_axis(members, winners, axis=1)
        return Episodes(self._rows(chosen[:, : self.shots]), self._rows(chosen[:, self.shots :]))

    def _classes(self, key: jax.Array) -> jax.Array:
        """The class that takes each label."""
        count, labels = len(self.members), np.arange(self.ways)
        if not self.fixed_labels:
            return jax.random.choice(key, count, (self.ways,), replace=False)
        # Class c always has the label c mod ways.
        set_sizes = np.bincount(np.arange(count) % self.ways)
        return self.ways * jax.random.randint(key, (self.ways,), 0, set_sizes) + labels

    def _rows(self, chosen: jax.Array) -> Rows:
        rows = chosen.reshape(-1)
        labels = jnp.repeat(jnp.arange(self.ways), chosen.shape[1])
        bins = None if self.bins is None else self.bins[rows]
        return Rows(as_float(self.x[rows]), labels, bins=bins)


def class_sampler(
    x: Any,
    y: Any,
    *,
    ways: int,
    shots: int,
    queries: int = 1,
    labels: str = "shuffled",
    bins: Any = None,
    key: jax.Array | None = None,
) -> ClassSampler:
    """Builds a sampler of classification tasks; `sampler.sample(key, tasks)` gives `Episodes`.

    Args:
        x: All examples, `[examples, ...]`. uint8 is kept as it is, and drawn as floats in [0, 1].
        y: Each example's class, as a number or a name, `[examples]`.
        ways: Classes per task.
        shots: Support examples per class.
        queries: Query examples per class. They never overlap the support set.
        labels: "shuffled" deals out the labels anew in each task. "fixed" splits the classes into
            `ways` sets and gives each set one label for good: the non-mutually-exclusive setting,
            in which a learner can memorise (Appendix D.4 of the paper).
        bins: Each example's bin label, `[examples]`.
        key: Decides the sets for fixed labels. Without it, the sorted classes take the labels in
            turn.
    """
    require_count("ways", ways, least=2)
    require_count("shots", shots)
    require_count("queries", queries)
    require_choice("labels", labels, ("fixed", "shuffled"))
    check_per_example(x, y=y, bins=bins)
    names, classes, sizes = np.unique(np.asarray(y), return_inverse=True, return_counts=True)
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
    members = np.full((len(names), sizes.max()), -1, np.int32)
    members[np.arange(sizes.max()) < sizes[:, None]] = np.argsort(classes, kind="stable")
    return ClassSampler(
        x=jnp.asarray(x),
        bins=None if bins is None else jnp.asarray(bins),
        members=jnp.asarray(members) if key is None else jax.random.permutation(key, members),
        ways=ways,
        shots=shots,
        queries=queries,
        fixed_labels=labels == "fixed",
    )


def as_float(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) / 255 if x.dtype == jnp.uint8 else x


def check_per_example(x: Any, **columns: Any) -> None:
    for name, column in columns.items():
        if column is not None and np.shape(column) != (len(x),):
            raise ShapeError(
                f"{name} has shape {list(np.shape(column))}; expected [{len(x)}], one value for "
                "each example in x."
            )
