"""Shields a blend from support sets that only the task prior has a model of."""

import dataclasses

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.predictors.base import Predictor
from metadeconf.auto.predictors.preparation import Prepared
from metadeconf.auto.predictors.prior import ServedPrior
from metadeconf.base.codec import Stored
from metadeconf.gp.distributions import Distribution


@dataclasses.dataclass(frozen=True)
class Guard(Stored):
    """Finds wild labels and strange tasks.

    Attributes:
        judge: One task prior.
        wild, strange: How many standard deviations from the expected a label, or a task as a whole,
            may lie.
    """

    judge: Prepared
    wild: float = 6.0
    strange: float = 4.5

    def doubts(self, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """Marks the wild support labels `[tasks, rows, targets]`, and the strange tasks."""
        prior, prepared = self._prepared(Episodes(episodes.support, episodes.support))
        labels, tasks = prior.surprise(prepared.support)
        return labels.reshape(episodes.support.y.shape) > self.wild, tasks > self.strange

    def covariance(self, task: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """Returns the judge's `Prior.covariance` for the queries of a single task."""
        prior, prepared = self._prepared(task)
        covariance, noise = prior.covariance(prepared)
        return covariance[0], noise[0]

    def _prepared(self, episodes: Episodes) -> tuple[ServedPrior, Episodes]:
        assert isinstance(self.judge.predictor, ServedPrior)
        filled = Episodes._make(rows._replace(x=np.nan_to_num(rows.x)) for rows in episodes)
        return self.judge.predictor, self.judge.preparation.apply(filled)


@dataclasses.dataclass(frozen=True)
class Guarded(Predictor):
    """Hides wild labels from the `predictor`, and leaves some tasks to the `prior` alone.

    Those are the strange tasks, and those with a bound among their labels, unless the predictor
    `takes_bounds`.
    """

    predictor: Predictor
    prior: Predictor
    guard: Guard
    takes_bounds: bool

    def predict(self, episodes: Episodes) -> Distribution:
        support, (wild, alone) = episodes.support, self.guard.doubts(episodes)
        if support.sides is not None and not self.takes_bounds:
            alone |= ((support.sides != 0).any(-1) & support.mask).any(1)
        y = np.where(wild, np.nan, support.y)
        trusted = support._replace(y=y, mask=support.mask & ~np.isnan(y).all(-1))
        made = self.predictor.predict(episodes._replace(support=trusted))
        if not alone.any():
            return made
        others = made.for_tasks(~alone)
        own = self.prior.predict(episodes.for_tasks(alone))
        return made.joined([others, own]).for_tasks(np.argsort(np.argsort(alone, kind="stable")))
