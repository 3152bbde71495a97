"""Draws regression tasks from a pool of examples, each of which belongs to one task."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from metadeconf.base.episodes import Episodes, Rows, masked_mean
from metadeconf.base.errors import ShapeError, require, require_count
from metadeconf.base.learner import Devices
from metadeconf.data.ragged import RaggedRows, sorted_rows
from metadeconf.data.samplers import (
    PoolSampler,
    check_per_example,
    checked_subset,
    each_task,
)

# The sizes of the tasks in one group differ by at most this factor. Each group is compiled once, so
# the value is a rule of thumb that trades padding against compilation.
_GROUP_RATIO = 4


class SizeGroup(NamedTuple):
    """A range of tasks of similar size, which are padded to the same shape.

    Attributes:
        start, stop: The range of task indices, without `stop`.
        shots, queries: The most support and query rows that any of these tasks draws.
    """

    start: int
    stop: int
    shots: int
    queries: int


class TaskSampler(PoolSampler):
    """Draws regression tasks of unequal size. Build one with `task_sampler`.

    Besides drawing batches, it can go through all tasks with `every_task`. Tasks are numbered in
    the order of their size groups. Fields other than these two are not public.

    Attributes:
        x: All examples, `[examples, ...]`.
        y: Their targets, `[examples, targets]`.
    """

    x: jax.Array
    y: jax.Array
    members: RaggedRows
    # With `in_support`, these are the query rows, and `members` holds only the support rows.
    query_members: RaggedRows | None
    groups: tuple[SizeGroup, ...] = struct.field(pytree_node=False)
    center: bool = struct.field(pytree_node=False)
    in_turn: bool = struct.field(pytree_node=False)
    decode: Callable[[jax.Array], jax.Array] | None = struct.field(pytree_node=False)

    def on_batch(
        self,
        function: Callable[[Episodes], Any],
        key: jax.Array,
        tasks: int,
        devices: Devices = None,
    ) -> Any:
        """Draws all tasks from one size group. Each task is still as likely as any other."""
        group_key, tasks_key = jax.random.split(key)

        def on_group(group: SizeGroup) -> Any:
            def draw(sampler: TaskSampler, key: jax.Array, place: jax.Array) -> Episodes:
                return sampler._random_task(group, key)

            return function(each_task(draw, self, tasks_key, tasks, devices))

        random_task = jax.random.randint(group_key, (), 0, len(self.members.sizes))
        index = (random_task >= np.array([group.stop for group in self.groups])).sum()
        return jax.lax.switch(index, [functools.partial(on_group, group) for group in self.groups])

    @property
    def _has_one_shape(self) -> bool:
        return len(self.groups) == 1

    def every_task(self, key: jax.Array) -> Iterator[Episodes]:
        """Yields one draw of each task, without a task axis and padded to its size group."""
        for group in self.groups:
            for task in range(group.start, group.stop):
                yield self._draw(group, jax.random.fold_in(key, task), task)

    def sample_task(self, key: jax.Array, place: jax.Array) -> Episodes:
        _, count, shots, queries = np.max(self.groups, axis=0).tolist()
        everything = SizeGroup(0, count, shots, queries)
        if self.in_turn:
            return self._draw(everything, key, place % count)
        return self._random_task(everything, key)

    def _random_task(self, group: SizeGroup, key: jax.Array) -> Episodes:
        """Picks one of the group's tasks uniformly, and draws its rows."""
        task_key, row_key = jax.random.split(key)
        return self._draw(group, row_key, jax.random.randint(task_key, (), group.start, group.stop))

    @functools.partial(jax.jit, static_argnames="group")
    def _draw(self, group: SizeGroup, key: jax.Array, task: Any) -> Episodes:
        """Draws one task's support and query rows, padded to the group's sizes."""
        if self.query_members is None:
            rows, mask = self.members.draw(key, task, group.shots + group.queries)
            halves = (slice(group.shots), slice(group.shots, None))
            chosen = [(rows[half], mask[half]) for half in halves]
        else:
            support_key, query_key = jax.random.split(key)
            chosen = [
                self.members.draw(support_key, task, group.shots),
                self.query_members.draw(query_key, task, group.queries),
            ]
        support, query = (self._rows(*half) for half in chosen)
        offset = masked_mean(support.y, support.mask) if self.center else 0
        return Episodes._make(rows._replace(y=rows.y - offset) for rows in (support, query))

    def _rows(self, rows: jax.Array, mask: jax.Array) -> Rows:
        x = self.decode(self.x[rows]) if self.decode else self.x[rows]
        return Rows(x, self.y[rows], mask)


