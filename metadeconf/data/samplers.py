"""The base classes of samplers, which draw batches of tasks from a random key."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from metadeconf._engine.speed.devices import device_count, in_shares, padded_to
from metadeconf.base.episodes import Episodes
from metadeconf.base.errors import ShapeError, require, require_count
from metadeconf.base.learner import Devices


class Sampler(struct.PyTreeNode):
    """Draws batches of tasks. A subclass declares its arrays as fields, and defines `sample`.

    Attributes:
        traceable: Set it to True if `sample` is pure JAX code, whose draw depends on the key alone.
            `train` then compiles it into its loop. Otherwise it is called for each step.
    """

    traceable: ClassVar[bool] = False

    def sample(self, key: jax.Array, tasks: int) -> Episodes:
        """Draws a batch of `tasks` tasks."""
        raise NotImplementedError

    def on_batch(
        self,
        function: Callable[[Episodes], Any],
        key: jax.Array,
        tasks: int,
        devices: Devices = None,
    ) -> Any:
        """Calls `function` on a training batch, whose padded size may depend on the key."""
        return function(self.sample(key, tasks))

    @property
    def _has_one_shape(self) -> bool:
        """Whether all the batches of `on_batch` have the same shape."""
        return True


class PoolSampler(Sampler):
    """A sampler that draws tasks independently, so that each device can draw part of a batch.

    A subclass defines `sample_task(key, place)` in place of `sample`.

    Attributes:
        traceable: It is True, so `train` compiles the sampler into its loop.

    Example:
        >>> import metadeconf as md
        >>> import jax
        >>> class Lines(md.data.PoolSampler):
        ...     def sample_task(self, key, place):
        ...         slope_key, x_key = jax.random.split(key)
        ...         x = jax.random.normal(x_key, (15, 1))
        ...         y = jax.random.normal(slope_key) * x
        ...         return md.Episodes(md.Rows(x[:5], y[:5]), md.Rows(x[5:], y[5:]))
        >>> Lines().sample(jax.random.key(0), 4).query.y.shape
        (4, 10, 1)
    """

    traceable = True

    @functools.partial(jax.jit, static_argnames="tasks")
    def sample(self, key: jax.Array, tasks: int) -> Episodes:
        """Draws `tasks` tasks. A task is the same however many are drawn after it."""
        require_count("tasks", tasks)
        return each_task(type(self).sample_task, self, key, tasks)

    def on_batch(
        self,
        function: Callable[[Episodes], Any],
        key: jax.Array,
        tasks: int,
        devices: Devices = None,
    ) -> Any:
        return function(each_task(type(self).sample_task, self, key, tasks, devices))

    def sample_task(self, key: jax.Array, place: jax.Array) -> Episodes:
        """Draws one task, without a task axis, in pure JAX. `place` is its index in the batch."""
        raise NotImplementedError


def each_task(
    draw: Callable[[Any, jax.Array, jax.Array], Episodes],
    sampler: Sampler,
    key: jax.Array,
    tasks: int,
    devices: Devices = None,
) -> Episodes:
    """Stacks `draw(sampler, task_key, place)` for each index `place` of a batch of tasks.

    The devices share the work. A task's key depends only on `key` and its index.
    """

    def draw_share(common: tuple[Sampler, jax.Array], places: jax.Array) -> Episodes:
        sampler, key = common
        return jax.vmap(lambda place: draw(sampler, jax.random.fold_in(key, place), place))(places)

    places = padded_to(tasks + -tasks % device_count(devices), jnp.arange(tasks))
    drawn = in_shares(devices, draw_share, (sampler, key), places)
    return jax.tree.map(lambda leaf: leaf[:tasks], drawn)


def check_per_example(x: Any, **columns: Any) -> None:
    """Raises a `ShapeError` unless each column is None or has one value per example in `x`."""
    for name, column in columns.items():
        if column is not None and np.shape(column) != (len(x),):
            raise ShapeError(
                f"{name} has shape {list(np.shape(column))}; expected [{len(x)}], one value for "
                "each example in x."
            )


def checked_subset(name: str, subset: Any, examples: int) -> np.ndarray:
    """Returns the argument `subset` as a boolean mask over the examples; None selects all."""
    subset = np.ones(examples, bool) if subset is None else np.asarray(subset)
    require(subset.dtype == bool, f"{name} must be True or False for each example, not indices.")
    return subset
