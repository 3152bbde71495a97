"""What is predicted, and how it is scored.

Inside the library, targets are dense `[rows, N]` arrays: class labels become one-hot rows. A
method that mixes examples then mixes targets of either kind with the same arithmetic.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metadeconf.base.episodes import Rows, label_weights, masked_mean
from metadeconf.base.errors import ShapeError, require_choice, require_count

# The logit of a class that a task lacks. Any value serves whose softmax is exactly 0, but minus
# infinity would make the loss NaN.
RULED_OUT = -1e9


class Score(NamedTuple):
    """The loss of each row or label, and one metric over all of them."""

    losses: jax.Array
    metric: jax.Array


class Objective(abc.ABC):
    """The base of an objective: a loss and a metric for one task's scores and labels.

    A subclass needs only `loss`.

    Attributes:
        metric_name: What reports call the metric.
        higher_is_better: The direction of a subclass's own `metric`. Without it, `train` and the
            audit's verdict go by the loss.
        ways: The number of classes, if the labels are classes. They then reach `loss` and `metric`
            one-hot. Other labels may be any pytree, and reach them as they were given.
        outputs: The scores for each label, if there is not one for each class or target.
        calls_model: Whether `score` runs the model itself.
    """

    metric_name: str = "loss"
    higher_is_better: bool | None = None
    ways: int | None = None
    outputs: int | None = None
    calls_model: bool = False

    def __init_subclass__(cls) -> None:
        # A new metric must inherit neither the name nor the direction of the one that it replaces.
        if "metric" in vars(cls):
            cls.metric_name = vars(cls).get("metric_name", "metric")
            cls.higher_is_better = vars(cls).get("higher_is_better")

    @property
    def takes_any_labels(self) -> bool:
        """Tells whether labels may be any pytree, which the library then passes on unchanged."""
        return not self.ways

    @property
    def judged_by_loss(self) -> bool:
        """Tells whether models are compared by the loss, since the metric has no direction."""
        return self.higher_is_better is None

    def encode(self, y: Any) -> Any:
        """Returns the labels as `loss` and the methods get them."""
        return one_hot(y, self.ways) if self.ways else y

    @abc.abstractmethod
    def loss(self, scores: Any, targets: Any) -> jax.Array:
        """Returns a value for each row, or for each label."""

    def metric(self, scores: Any, targets: Any, mask: jax.Array) -> jax.Array:
        """Returns a value for each row or label, or one for all that `mask` marks or weighs."""
        return self.loss(scores, targets)

    def error(self, metric: Any) -> Any:
        """Turns the metric into an error, for which lower is better."""
        return -metric if self.higher_is_better else metric

    def average(self, members: jax.Array) -> jax.Array:
        """Returns the scores of the mean prediction of an ensemble `[rows, members, N]`."""
        if self.ways:
            return jax.nn.logmeanexp(jax.nn.log_softmax(members), axis=-2)
        return members.mean(-2)

    def score(self, scores: Any, rows: Rows, model: Callable[[Any], Any], key: Any) -> Score:
        """Returns the losses and the metric. `model` and `key` are for one that `calls_model`."""
        targets, weights = rows.y, label_weights(rows)
        if not self.takes_any_labels:
            check_scores(scores, targets.shape)
        if not self.takes_any_labels and weights.ndim == targets.ndim:  # Each target has a weight.
            losses = self.loss(scores[..., None], targets[..., None])
        else:
            losses = self.loss(scores, targets)
        losses = self.checked("loss", losses, scores, targets, weights)
        metric = jnp.asarray(self.metric(scores, targets, weights))
        if metric.ndim:
            metric = label_mean(self.checked("metric", metric, scores, targets, weights), weights)
        return Score(losses, metric)

    def checked(self, name: str, values: Any, scores: Any, targets: Any, weights: Any) -> jax.Array:
        """Returns a loss's or metric's `values` as floats, after checking their shape.

        Their leading axes must be those of `weights`, and must not come from broadcasting the
        scores against the targets.
        """
        values = jnp.asarray(values, jnp.result_type(values, 0.0))
        if values.shape[: weights.ndim] != weights.shape:
            raise ShapeError(
                f"The {name} has shape {list(values.shape)}; return a value for each entry of the "
                f"mask, {list(weights.shape)}, and leave the mean to the library."
            )
        shapes = [leaf.shape for leaf in jax.tree.leaves((scores, targets))]
        if shapes and all(shape[: values.ndim] != values.shape for shape in shapes):
            raise ShapeError(
                f"The {name} has shape {list(values.shape)}, for scores and labels of shapes "
                f"{list(map(list, shapes))}, so it has broadcast them; give them one shape."
            )
        return values


def among_classes(scores: Any, classes: jax.Array | None) -> Any:
    """Sets the logits of the classes that a task lacks so low that they get no probability."""
    return scores if classes is None else jnp.where(classes, scores, RULED_OUT)


def label_mean(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Returns the weighted mean of values, as a scalar. Values and weights are per row or label."""
    if weights.ndim > values.ndim:
        weights = weights.mean(tuple(range(values.ndim, weights.ndim)))
    mean = masked_mean(values, weights)
    return mean.mean() if mean.ndim else mean


