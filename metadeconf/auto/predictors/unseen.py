"""Wrappers for inputs that training never showed: empty cells, and dates of another period."""

import dataclasses

import numpy as np
import scipy

from metadeconf.auto.dataset.batches import tasks_at_once
from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.auto.predictors.base import Predictor
from metadeconf.base.codec import Stored
from metadeconf.gp.distributions import Distribution
from metadeconf.gp.likelihoods.base import LEAST_PROBABILITY, Labels


@dataclasses.dataclass(frozen=True)
class Spread(Stored):
    """The distribution of one column in training, from which its empty cells are imputed.

    Attributes:
        start: The index of the column's first input.
        draws: Its inputs `[draws, width]` at evenly spaced quantiles, in a random order.
        share: The share of its variance that lies between tasks.
        one_hot: Whether it holds categories. An empty cell is then all zeros, and otherwise NaN.
        learned: Whether the model already handles its empty cells, so that they need no imputation.
    """

    name: str
    start: int
    draws: np.ndarray
    share: float
    one_hot: bool
    learned: bool

    @property
    def places(self) -> slice:
        return slice(self.start, self.start + self.draws.shape[1])

    def gaps(self, x: np.ndarray) -> np.ndarray:
        """Marks the rows `[tasks, rows]` in which this column is empty."""
        inputs = x[..., self.places]
        return np.asarray(~inputs.any(-1)) if self.one_hot else np.isnan(inputs[..., 0])

    def filled(self, episodes: Episodes) -> np.ndarray:
        """Returns values to impute, `[draws, tasks, 1, width]`.

        They are the draws, pulled toward each task's support mean as far as `share` warrants.
        """
        x, mask = episodes.support.x, episodes.support.mask
        counts = mask.sum(1)[:, None, None]
        support_mean = mask[:, None] @ np.nan_to_num(x[..., self.places]) / np.maximum(counts, 1)
        overall_mean, share = self.draws.mean(0), self.share * (counts > 0)
        return (
            overall_mean
            + share * (support_mean - overall_mean)
            + np.sqrt(1 - share) * (self.draws - overall_mean)[:, None, None]
        )


@dataclasses.dataclass(frozen=True)
class Imputed(Predictor):
    """Wraps a predictor with multiple imputation of the queries' empty cells.

    It averages the predictions for several plausible values, so an empty cell widens the interval.
    """

    predictor: Predictor
    spreads: list[Spread]

    def predict(self, episodes: Episodes) -> Distribution:
        support, query = (rows._replace(x=np.nan_to_num(rows.x)) for rows in episodes)
        gaps = [
            (spread, gap[..., None], spread.filled(episodes))
            for spread in self.spreads
            if not spread.learned and (gap := spread.gaps(episodes.query.x) & query.mask).any()
        ]
        if not gaps:
            return self.predictor.predict(Episodes(support, query))
        tasks, draws = len(query.x), len(self.spreads[0].draws)
        distributions: list[Distribution] = []
        # A small batch is mostly overhead, so one call takes copies of it for several draws.
        at_once = max(tasks_at_once(episodes, query.x.shape[-1]) // tasks, 1)
        for chosen in np.split(np.arange(draws), range(at_once, draws, at_once)):
            x = np.repeat(query.x[None], len(chosen), axis=0)
            for spread, gap, values in gaps:
                x[..., spread.places] = np.where(gap, values[chosen], x[..., spread.places])
            copies = Episodes(support, query).for_tasks(np.tile(np.arange(tasks), len(chosen)))
            filled = copies.query._replace(x=np.concatenate(x))
            together = self.predictor.predict(Episodes(copies.support, filled))
            distributions += map(together.for_tasks, np.arange(len(filled.x)).reshape(-1, tasks))
        return distributions[0].pooled(distributions)

    def with_ways(self, ways: int) -> "Imputed":
        return Imputed(self.predictor.with_ways(ways), self.spreads)


@dataclasses.dataclass(frozen=True)
class Period(Stored):
    """The range of dates that one time column had in training.

    Attributes:
        place: The index of the time's input. The next input is the time since the task's origin.
        earliest, latest: The extremes of that input in training.
        origin: The origin of a typical task.
        within: The factor that converts the time since the origin to the units of the time's input.
    """

    place: int
    earliest: float
    latest: float
    origin: float
    within: float

    def shifts(self, episodes: Episodes) -> np.ndarray:
        """Returns the shift in time `[tasks, 1]` that gives each task the typical origin.

        It is 0 for a task whose support set lies within the period.
        """
        times, since = np.moveaxis(episodes.support.x[..., self.place : self.place + 2], -1, 0)
        margin = 1e-4 * (self.latest - self.earliest)
        outside = (times < self.earliest - margin) | (times > self.latest + margin)
        first = np.arange(len(times)), episodes.support.mask.argmax(1)
        origins = (times - since * self.within)[first]
        return ((outside & episodes.support.mask).any(1) * (self.origin - origins))[:, None]


@dataclasses.dataclass(frozen=True)
class InPeriod(Predictor):
    """Wraps a predictor, and averages two hypotheses for a task dated outside the training period.

    Either the calendar's trends go on, or the task is like one from within the period, and is moved
    there with its time spans intact. The weights follow from how well each half of the support set
    predicts the other under each hypothesis. A query without support rows gets the period's nearest
    date.

    Attributes:
        odds: The prior odds that the trends go on. They are low, since no training task shows it.
    """

    predictor: Predictor
    periods: list[Period]
    odds: float = 0.1

    def predict(self, episodes: Episodes) -> Distribution:
        query = episodes.query._replace(x=episodes.query.x.copy())
        no_support = ~episodes.support.mask.any(1)
        shifts = np.zeros_like(query.x[:, :1])
        for period in self.periods:
            place = period.place
            shifts[..., place] = period.shifts(episodes)
            query.x[no_support, :, place] = query.x[no_support, :, place].clip(
                period.earliest, period.latest
            )
        unmoved = Episodes(episodes.support, query)
        moved = Episodes._make(rows._replace(x=rows.x + shifts) for rows in unmoved)
        distribution = self.predictor.predict(moved)
        if not shifts.any():
            return distribution
        evidence = self._log_evidence(unmoved.support) - self._log_evidence(moved.support)
        share = scipy.special.expit(evidence + np.log(self.odds))[:, None]
        return distribution.mixture(
            [distribution, self.predictor.predict(unmoved)], [1 - share, share]
        )

    def _log_evidence(self, support: Rows) -> np.ndarray:
        """Returns the log probability of each task's labels, each half given the other."""
        mask, (values, sides) = support.mask, support.labels
        early, total = 2 * mask.cumsum(1) <= mask.sum(1, keepdims=True), np.zeros(len(mask))
        for half in (early, ~early):
            given = support._replace(mask=mask & half)
            distribution = self.predictor.predict(Episodes(given, support))
            log_probs = distribution.log_prob(Labels(np.nan_to_num(values), sides))
            scored = (mask & ~half).repeat(values.shape[1] // mask.shape[1], 1) & ~np.isnan(values)
            total += np.maximum(log_probs, np.log(LEAST_PROBABILITY)).sum(1, where=scored)
        return total
