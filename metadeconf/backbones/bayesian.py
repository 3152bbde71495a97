"""Base classes for the closed-form backbones that give a predictive distribution."""

import abc
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.base.closed_form import ClosedForm
from metadeconf.base.contexts import Output, Pass
from metadeconf.base.episodes import Rows
from metadeconf.base.errors import require, require_number
from metadeconf.base.head import Head, HeadContext
from metadeconf.base.learner import Learner
from metadeconf.base.predictive import Gaussians

# The noise variance before training, as a rule of thumb: a quarter of a standardised label's.
FIRST_LOG_NOISE = math.log(0.25)


class BayesianHead(Head):
    """A head that gives a predictive distribution, and predicts its mean."""

    @abc.abstractmethod
    def predictive(self, weights: Any, features: jax.Array, context: HeadContext) -> Gaussians:
        """Returns the distribution of each row's label, as a mixture of Gaussians."""

    def apply(self, weights: Any, features: jax.Array, context: HeadContext) -> jax.Array:
        return self.predictive(weights, features, context).mean()[:, None]


@dataclasses.dataclass(frozen=True)
class Bayesian(ClosedForm):
    """A closed-form backbone that adds the labels' negative log-likelihood to the loss.

    The squared error alone would leave the predictive variances untrained.
    """

    likelihood_weight: float

    fits_targets = True

    def __post_init__(self) -> None:
        require_number("likelihood_weight", self.likelihood_weight)

    def check(self, learner: Learner) -> None:
        require(
            not learner.objective.ways,
            f"{self.name} models numbers, not classes; use ridge or protonet.",
        )

    def row_loss(self, params: Any, output: Output, rows: Rows, context: Pass) -> jax.Array:
        assert output.predictive is not None
        require(
            rows.weights is None or rows.weights.ndim < rows.y.ndim,
            f"{self.name} models a row's targets together, so the mask cannot mark single ones.",
        )
        *shape, targets = rows.y.shape
        log_probs = output.predictive.log_density(rows.y.reshape(-1, targets)).reshape(shape)
        return -self.likelihood_weight * log_probs / targets


def precisions(support: Rows) -> jax.Array | float:
    """Returns the factor by which each support row's weight multiplies its noise precision.

    A weight of 2 thus counts as the row twice. Padding gets 1, so that dividing by it is safe.
    """
    return 1.0 if support.weights is None else jnp.where(support.weights > 0, support.weights, 1.0)