def check_scores(scores: Any, shape: tuple[int, ...]) -> None:
    """Raises a `ShapeError` unless the scores are one array of this shape."""
    if getattr(scores, "shape", None) != shape:
        raise ShapeError(
            f"The scores have shape {jax.tree.map(lambda leaf: list(leaf.shape), scores)}; the "
            f"labels need {list(shape)}, with the classes or the targets last."
        )


def one_hot(labels: jax.Array, count: int) -> jax.Array:
    """Returns one-hot rows for class labels, and NaN for a label that is out of range.

    Under `jit` such a label cannot raise an error, and it must not pass unnoticed.
    """
    valid = (labels >= 0) & (labels < count)
    return jnp.where(valid[..., None], jax.nn.one_hot(labels, count), jnp.nan)


@dataclasses.dataclass(frozen=True)
class Regression(Objective):
    """The mean squared error, as both the loss and the metric."""

    metric_name = "mse"
    higher_is_better = False

    @property
    def takes_any_labels(self) -> bool:
        return False

    def encode(self, y: jax.Array) -> jax.Array:
        return y.astype(jnp.result_type(y, 0.0))

    def loss(self, scores: jax.Array, targets: jax.Array) -> jax.Array:
        return jnp.square(scores - targets).mean(-1)

    def metric(self, scores: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array:
        # Not through `loss`, since the metric must stay what its name says in a subclass too.
        squares = jnp.square(scores - targets)
        return label_mean(squares.mean(-1) if mask.ndim < squares.ndim else squares, mask)


@dataclasses.dataclass(frozen=True)
class CorrelatedRegression(Regression):
    """Regression whose metric is the squared Pearson correlation, averaged over the targets."""

    metric_name = "r2"
    higher_is_better = True

    def metric(self, scores: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array:
        weights = jnp.expand_dims(mask, range(mask.ndim, targets.ndim))
        columns = (
            jax.lax.collapse(array, 0, -1)
            for array in jnp.broadcast_arrays(scores, targets, weights)
        )
        return jnp.square(jax.vmap(pearson, 1)(*columns)).mean()

    def error(self, metric: Any) -> Any:
        return 1 - metric if self.higher_is_better else metric


def pearson(first: jax.Array, second: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns each column's correlation over the real rows, or 0 where either side is constant."""

    def deviations(values: jax.Array) -> jax.Array:
        # Subtracting one row first makes a constant column exactly 0, where a rounded mean may not.
        shifted = values - values[jnp.argmax(mask)] if len(values) else values
        return shifted - masked_mean(shifted, mask)

    first_centred, second_centred = deviations(first), deviations(second)
    spread = jnp.sqrt(masked_mean(first_centred**2, mask)) * jnp.sqrt(
        masked_mean(second_centred**2, mask)
    )
    return masked_mean(first_centred * second_centred, mask) / jnp.where(spread == 0, 1, spread)


@dataclasses.dataclass(frozen=True)
class Classification(Objective):
    """The softmax cross-entropy over `ways` classes, with accuracy as the metric."""

    ways: int = 2

    metric_name = "accuracy"
    higher_is_better = True

    def loss(self, scores: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy(scores, targets)

    def metric(self, scores: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array:
        correct = (jax.nn.one_hot(scores.argmax(-1), self.ways) * targets).sum(-1)
        # argmax would turn a diverged model into one that merely guesses.
        return label_mean(jnp.where(jnp.isfinite(scores).all(-1), correct, jnp.nan), mask)

    def error(self, metric: Any) -> Any:
        return 1 - metric if self.higher_is_better else metric


def regression(metric: str = "mse") -> Objective:
    """Lowers the mean squared error over rows and targets.

    Labels have the shape `[..., rows, targets]`.

    Args:
        metric: What evaluation reports: "mse", or "r2" for the squared Pearson correlation within
            each task, which is 0 where labels or predictions are constant.

    Returns:
        An `Objective`.

    Example:
        >>> import metadeconf as md
        >>> import jax.numpy as jnp
        >>> scores, targets = jnp.array([[1.0], [2.0]]), jnp.array([[1.0], [5.0]])
        >>> md.regression().loss(scores, targets).tolist()
        [0.0, 9.0]
    """
    objectives = {"mse": Regression(), "r2": CorrelatedRegression()}
    require_choice("metric", metric, objectives)
    return objectives[metric]


def classification(ways: int) -> Objective:
    """Lowers the cross-entropy, and reports the accuracy.

    Args:
        ways: The number of classes. Labels are integers from 0 to `ways - 1`.

    Returns:
        An `Objective`.

    Example:
        >>> import metadeconf as md
        >>> import jax.numpy as jnp
        >>> objective = md.classification(2)
        >>> logits, labels = jnp.array([[2.0, 0.0], [2.0, 0.0]]), jnp.array([0, 1])
        >>> objective.loss(logits, objective.encode(labels)).tolist()  # doctest: +NUMBER
        [0.127, 2.127]
    """
    require_count("ways", ways, least=2)
    return Classification(ways)
