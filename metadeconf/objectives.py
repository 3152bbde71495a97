"""What is predicted, and how it is scored.

Inside the library, targets are dense `[rows, N]` arrays: class labels become one-hot rows. A
method that mixes examples then mixes targets of either kind with the same arithmetic.
"""

import dataclasses
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp
import optax

from metadeconf.episodes import masked_mean
from metadeconf.errors import require_choice, require_count


class Objective(Protocol):
    """A loss and a metric. Both take `[rows, N]` scores and dense targets.

    The loss has a value per row, and the metric one value for a task's real rows.
    """

    metric_name: ClassVar[str]

    @property
    def ways(self) -> int | None:
        """The number of classes, or None where the labels are numbers."""

    def encode(self, y: jax.Array) -> jax.Array: ...

    def loss(self, scores: jax.Array, targets: jax.Array) -> jax.Array: ...

    def metric(self, scores: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array: ...

    def error(self, metric: float) -> float:
        """The metric as an error, for which 0 is perfect."""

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

    def metric(self, scores: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array:
        return masked_mean(self.loss(scores, targets), mask)

    def error(self, metric: float) -> float:
        return metric

    def average(self, members: jax.Array) -> jax.Array:
        return members.mean(-2)


@dataclasses.dataclass(frozen=True)
class CorrelatedRegression(Regression):
    metric_name: ClassVar[str] = "r2"

    def metric(self, scores: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array:
        return jnp.square(pearson(scores, targets, mask)).mean()

    def error(self, metric: float) -> float:
        return 1 - metric


def pearson(first: jax.Array, second: jax.Array, mask: jax.Array) -> jax.Array:
    """Each column's correlation over the real rows, or 0 where either side is constant."""

    def deviations(values: jax.Array) -> jax.Array:
        # Taking one row away first makes a constant column exactly 0, which its mean may not.
        shifted = values - values[jnp.argmax(mask)] if len(values) else values
        return shifted - masked_mean(shifted, mask)

    one, other = deviations(first), deviations(second)
    spread = jnp.sqrt(masked_mean(one**2, mask)) * jnp.sqrt(masked_mean(other**2, mask))
    return masked_mean(one * other, mask) / jnp.where(spread == 0, 1, spread)


@dataclasses.dataclass(frozen=True)
class Classification:
    ways: int
    metric_name: ClassVar[str] = "accuracy"

    def encode(self, y: jax.Array) -> jax.Array:
        return one_hot(y, self.ways)

    def loss(self, scores: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy(scores, targets)

    def metric(self, scores: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array:
        correct = (jax.nn.one_hot(scores.argmax(-1), self.ways) * targets).sum(-1)
        # argmax would turn a diverged model into one that merely guesses.
        return masked_mean(jnp.where(jnp.isfinite(scores).all(-1), correct, jnp.nan), mask)

    def error(self, metric: float) -> float:
        return 1 - metric

    def average(self, members: jax.Array) -> jax.Array:
        return jax.nn.logmeanexp(jax.nn.log_softmax(members), axis=-2)


def regression(metric: str = "mse") -> Objective:
    """Mean squared error over rows and targets. Labels have the shape `[..., rows, targets]`.

    Args:
        metric: What evaluation reports: "mse", or "r2" for the squared Pearson correlation within
            each task, which is 0 where labels or predictions are constant.
    """
    objectives = {"mse": Regression(), "r2": CorrelatedRegression()}
    require_choice("metric", metric, objectives)
    return objectives[metric]


def classification(ways: int) -> Objective:
    """Cross-entropy, scored by accuracy. Labels are integers from 0 to `ways - 1`."""
    require_count("ways", ways, least=2)
    return Classification(ways)
