"""Wraps the blends of formats 1 and 2 as a `Predictor`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import scipy

from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.model.migrations.members import EarlierMember, Prediction
from metadeconf.auto.predictors.base import END_LEVELS, Predictor
from metadeconf.auto.predictors.calibration import ClassCalibration
from metadeconf.auto.predictors.ensembles import with_more_ways
from metadeconf.base.codec import Stored
from metadeconf.base.errors import InputError
from metadeconf.gp.distributions import Categorical, Distribution

# Beyond 256 support rows, these formats use only an ensemble's first member and a blend's first two
# methods. The tiny weight keeps the sum of the remaining weights above 0.
_MANY_SUPPORT_ROWS, _LEADERS, _TINY_WEIGHT = 256, 2, 1e-9
_REFUSAL = "This fit is from an earlier release, which stored no distribution; fit it again."


@dataclasses.dataclass(frozen=True)
class Ends(Distribution):
    """Stands in for a distribution, where only a value and its 95% interval are known.

    Attributes:
        values: The predictions `[tasks, labels]`.
        sides: The signed distances to their intervals' ends `[tasks, labels, 2]`, or NaN.
    """

    values: np.ndarray
    sides: np.ndarray

    def mean(self) -> np.ndarray:
        return self.values

    def quantile(self, level: float) -> np.ndarray:
        if level not in END_LEVELS or np.isnan(self.sides).all():
            raise InputError(_REFUSAL)
        return self.values + self.sides[..., END_LEVELS.index(level)]

    def log_prob(self, labels: Any) -> np.ndarray:
        raise InputError(_REFUSAL)

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        stacked = cls.combined(parts, np.stack)
        between = scipy.special.ndtri(END_LEVELS[1]) ** 2 * stacked.values.var(0)[..., None]
        sides = np.sqrt(np.square(stacked.sides).mean(0) + between) * [-1, 1]
        return cls(stacked.values.mean(0), sides)


@dataclasses.dataclass(frozen=True)
class OrderedLogit(Stored):
    """Maps a predicted rating to the classes' probabilities. `ranks` has each class's place."""

    ranks: list[int]
    cuts: list[float]
    steepness: float

    def __call__(self, values: np.ndarray) -> np.ndarray:
        below = scipy.special.expit(self.steepness * (np.sort(self.cuts) - values))
        return np.diff(below, prepend=0, append=1)[..., self.ranks]


@dataclasses.dataclass(frozen=True)
class EarlierEnsemble(Stored):
    """Averages the members of one method, and calibrates the probabilities of classes."""

    members: list[EarlierMember]
    logit: OrderedLogit | None
    calibration: ClassCalibration | None

    def __call__(self, episodes: Episodes, bounds: bool) -> Prediction:
        predictions = [
            member(episodes, bounds)
            for member in self.members[: 1 if _has_many(episodes) else None]
        ]
        values = np.mean([prediction.values for prediction in predictions], axis=0)
        if self.calibration:
            chances = Categorical(self.logit(values) if self.logit else values)
            return Prediction(self.calibration(chances, episodes).mean())
        ends = [prediction.bounds for prediction in predictions if prediction.bounds is not None]
        return Prediction(values, np.mean(ends, axis=0) if ends else None)

    def with_ways(self, ways: int) -> "EarlierEnsemble":
        return dataclasses.replace(
            self, members=[member.with_ways(ways) for member in self.members]
        )


@dataclasses.dataclass(frozen=True)
class EarlierBlend(Stored):
    """Averages ensembles with `weights` `[ensembles, targets]`.

    The intervals are those of the ensemble at `interval_source`, times each target's `widening`.
    """

    ensembles: list[EarlierEnsemble]
    weights: list[list[float]]
    interval_source: int | None
    widening: list[float]

    def __call__(self, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """Returns the values, and the distances to their intervals' ends or NaN."""
        source, weights = self.interval_source, np.array(self.weights)
        if _has_many(episodes):
            weights = (weights + _TINY_WEIGHT) * (np.arange(len(weights)) < _LEADERS)[:, None]
            weights /= weights.sum(0)
        places = [place for place, weight in enumerate(weights) if weight.any() or place == source]
        predictions = {place: self.ensembles[place](episodes, place == source) for place in places}
        values = np.sum([weights[place] * predictions[place].values for place in places], axis=0)
        if source is None:
            return values, np.full((*values.shape, 2), np.nan)
        sides = np.clip(
            predictions[source].bounds - predictions[source].values[..., None],
            [-np.inf, 0],
            [0, np.inf],
        )
        return values, np.array(self.widening)[:, None] * sides


