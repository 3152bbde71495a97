"""Hides outlying support labels from a blend, since only the task prior copes with them."""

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
    """Detects wild support labels, which are outliers in their task, and strange tasks.

    A task is strange if its labels as a whole are unlike those of training, say on another scale.

    Attributes:
        judge: The task prior whose expectations the labels are compared with.
        wild, strange: The thresholds for a label and for a task, in standard deviations.
    """

    judge: Prepared
    wild: float = 6.0
    strange: float = 4.5

    def outliers(self, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """Returns masks of the wild support labels `[tasks, rows, targets]` and strange tasks."""
        prior, prepared = self._prepared(Episodes(episodes.support, episodes.support))
        labels, tasks = prior.surprise(prepared.support)
        return labels.reshape(episodes.support.y.shape) > self.wild, tasks > self.strange

    def covariance(self, task: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """Returns the judge's `Prior.covariance` for the queries of a single task."""
        prior, prepared = self._prepared(task)
        covariance, noise = prior.covariance(prepared)
        return covariance[0], noise[0]

    def _prepared(self, episodes: Episodes) -> tuple[ServedPrior, Episodes]:
        """Returns the judge's prior, and the episodes as that prior reads them."""
        assert isinstance(self.judge.predictor, ServedPrior)
        filled = Episodes._make(rows._replace(x=np.nan_to_num(rows.x)) for rows in episodes)
        return self.judge.predictor, self.judge.preparation.apply(filled)


@dataclasses.dataclass(frozen=True)
class Guarded(Predictor):
    """Wraps a predictor: hides wild support labels from it, and gives some tasks to the `prior`.

    The prior alone predicts the strange tasks. Unless the predictor `takes_bounds`, the prior also
    predicts tasks with a censored support label, which is only a bound.
    """

    predictor: Predictor
    prior: Predictor
    guard: Guard
    takes_bounds: bool

    def predict(self, episodes: Episodes) -> Distribution:
        support, (wild, prior_only) = episodes.support, self.guard.outliers(episodes)
        if support.sides is not None and not self.takes_bounds:
            prior_only |= ((support.sides != 0).any(-1) & support.mask).any(1)
        y = np.where(wild, np.nan, support.y)
        trusted = support._replace(y=y, mask=support.mask & ~np.isnan(y).all(-1))
        distribution = self.predictor.predict(episodes._replace(support=trusted))
        if not prior_only.any():
            return distribution
        from_predictor = distribution.for_tasks(~prior_only)
        from_prior = self.prior.predict(episodes.for_tasks(prior_only))
        return distribution.joined([from_predictor, from_prior]).for_tasks(
            np.argsort(np.argsort(prior_only, kind="stable"))
        )
