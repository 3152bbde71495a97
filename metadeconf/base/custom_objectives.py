"""Objectives that wrap a user's loss and metric functions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from metadeconf.base.episodes import Rows, label_weights
from metadeconf.base.errors import require, require_count
from metadeconf.base.objectives import Objective, Score, label_mean


@dataclasses.dataclass(frozen=True)
class FunctionObjective(Objective):
    """An objective whose loss and metric are functions of `(scores, targets)`; see `objective`."""

    loss_function: Callable[..., Any]
    metric_function: Callable[..., Any] | None
    metric_name: str = "loss"
    higher_is_better: bool | None = None
    ways: int | None = None
    outputs: int | None = None

    def __post_init__(self) -> None:
        functions = (self.loss_function, self.metric_function or self.loss_function)
        require(all(map(callable, functions)), "The loss and the metric must be functions.")
        require(
            self.metric_function or self.higher_is_better is None,
            "higher_is_better describes a metric, and a loss is always lowered; leave it out.",
        )
        for name, least in (("ways", 2), ("outputs", 1)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), least)
        require(not (self.ways and self.outputs), "There is an output for each way; give one.")

    def loss(self, scores: Any, targets: Any) -> jax.Array:
        return self.loss_function(scores, targets)

    def metric(self, scores: Any, targets: Any, mask: jax.Array) -> jax.Array:
        values = (self.metric_function or self.loss_function)(scores, targets)
        return self.checked("metric", values, scores, targets, mask)


@dataclasses.dataclass(frozen=True)
class ModelObjective(FunctionObjective):
    """An objective whose functions take `(model, rows, key)`; see `model_objective`."""

    calls_model = True

    def score(self, scores: Any, rows: Rows, model: Callable[[Any], Any], key: Any) -> Score:
        weights = label_weights(rows)

        def values(name: str, function: Callable[..., Any]) -> jax.Array:
            return self.checked(name, function(model, rows, key), None, None, weights)

        losses = values("loss", self.loss_function)
        metrics = values("metric", self.metric_function) if self.metric_function else losses
        return Score(losses, label_mean(metrics, weights))


def objective(
    loss: Callable[[Any, Any], Any],
    metric: Callable[[Any, Any], Any] | None = None,
    name: str | None = None,
    *,
    higher_is_better: bool | None = None,
    ways: int | None = None,
    outputs: int | None = None,
) -> Objective:
    """Makes an objective of any loss. The library leaves out padding, and averages.

    Args:
        loss: `loss(scores, y)` gets one task's rows, and gives a value for each row or each label.
            `y` is as you gave it, and may be any pytree.
        metric: What is reported, in the same form; the loss by default.
        name: What reports call that; "loss" or "metric" by default.
        higher_is_better: The metric's direction. Without it, `train` and the audit's verdict go by
            the loss.
        ways: The number of classes, if the labels are classes. The functions then get one-hot
            labels, and the methods for classes apply.
        outputs: How many scores the library's head gives for a label, if not one for each target.

    Returns:
        An `Objective`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np, optax
        >>> rows = md.Rows(np.zeros((4, 5, 3)), np.full((4, 5, 1), 3.0))
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> objective = md.objective(optax.huber_loss, name="huber")
        >>> learner = md.learner(md.models.mlp(()), objective, inner=md.InnerLoop(steps=0))
        >>> state = md.init(learner, key, episodes)
        >>> float(md.meta_loss(learner, state, key, episodes))  # It predicts 0 for labels of 3.
        2.5
    """
    name = name or ("metric" if metric else "loss")
    return FunctionObjective(loss, metric, name, higher_is_better, ways, outputs)


def model_objective(
    loss: Callable[[Callable[[Any], Any], Rows, jax.Array], Any],
    metric: Callable[[Callable[[Any], Any], Rows, jax.Array], Any] | None = None,
    name: str | None = None,
    *,
    higher_is_better: bool | None = None,
    ways: int | None = None,
    outputs: int | None = None,
) -> Objective:
    """Makes an objective of a loss that runs the model itself.

    Physics-informed, self-supervised and policy-gradient losses are of this kind.

    Args:
        loss: `loss(model, rows, key)` gives a value for each of one task's `rows`, so that the
            library can leave out padding. `model(x)` gives the scores of any inputs that are like
            `rows.x`, and can be differentiated in them. Batch norm takes `x` to be padded as `rows`
            is if it has as many rows; `model(x, mask)` says otherwise. `rows.y` may hold whatever
            describes the task, or be None. A class that the task lacks has a logit of -1e9.
        metric, name, higher_is_better, ways, outputs: As in `objective`.

    Returns:
        An `Objective`, for a learner or for its `InnerLoop`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> def slope_error(model, rows, key):  # It asks for a slope of 2, and reads no labels.
        ...     return (model(rows.x + 1) - model(rows.x) - 2) ** 2
        >>> inner = md.InnerLoop(1, 0.5, objective=md.model_objective(slope_error))
        >>> learner = md.learner(md.models.mlp(()), md.regression(), inner=inner)
        >>> rows = md.Rows(np.ones((4, 5, 1)), np.ones((4, 5, 1)))
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], None))
        >>> round(md.weights(learner, adapted, "head")["kernel"].item(), 2)
        2.0
    """
    name = name or ("metric" if metric else "loss")
    return ModelObjective(loss, metric, name, higher_is_better, ways, outputs)
