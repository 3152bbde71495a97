"""What is predicted, and how it is scored.

Inside the library, targets are dense `[rows, N]` arrays: class labels become one-hot rows. A
method that mixes examples then mixes targets of either kind with the same arithmetic.
"""

import dataclasses
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp
import optax

from metadeconf.errors import InputError, require_count


class Objective(Protocol):
    """A loss and a metric. Both map `[rows, N]` scores and dense targets to a value per row."""

    metric_name: ClassVar[str]

    @property
    def ways(self) -> int | None:
        """The number of classes, or None where the labels are numbers."""

    def encode(self, y: jax.Array) -> jax.Array: ...

    def loss(self, scores: jax.Array, targets: jax.Array) -> jax.Array: ...

    def metric(self, scores: jax.Array, targets: jax.Array) -> jax.Array: ...

    def error(self, metric: float) -> float:
        """The metric as an error, for which 0 is perfect."""

    def distribution(self, scores: jax.Array) -> jax.Array: ...

    def average(self, members: jax.Array) -> jax.Array:
        """The scores of the mean prediction of an ensemble `[rows, members, N]`."""


def one_hot(labels: jax.Array, count: int) -> jax.Array:
    """Labels out of range give NaN: under `jit` they cannot raise, and must not pass unseen."""
    valid = (labels >= 0) & (labels < count)
    return jnp.where(valid[..., None], jax.nn.one_hot(labels, count), jnp.nan)


@dataclasses.dataclass(frozen=True)
class Regression:
    metric_name: ClassVar[str] = "mse"

    @property
    def ways(self) -> None:
        return None

    def encode(self, y: jax.Array) -> jax.Array:
        return y.astype(jnp.result_type(y, 0.0))

    def loss(self, scores: jax.Array, targets: jax.Array) -> jax.Array:
        return jnp.square(scores - targets).mean(-1)

    def metric(self, scores: jax.Array, targets: jax.Array) -> jax.Array:
        return self.loss(scores, targets)

    def error(self, metric: float) -> float:
        return metric

    def distribution(self, scores: jax.Array) -> jax.Array:
        raise InputError("This regression learner gives point predictions only; use predict.")

    def average(self, members: jax.Array) -> jax.Array:
        return members.mean(-2)


@dataclasses.dataclass(frozen=True)
class Classification:
    ways: int
    metric_name: ClassVar[str] = "accuracy"

    def encode(self, y: jax.Array) -> jax.Array:
        return one_hot(y, self.ways)

    def loss(self, scores: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy(scores, targets)

    def metric(self, scores: jax.Array, targets: jax.Array) -> jax.Array:
        correct = (jax.nn.one_hot(scores.argmax(-1), self.ways) * targets).sum(-1)
        # argmax would turn a diverged model into one that merely guesses.
        return jnp.where(jnp.isfinite(scores).all(-1), correct, jnp.nan)

    def error(self, metric: float) -> float:
        return 1 - metric

    def distribution(self, scores: jax.Array) -> jax.Array:
        return jax.nn.softmax(scores)

    def average(self, members: jax.Array) -> jax.Array:
        return jax.nn.logmeanexp(jax.nn.log_softmax(members), axis=-2)


def regression() -> Objective:
    """Mean squared error over rows and targets. Labels have the shape `[..., rows, targets]`."""
    return Regression()


def classification(ways: int) -> Objective:
    """Cross-entropy, scored by accuracy. Labels are integers from 0 to `ways - 1`."""
    require_count("ways", ways, least=2)
    return Classification(ways)
