"""Predicts with a trained mixture of linear heads in NumPy, so that serving it needs no JAX."""

import dataclasses
from typing import Any

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.predictors.base import Predictor, distribution_around
from metadeconf.gp import linear_heads
from metadeconf.gp.distributions import Distribution


@dataclasses.dataclass(frozen=True)
class ServedMixture(Predictor):
    """A mixture of Bayesian linear regressions on a network's features, as `md.mixture` trains it.

    Attributes:
        params: The backbone's parameters, which `gp.linear_heads` reads.
        layers: The network's dense layers, each a `kernel` and a `bias`. ReLU follows each.
    """

    params: dict[str, Any]
    layers: list[dict[str, np.ndarray]]

    def predict(self, episodes: Episodes) -> Distribution:
        support, (support_x, query_x) = (
            episodes.support,
            (self._features(rows.x) for rows in episodes),
        )
        y = np.where(support.mask[..., None], support.y, 0)
        posterior = linear_heads.condition(self.params, support_x, y, support.shares)
        log_weights, means, variances = linear_heads.predictive(self.params, posterior, query_x)
        weights = np.exp(log_weights)[..., None, None]
        mean = (weights * means).sum(1)
        spread = np.square(means - mean[:, None]) + variances[..., None]
        return distribution_around(mean, (weights * spread).sum(1))

    def _features(self, x: np.ndarray) -> np.ndarray:
        for layer in self.layers:
            x = np.maximum(np.asarray(x, float) @ layer["kernel"] + layer["bias"], 0)
        return x
