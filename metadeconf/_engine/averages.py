"""Batch norm's running averages, which training keeps for each layer and inner step."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

from metadeconf.base.episodes import Moments
from metadeconf.base.model import Averaging

# After n updates, a step keeps at most n / (n + this) of the averages, so that a short run forgets
# the first values. TensorFlow's moving average warms up at the same rate.
_WARM_UP = 9
# Averages that a trained module brings count as this many updates. Any number serves that is large
# enough to end the warm-up.
_TRAINED = 2**20
# The value of `Average.updates` for weights that were trained while no averages were kept.
UNKNOWN = -1


class Measurement(NamedTuple):
    """Holds the statistics that a layer took from a task, with the layer's momentum."""

    mean: jax.Array
    variance: jax.Array
    momentum: Any


class Average(NamedTuple):
    """Holds one layer's running mean and variance, each `[inner steps, features...]`.

    Attributes:
        updates: The number of outer steps averaged so far. With 0, they are those that the layer
            came with. With `UNKNOWN`, the weights were trained while none were kept.
    """

    mean: jax.Array
    variance: jax.Array
    updates: jax.Array

    @classmethod
    def first(cls, steps: int, shape: tuple[int, ...], stored: Moments | None) -> "Average":
        """Returns the averages of a new state, from a layer's `stored` ones if it has any.

        A mean of 0 and a variance of 1, which Flax gives an untrained layer, count as no updates.
        """
        mean, variance = stored or (jnp.zeros(shape), jnp.ones(shape))
        is_trained = (mean != 0).any() | (variance != 1).any()
        means, variances = (
            jnp.broadcast_to(moment.reshape(shape), (steps, *shape)).astype(
                jnp.promote_types(moment.dtype, jnp.float32)
            )
            for moment in (mean, variance)
        )
        return cls(means, variances, jnp.where(is_trained, _TRAINED, 0).astype(jnp.int32))

    def after(self, step: Any) -> Moments:
        """Returns the averages after `step` inner steps. Further steps keep the last ones."""
        row = jnp.minimum(step, len(self.mean) - 1)
        return jnp.asarray(self.mean)[row], jnp.asarray(self.variance)[row]

    def for_export(self, step: Any) -> Moments:
        """Returns the averages after `step` inner steps, or NaN if they are not known."""
        mean, variance = (
            jnp.where(self.updates == UNKNOWN, jnp.nan, moment) for moment in self.after(step)
        )
        return mean, variance

    def in_place_of(self, moments: Moments, step: Any) -> Moments:
        """Returns the averages in the shape and type of a task's `moments`.

        Until the averages have had an update, it returns those `moments` instead.
        """
        mean, variance = (
            jnp.where(
                self.updates > 0, running.reshape(measured.shape).astype(measured.dtype), measured
            )
            for running, measured in zip(self.after(step), moments, strict=True)
        )
        return mean, variance

    def updated(self, measured: Measurement, is_real: jax.Array) -> "Average":
        """Moves the averages toward a batch's statistics, which also have a row per inner step.

        They stay as they are unless `is_real`.
        """
        if measured.mean.shape[1:] != self.mean.shape[1:]:
            return self
        updates = jnp.maximum(self.updates, 0)
        kept = jnp.minimum(measured.momentum[0], updates / (updates + _WARM_UP))
        # The state may come from a learner with another number of inner steps.
        rows = jnp.minimum(jnp.arange(len(self.mean)), len(measured.mean) - 1)
        mean, variance = (
            jnp.where(is_real, kept * old + (1 - kept) * new[rows], old).astype(old.dtype)
            for old, new in zip(self[:2], measured[:2], strict=True)
        )
        return Average(mean, variance, jnp.where(is_real, updates + 1, self.updates))


class FirstAverages:
    """Collects the initial running averages of each batch norm layer that a pass calls.

    Its method `moments` serves as the pass's `Taps.moments`.
    """

    def __init__(self, measure: Callable[..., Moments], steps: int) -> None:
        self._measure, self._steps = measure, steps
        self._transforms = jax.extend.core.get_opaque_trace_state()
        self.averages: dict[str, Average] = {}

    def moments(
        self,
        name: str,
        values: jax.Array,
        axes: tuple[int, ...],
        mask: Any,
        averaging: Averaging | None = None,
    ) -> Moments:
        """Records a layer's initial averages, and returns the statistics of its `values`."""
        # Statistics cannot leave a transform inside the model, such as `scan` or `remat`.
        if self._transforms == jax.extend.core.get_opaque_trace_state():
            shape = tuple(np.delete(values.shape, axes).tolist())
            self.averages[name] = Average.first(self._steps, shape, averaging and averaging.first)
        return self._measure(name, values, axes, mask)


def by_layer(calls: Iterable[tuple[str, Measurement]]) -> dict[str, Measurement]:
    """Averages the measurements of each layer, which a pass may call several times."""
    grouped: dict[str, list[Measurement]] = {}
    for name, measured in calls:
        grouped.setdefault(name, []).append(jax.lax.stop_gradient(measured))
    return {
        name: jax.tree.map(lambda *values: jnp.asarray(sum(values) / len(values)), *group)
        for name, group in grouped.items()
    }


def updated_averages(
    averages: Mapping[str, Average] | None, measured: Mapping[str, Measurement], is_real: jax.Array
) -> Any:
    """Returns all layers' averages after an outer step.

    `is_real` says whether any task had support rows. If none had, nothing changes.
    """
    return averages and {
        name: average.updated(measured[name], is_real) if name in measured else average
        for name, average in averages.items()
    }
