"""A meta-learner as a predictor. It imports JAX when it first predicts."""

import dataclasses
from typing import Any

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.predictors.architecture import Architecture
from metadeconf.auto.predictors.base import Predictor, distribution_around
from metadeconf.auto.predictors.prior import too_many_classes
from metadeconf.base.errors import require
from metadeconf.gp.distributions import Categorical, Distribution


@dataclasses.dataclass(frozen=True)
class Network(Predictor):
    """A predictor that runs a trained `md.Learner` with JAX.

    Attributes:
        signature: The arguments of `Signature.plain`, which describe the rows that it was built
            for.
        weights: A state's parameters and constants, by name.
    """

    architecture: Architecture
    signature: list[Any]
    weights: dict[str, np.ndarray]

    def predict(self, episodes: Episodes) -> Distribution:
        if self.architecture.ways:
            return Categorical(self.run("probabilities", episodes)[0].astype(float))
        return distribution_around(*self.run("moments", episodes))

    def run(self, measure: str, episodes: Episodes) -> list[np.ndarray]:
        """Adapts to each task, and returns a `measure` of its queries; see `network_runs.run`."""
        from metadeconf.auto.predictors.network_runs import run  # Slow to import.

        return run(self.architecture, self.signature, self.weights, measure, episodes)

    def with_ways(self, ways: int) -> "Network":
        from metadeconf.auto.predictors.learners import learner_of  # Slow to import.
        from metadeconf.base.closed_form import ClosedForm

        backbone = learner_of(self.architecture).backbone
        require(
            isinstance(backbone, ClosedForm) and backbone.name != "task_prior",
            too_many_classes(backbone.name, ways, self.architecture.ways),
        )
        return dataclasses.replace(
            self, architecture=dataclasses.replace(self.architecture, ways=ways)
        )
