"""R2D2, which fits the head by ridge regression."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.base.closed_form import ClosedForm
from metadeconf.base.contexts import Layout
from metadeconf.base.episodes import Rows, label_weights
from metadeconf.base.errors import require_number
from metadeconf.base.head import Head, HeadContext
from metadeconf.base.parts import Backbone
from metadeconf.base.weight_names import HEAD, Named
from metadeconf.gp.linear_algebra import solve_symmetric

# The logits' scale before training, a rule of thumb. Fits of one-hot labels lie in about [0, 1],
# which would give almost uniform probabilities.
_FIRST_LOGIT_SCALE = 10
# Keeps the square root's derivative finite at a row weight of 0, and is too small to change a fit.
_ALMOST_ZERO = 1e-20


class RidgeHead(Head):
    """A linear head whose weights are one matrix, with the bias as its last row."""

    def apply(self, weights: Any, features: jax.Array, context: HeadContext) -> jax.Array:
        return (_with_ones(features) @ weights)[:, None]

    def as_linear(self, weights: Any) -> dict[str, jax.Array]:
        return {"kernel": weights[:-1], "bias": weights[-1]}


@dataclasses.dataclass(frozen=True)
class Ridge(ClosedForm):
    """The backbone that `ridge` builds: it solves for the head, and meta-learns the penalty."""

    penalty: float

    head = RidgeHead()
    fits_targets = True

    def init(self, key: jax.Array, layout: Layout) -> Any:
        initial = {"log_penalty": self.penalty}
        if layout.objective.ways:
            initial["log_scale"] = _FIRST_LOGIT_SCALE
        return {name: jnp.array(math.log(value), layout.dtype) for name, value in initial.items()}

    def solve(self, params: Any, features: jax.Array, support: Rows) -> Named:
        counts = label_weights(support).astype(features.dtype)
        share = counts / jnp.where(counts.any(), counts.sum(), 1)
        roots = jnp.sqrt(share + _ALMOST_ZERO)
        x, y = (roots[:, None] * array for array in (_with_ones(features), support.y))
        ridge = jnp.exp(params["log_penalty"]) * jnp.eye(min(x.shape), dtype=x.dtype)
        if len(x) <= x.shape[1]:  # Both forms give the same weights; solve the smaller one.
            weights = x.T @ solve_symmetric(x @ x.T + ridge, y)
        else:
            weights = solve_symmetric(x.T @ x + ridge, x.T @ y)
        return {HEAD: jnp.exp(params.get("log_scale", 0.0)) * weights}


def ridge(penalty: float = 1.0) -> Backbone:
    """Fits the head to the support set by ridge regression, on one-hot labels for classes.

    Its paper starts the penalty at 50, and also learns an offset for the logits. Before adaptation,
    it answers from an empty support set, which gives a constant.

    Args:
        penalty: The first λ, in mean squared error + λ‖W‖². It is meta-learned, and so is a scale
            for class logits.

    Returns:
        A backbone, for the `backbone` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> x = np.array([[[-1.0], [0.0], [1.0]]])
        >>> rows = md.Rows(x, 2 * x + 1)  # One task, on the line y = 2x + 1.
        >>> learner = md.learner(md.models.mlp(()), md.regression(), backbone=md.ridge(1e-4))
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        >>> head = md.weights(learner, adapted, "head")
        >>> round(head["kernel"].item(), 2), round(head["bias"].item(), 2)
        (2.0, 1.0)

    References:
        Bertinetto, Henriques, Torr and Vedaldi, "Meta-learning with differentiable closed-form
        solvers", ICLR 2019.
    """
    require_number("The ridge penalty", penalty, positive=True)
    return Ridge(float(penalty))


def _with_ones(features: jax.Array) -> jax.Array:
    """Appends a column of ones, whose weight is the bias."""
    return jnp.pad(features, ((0, 0), (0, 1)), constant_values=1)
