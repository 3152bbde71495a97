"""The ensemble members of formats 1 and 2, which predict a value and an interval's two ends."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import scipy

from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.auto.dataset.labels import Target
from metadeconf.auto.predictors.base import dense_labels
from metadeconf.auto.predictors.boosting import SupportSummary
from metadeconf.auto.predictors.networks import Network
from metadeconf.auto.predictors.preparation import RatingReader, one_target_per_row, row_mean
from metadeconf.auto.predictors.trees import Trees
from metadeconf.base.codec import Stored
from metadeconf.gp.distributions import LEAST_CHANCE


class Prediction(NamedTuple):
    """Holds `values` `[tasks, rows, N]`, and any ends of their 95% intervals on a further axis."""

    values: np.ndarray
    bounds: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class EarlierPreparation(RatingReader):
    """Scales and centres the inputs and the standardised labels of episodes, for one member.

    Attributes:
        kept: The indices of the inputs to keep, or None for images.
        factors, centred: For each kept input, a factor, and 1 if the support set's mean is
            subtracted first.
        label_spreads, labels_centred: The same for each target, but the spread divides.
        ratings: For an ordered method, the standardised number that each class stands for.
        spare: How many inputs of zero are appended, to which `EarlierBoosted` adds its trees' mean.
    """

    kept: Any
    factors: Any
    centred: Any
    label_spreads: Any
    labels_centred: Any
    ratings: Any
    ways: int | None
    targets: list[int]
    spare: int

    def with_ratings(self, target: Target) -> "EarlierPreparation":
        ratings = None if self.ratings is None else target.scaled(np.array(target.values))[:, 0]
        return dataclasses.replace(self, ratings=ratings)

    def apply(self, episodes: Episodes) -> Episodes:
        return Episodes._make(self._prepared(rows, episodes.support) for rows in episodes)

    def restore(self, prediction: Prediction, unprepared: Episodes) -> Prediction:
        """Undoes the scaling and centring of the labels in a prediction."""
        if self.ways:
            return prediction
        shape = (*unprepared.query.x.shape[:2], len(self.targets))
        level, spreads = self._level(unprepared.support), self.label_spreads
        values = prediction.values.reshape(shape) * spreads + level
        if prediction.bounds is None:
            return Prediction(values)
        return Prediction(
            values, prediction.bounds.reshape(*shape, 2) * spreads[:, None] + level[..., None]
        )

    def _prepared(self, rows: Rows, support: Rows) -> Rows:
        if self.kept is not None:
            centre = self.centred * row_mean(support.x[..., self.kept], support.mask[..., None])
            factors = self.factors * (1 - self.centred * ~support.mask.any(1)[:, None, None])
            rows = rows._replace(x=(rows.x[..., self.kept] - centre) * factors)
        if self.ways:
            rows = rows._replace(
                y=np.minimum(rows.y, self.ways - 1), mask=rows.mask & (rows.y < self.ways)
            )
        else:
            y = (self._numbers(rows) - self._level(support)) / self.label_spreads
            rows = one_target_per_row(rows._replace(y=y))
        room = ((0, 0), (0, 0), (0, self.spare))
        return rows._replace(x=np.pad(rows.x, room)) if self.spare else rows

    def _numbers(self, rows: Rows) -> np.ndarray:
        return rows.y if self.ratings is None else self.ratings[rows.y][..., None]

    def _level(self, support: Rows) -> np.ndarray:
        """Returns what is subtracted from each task's labels: the support set's mean, or 0."""
        y = self._numbers(support)
        return self.labels_centred * row_mean(y, support.mask[..., None] & ~np.isnan(y))


@dataclasses.dataclass(frozen=True)
class EarlierBoosted(Stored):
    """Predicts with a task prior whose mean comes from boosted trees, through the spare inputs."""

    prior: Network
    trees: list[Trees]

    def __call__(self, episodes: Episodes, bounds: bool) -> Prediction:
        sides = []
        for rows in episodes:
            x = rows.x.copy()
            for mean in (trees(rows.x) for trees in self.trees):
                x[..., -mean.shape[-1] :] += mean
            sides.append(rows._replace(x=x))
        return _predicted(self.prior, Episodes._make(sides), bounds)


@dataclasses.dataclass(frozen=True)
class EarlierStacked(Stored):
    """Corrects a task prior's prediction with trees that read a summary of the support set.

    The correction is 0 without support rows, and fades if there are more than `shots`.
    """

    prior: Network
    trees: Trees
    shots: int
    summary: SupportSummary

    def __call__(self, episodes: Episodes, bounds: bool) -> Prediction:
        (values, ends), (support, query) = _predicted(self.prior, episodes, bounds), episodes
        ways, sizes = self.prior.architecture.ways, support.mask.sum(1)
        trust = ((sizes > 0) * self.shots / np.maximum(sizes, self.shots))[:, None, None]
        support = support._replace(y=dense_labels(support.y, ways))
        change = trust * self.trees(self.summary(support, query.x, values, not ways))
        if ways:
            logits = np.log(np.maximum(values, LEAST_CHANCE)) + change
            return Prediction(scipy.special.softmax(logits, axis=-1))
        return Prediction(values + change, None if ends is None else ends + change[..., None])


@dataclasses.dataclass(frozen=True)
class EarlierMember(Stored):
    """Holds one trained predictor, with the preparation of its episodes."""

    preparation: EarlierPreparation
    predictor: Any

    def __call__(self, episodes: Episodes, bounds: bool) -> Prediction:
        prediction = _predicted(self.predictor, self.preparation.apply(episodes), bounds)
        return self.preparation.restore(prediction, episodes)

    def with_ways(self, ways: int) -> "EarlierMember":
        preparation = dataclasses.replace(self.preparation, ways=ways)
        return EarlierMember(preparation, self.predictor.with_ways(ways))


def _predicted(predictor: Any, episodes: Episodes, bounds: bool) -> Prediction:
    """Runs a predictor of an earlier or the current kind. With `bounds`, it adds the intervals."""
    if callable(predictor):
        return predictor(episodes, bounds)
    if bounds:
        return Prediction(*predictor.run("intervals", episodes))
    return Prediction(predictor.predict(episodes).mean().reshape(*episodes.query.x.shape[:2], -1))