def task_sampler(
    x: Any,
    y: Any,
    tasks: Any,
    *,
    shots: int,
    queries: int,
    among: Any = None,
    in_support: Any = None,
    center: bool = False,
    in_turn: bool = False,
    decode: Callable[[jax.Array], jax.Array] | None = None,
) -> TaskSampler:
    """Draws regression tasks from examples that each belong to one task.

    The tasks may differ in size.

    Args:
        x: All examples, `[examples, ...]`. uint8 images stay uint8.
        y: Their targets, `[examples]` or `[examples, targets]`.
        tasks: Each example's task, as a number or a name, `[examples]`.
        shots: Support rows per task.
        queries: The most query rows. A task that has fewer is padded and masked.
        among: True for the examples to draw from, as in `class_sampler`.
        in_support: For tasks whose sets are given: True for support examples and False for query
            examples. `shots` is then a limit, like `queries`, and a larger set is sampled.
        center: Subtract the support set's mean label from all of a task's labels.
        in_turn: `sample` goes through the tasks in turn, and draws only their rows at random.
        decode: Turns drawn rows of `x` into inputs, so that `x` can be stored in a compact form.

    Returns:
        A `Sampler`, whose `sample(key, tasks)` gives `Episodes` that depend on the key alone.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> x, sites = np.ones((26, 3)), np.repeat(["north", "south"], [20, 6])
        >>> sampler = md.data.task_sampler(x, x[:, 0], sites, shots=4, queries=8, in_turn=True)
        >>> sampler.sample(jax.random.key(0), 2).query.mask.sum(axis=1).tolist()
        [8, 2]
    """
    require_count("shots", shots)
    require_count("queries", queries)
    check_per_example(x, tasks=tasks, among=among, in_support=in_support)
    among = checked_subset("among", among, len(x))
    targets = _checked_targets(y, among)
    names = np.unique(np.asarray(tasks)[among])
    require(len(names), "There are no examples to draw from; give some, or check among.")
    owners = np.where(among, np.searchsorted(names, tasks), -1)

    if in_support is None:
        sets = [owners]
        sizes = _sizes(owners, len(names))
        drawn = np.minimum(sizes, shots), np.minimum(sizes - shots, queries)
        needs = f"more than {shots} examples, for {shots} shots and a query"
    else:
        in_support = checked_subset("in_support", in_support, len(x))
        sets = [np.where(kept, owners, -1) for kept in (in_support, ~in_support)]
        support_sizes, query_sizes = (_sizes(set_owners, len(names)) for set_owners in sets)
        drawn = np.minimum(support_sizes, shots), np.minimum(query_sizes, queries)
        needs = "both a support example and a query example"
    least = np.minimum(*drawn)
    require(least.min() > 0, f"Task {names[least.argmin()]} needs {needs}; add some, or drop it.")

    order, groups = _size_groups(*drawn)
    members = [_members(set_owners, order) for set_owners in sets]
    return TaskSampler(
        x=jnp.asarray(x),
        y=jnp.asarray(targets),
        members=members[0],
        query_members=None if in_support is None else members[1],
        groups=groups,
        center=center,
        in_turn=in_turn,
        decode=decode,
    )


def _sizes(owners: np.ndarray, tasks: int) -> np.ndarray:
    """Counts each task's examples. `owners` is each example's task, or -1 for none."""
    return np.bincount(owners[owners >= 0], minlength=tasks)


def _members(owners: np.ndarray, order: np.ndarray) -> RaggedRows:
    """Groups the example indices by task, with the tasks renumbered to follow `order`."""
    places = np.where(owners >= 0, np.argsort(order)[owners], -1)
    return RaggedRows.of(sorted_rows(places), _sizes(places, len(order)))


def _checked_targets(y: Any, among: np.ndarray) -> np.ndarray:
    """Returns `y` as floats, `[examples, targets]`, if it is finite wherever `among` is True."""
    y = np.asarray(y)
    if y.ndim not in (1, 2) or len(y) != len(among):
        raise ShapeError(
            f"y has shape {list(y.shape)}; expected [{len(among)}] or [{len(among)}, targets]."
        )
    require(
        y.dtype.kind in "biuf" and np.isfinite(y[among]).all(),
        "y must hold finite numbers; drop unlabelled examples, or use class_sampler for classes.",
    )
    return y.reshape(len(y), -1).astype(float)


def _size_groups(
    shots: np.ndarray, queries: np.ndarray
) -> tuple[np.ndarray, tuple[SizeGroup, ...]]:
    """Returns the order that puts tasks of similar size together, and the groups in that order."""
    rows = shots + queries
    levels = np.floor(np.log(rows.max() / rows) / np.log(_GROUP_RATIO))
    distinct_levels, counts = np.unique(levels, return_counts=True)
    groups = tuple(
        SizeGroup(*map(int, (stop - count, stop, shots[in_group].max(), queries[in_group].max())))
        for in_group, count, stop in zip(
            levels == distinct_levels[:, None], counts, counts.cumsum(), strict=True
        )
    )
    return np.argsort(levels, kind="stable"), groups