@dataclasses.dataclass(frozen=True)
class Reach(Stored):
    """Widens intervals for inputs outside their training range, by `slope` times the distance.

    `tamed` marks the inputs that are compressed logarithmically beyond `linear_reach`. That is
    undone before the distance is taken.
    """

    inputs: list[int]
    lowest: list[float]
    highest: list[float]
    tamed: list[bool]
    linear_reach: float = 5.0
    slope: float = 1.5

    def widening(self, x: np.ndarray) -> np.ndarray:
        if not self.inputs:
            return np.zeros(x.shape[:2])
        values = x[..., self.inputs].astype(float)
        beyond = np.maximum(np.abs(values) - self.linear_reach, 0) * self.tamed
        values += np.sign(values) * (np.expm1(beyond) - beyond)
        excess = values - np.clip(values, self.lowest, self.highest)
        return self.slope * np.linalg.norm(excess, axis=-1)


@dataclasses.dataclass(frozen=True)
class EarlierModel(Predictor):
    """Predicts as a fit of format 1 or 2 did.

    Attributes:
        undated: A blend that reads no dates. It takes over gradually outside the training period,
            and fully at a distance of `outside` times the period's length.
        periods: For each time column, its input, its earliest and latest value, and the latest
            start of a task.
        scales: Each numeric target's center and spread, or None for classes.
    """

    blend: EarlierBlend
    undated: EarlierBlend | None
    reach: Reach
    periods: list[list[Any]]
    scales: list[list[float]] | None
    outside: float = 0.1

    def predict(self, episodes: Episodes) -> Distribution:
        center, spread = np.array(self.scales or [[0, 1]]).T
        episodes = Episodes._make(
            rows._replace(
                x=np.nan_to_num(rows.x),
                y=((rows.y - center) / spread).astype(np.float32) if self.scales else rows.y,
            )
            for rows in episodes
        )
        (values, sides), share = self.blend(episodes), self._undated_share(episodes)[..., None]
        if self.undated and share[episodes.query.mask].any():
            other_values, other_sides = self.undated(episodes)
            values = (1 - share) * values + share * other_values
            sides = (1 - share[..., None]) * sides + share[..., None] * other_sides
        if not self.scales:
            return Categorical(values)
        sides = np.hypot(sides, self.reach.widening(episodes.query.x)[..., None, None]) * [-1, 1]
        values, sides = values * spread + center, sides * spread[:, None]
        return Ends(values.reshape(len(values), -1), sides.reshape(len(values), -1, 2))

    def with_ways(self, ways: int) -> "EarlierModel":
        kept = with_more_ways(self.blend.ensembles, ways)
        weights = np.array(self.blend.weights)[list(kept)] + _TINY_WEIGHT
        blend = EarlierBlend(list(kept.values()), (weights / weights.sum()).tolist(), None, [1.0])
        return dataclasses.replace(self, blend=blend)

    def _undated_share(self, episodes: Episodes) -> np.ndarray:
        """Returns the weight of the `undated` blend for each query row, from 0 to 1."""
        shares, mask = np.zeros(episodes.query.mask.shape), episodes.support.mask
        for place, earliest, latest, latest_start in self.periods:
            support, query = (rows.x[..., place] for rows in episodes)
            first = np.where(mask, support, np.inf).min(1, keepdims=True)
            last = np.where(mask, support, -np.inf).max(1, keepdims=True)
            beyond = np.maximum(
                earliest - np.minimum(query, first), np.maximum(query, last) - latest
            )
            beyond = np.maximum(beyond, np.minimum(first, last) - latest_start) - 1e-4
            shares = np.maximum(shares, beyond / (latest - earliest))
        return np.minimum(shares / self.outside, 1)


def _has_many(episodes: Episodes) -> bool:
    """Tells whether any task has so many support rows that only part of the blend is run."""
    return episodes.support.mask.sum(1).max() > _MANY_SUPPORT_ROWS
