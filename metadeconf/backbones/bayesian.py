"""What the closed-form backbones that give a predictive distribution have in common."""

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

FIRST_LOG_NOISE = math.log(0.25)


class BayesianHead(Head):
    @abc.abstractmethod
    def predictive(self, weights: Any, features: jax.Array, context: HeadContext) -> Gaussians: ...

    def apply(self, weights: Any, features: jax.Array, context: HeadContext) -> jax.Array:
        return self.predictive(weights, features, context).mean()[:, None]


@dataclasses.dataclass(frozen=True)
class Bayesian(ClosedForm):
    """The squared error alone would leave the variances free, so the likelihood joins the loss."""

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
        *places, targets = rows.y.shape
        densities = output.predictive.log_density(rows.y.reshape(-1, targets)).reshape(places)
        return -self.likelihood_weight * densities / targets


def precisions(support: Rows) -> jax.Array | float:
    """A row's weight divides its noise, so a weight of 2 counts as the row twice."""
    return 1.0 if support.weights is None else jnp.where(support.weights > 0, support.weights, 1.0)
