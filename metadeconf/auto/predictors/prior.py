"""A trained task prior, which NumPy serves."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import scipy

from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.auto.predictors.base import Predictor, dense_labels
from metadeconf.auto.predictors.ensembles import MANY_SUPPORT_ROWS
from metadeconf.base.errors import InputError
from metadeconf.gp.distributions import Categorical, Distribution
from metadeconf.gp.prior import Conditioned, Prior


class Surprise(NamedTuple):
    """Says how many standard deviations from the expected each support label `[tasks, rows]` lies,
    and each task as a whole `[tasks]`."""

    labels: np.ndarray
    tasks: np.ndarray


@dataclasses.dataclass(frozen=True)
class ServedPrior(Predictor):
    """Holds a task prior and its network.

    Attributes:
        layers: The network's dense layers, each a `kernel` and a `bias`. SiLU follows each.
        many_rows: Beyond this many support rows, one sweep is enough, and each is slow.
    """

    prior: Prior
    params: dict[str, Any]
    layers: list[dict[str, np.ndarray]]
    ways: int | None
    many_rows: int = MANY_SUPPORT_ROWS

    @property
    def visible(self) -> int:
        """Tells how many inputs come before those that the network does not see."""
        return len(self.layers[0]["kernel"])

    def predict(self, episodes: Episodes) -> Distribution:
        prior, known = self._conditioned(episodes.support)
        asked = (self.params, known, *self._features_and_inputs(episodes.query.x))
        if self.ways:
            return Categorical(np.exp(prior.class_log_probabilities(*asked)).sum(1))
        return prior.predictive(*asked)

    def surprise(self, support: Rows) -> Surprise:
        known = self._conditioned(support)[1]
        mean = (np.exp(known.log_weights)[..., None] * known.surprise).sum(1)
        return Surprise(mean[:, :-1], mean[:, -1])

    def with_ways(self, ways: int) -> Predictor:
        raise InputError(too_many_classes("task_prior", ways, self.ways))

    def _conditioned(self, support: Rows) -> tuple[Prior, Conditioned]:
        prior, (features, x) = self.prior, self._features_and_inputs(support.x)
        if support.sides is not None and not prior.bound:  # Training had no bounds.
            prior = dataclasses.replace(prior, bound=(x.shape[-1],))
            x = np.concatenate([x, support.sides], axis=-1)
        if support.mask.sum(1).max() > self.many_rows:
            prior = dataclasses.replace(
                prior, propagation=dataclasses.replace(prior.propagation, sweeps=1)
            )
        y = dense_labels(support.y, self.ways)
        return prior, prior.condition(self.params, features, x, y, support.shares)

    def _features_and_inputs(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = x.astype(float)
        features = x[..., : self.visible]
        for layer in self.layers:
            features = features @ layer["kernel"] + layer["bias"]
            features *= scipy.special.expit(features)
        return features, x


def too_many_classes(method: str, ways: int, fitted: int | None) -> str:
    return (
        f"The support set has {ways} classes, and {method} was fitted for {fitted}; fit with "
        f"--ways={ways}, or with --method=protonet."
    )
