"""A reference that reads no support set: boosted trees on all tasks' rows together.

It is what one ordinary model gives, and it often does best for a task that has no labels yet.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.predictors.base import Predictor, Stage, distribution_around
from metadeconf.auto.predictors.trees import Trees, grow_trees, tree_rows
from metadeconf.gp.distributions import Predictive
from metadeconf.gp.likelihoods import Likelihood

if TYPE_CHECKING:
    from metadeconf.auto.predictors.training_set import TrainingSet


# The boosting rounds after which a stage is scored, LightGBM's settings, and a limit on the numbers
# in memory. All are rules of thumb.
_ROUNDS = (20, 40, 80, 160, 320, 640)
_OPTIONS = {"learning_rate": 0.08, "num_leaves": 4, "feature_fraction": 0.6}
_MOST_VALUES = 5_000_000


@dataclasses.dataclass(frozen=True)
class Pooled(Predictor):
    """Predicts each query from its inputs alone, by boosted trees.

    Attributes:
        offset, scale: A label's mean is `offset + scale * output`, for the trees' output.
        variance: The variance of the residuals, on the latent scale.
    """

    trees: Trees
    likelihood: Likelihood
    offset: float
    scale: float
    variance: float

    def predict(self, episodes: Episodes) -> Predictive:
        means = self.offset + self.scale * self.trees(episodes.query.x, raw=False)
        distribution = distribution_around(np.zeros_like(means), self.variance)
        return dataclasses.replace(distribution, likelihood=self.likelihood).with_mean(
            means[..., 0]
        )


def train_pooled(training: TrainingSet, done: Sequence[Stage]) -> Iterator[Stage]:
    """Yields the stages of a `Pooled` that follow those that are `done`.

    The trees lower the likelihood's deviance, with each task weighing the same.
    """
    likelihood = training.preparation.likelihood
    assert likelihood
    if len(done) == len(_ROUNDS):
        return
    rows, owners = training.whole_tasks(_MOST_VALUES)
    latent = rows.y[rows.mask]
    y, power = likelihood.inverse(rows.y), likelihood.variance_power
    offset = 0.0 if power else float(y[rows.mask].mean())
    scale = float(np.abs(y[rows.mask] - offset).mean()) or 1.0
    # A long task comes in several pieces, which `tree_rows` would each count as a task.
    factors = rows.mask.sum(1, keepdims=True) / np.bincount(owners[rows.mask])[owners[:, :1]]
    data = tree_rows(rows.x, rows._replace(y=(y - offset) / scale), factors=factors)
    # A leaf holds the rows of more than one task, so that no task is memorized.
    leaf = int(np.clip(1.5 * len(latent) / training.among.sum(), 20, len(latent) / 20 + 20))
    options = _OPTIONS | _objective(power) | {"min_data_in_leaf": leaf}
    trees, cut_short = grow_trees(training, data, _ROUNDS[-1], **options)
    for rounds in _ROUNDS[len(done) :]:
        first = trees.first(rounds)
        fitted = likelihood.link(offset + scale * first(rows.x, raw=False))[rows.mask]
        variance = float(np.square(latent - fitted).mean() + 1e-6)
        yield Stage(Pooled(first, likelihood, offset, scale, variance), rounds, cut_short)


def _objective(power: float) -> dict[str, Any]:
    """Returns LightGBM's loss for labels whose variance grows as this `power` of their mean."""
    if power < 1:
        return {"objective": "l2"}
    return {"objective": "tweedie", "tweedie_variance_power": min(power, 1.99)}
