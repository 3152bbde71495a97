"""Methods with no meta-learning, which a meta-learner must beat to be worth having.

Each is a first guess, the same for all tasks, and a correction that is fitted on the support set.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.predictors import kernels
from metadeconf.auto.predictors.base import Prediction
from metadeconf.auto.predictors.preparation import Preparation
from metadeconf.auto.predictors.trees import grow_trees, parse_trees
from metadeconf.episodes import Episodes, Rows

# A constant kernel of this weight gives the support set's mean, to seven digits.
_ALL_BUT_INFINITE = 1e7
_LEAST_CHANCE = 1e-6
_MOST_TUNING_VALUES = 5_000_000
_TREE_PASSES, _MOST_TREE_EPISODES = 3, 20_000


@dataclasses.dataclass(frozen=True)
class Reference:
    """
    Attributes:
        prior: The first guess if there are no `trees`: the mean label, or each class's share.
        weights, bits, distance: The correction's kernels; see `kernels`.
        cut_short: Whether the trees were still growing when their time ran out.
    """

    prior: list[float]
    classes: bool
    weights: list[float]
    bits: int
    distance: float
    trees: Any = None
    cut_short: bool = False

    @classmethod
    def load(cls, folder: Path, stored: dict[str, Any]) -> "Reference":
        text = stored["trees"]
        return cls(**stored | {"trees": text and parse_trees(text)})

    def save(self, folder: Path) -> dict[str, Any]:
        return vars(self) | {"trees": self.trees and self.trees.model_to_string()}

    def __call__(self, episodes: Episodes) -> Prediction:
        kinds = kernels.grams(episodes, self.bits, self.distance)
        correction = kernels.ridge_fit(self.weights, kinds, self.residuals(episodes.support))
        values = self._guess(episodes.query.x) + correction
        if self.classes:
            values = np.maximum(values, _LEAST_CHANCE)
            values /= values.sum(-1, keepdims=True)
        return Prediction(values)

    def with_ways(self, ways: int) -> "Reference":
        return dataclasses.replace(self, prior=[1 / ways] * ways)

    def residuals(self, rows: Rows) -> np.ndarray:
        y = np.asarray(rows.y)
        return (np.eye(len(self.prior))[y] if self.classes else y) - self._guess(rows.x)

    def _guess(self, x: Any) -> np.ndarray:
        if self.trees is None:
            return np.array(self.prior)
        return self.trees.predict(np.asarray(x).reshape(-1, x.shape[-1])).reshape(*x.shape[:2], -1)


def _mean(dataset: Dataset, preparation: Preparation, seconds: float) -> Reference:
    """The support set's mean label, or its commonest class."""
    ways, query = dataset.tasks.target.ways, dataset.trials["train"].episodes.query
    prior = np.bincount(query.y[query.mask], minlength=ways) / query.mask.sum() if ways else [0]
    return Reference(
        list(map(float, prior)), bool(ways), [_ALL_BUT_INFINITE], dataset.schema.bits, 1
    )


def _support(dataset: Dataset, preparation: Preparation, seconds: float) -> Reference:
    """A Gaussian process on the support set alone; with a Tanimoto kernel, for molecules."""
    return _corrected(_mean(dataset, preparation, seconds), dataset, preparation)


def _trees(dataset: Dataset, preparation: Preparation, seconds: float) -> Reference:
    """Trees pooled over all training tasks, and that process on what they leave."""
    queries = dataset.trials["train"].episodes.query.mask.sum(1).mean()
    count = min(
        int(_TREE_PASSES * dataset.tasks.rows_in("train").sum() / queries), _MOST_TREE_EPISODES
    )
    drawn = dataset.tasks.sampler("train").sample(jax.random.key(dataset.seed), count)
    training = map(preparation.apply, dataset.batches(jax.device_get(drawn)))
    ways = dataset.tasks.target.ways
    trees, cut_short = grow_trees(training, _validation(dataset, preparation), ways, seconds)
    guess = dataclasses.replace(
        _mean(dataset, preparation, seconds), trees=trees, cut_short=cut_short
    )
    return _corrected(guess, dataset, preparation)


def _validation(dataset: Dataset, preparation: Preparation) -> Iterator[Episodes]:
    batches = dataset.batches(dataset.trials["validation"].episodes)
    return (jax.device_get(preparation.apply(batch)) for batch in batches)


def _corrected(guess: Reference, dataset: Dataset, preparation: Preparation) -> Reference:
    batches = _validation(dataset, preparation)
    first = next(batches)
    distance, parts = kernels.typical_distance(first, guess.bits), []
    for batch in itertools.chain([first], batches):
        kinds = kernels.grams(batch, guess.bits, distance).swapaxes(0, 1)
        parts.append((kinds, *map(guess.residuals, batch), batch.query.mask))
        if len(parts) * kinds.size > _MOST_TUNING_VALUES:
            break
    kinds, *rest = map(np.concatenate, zip(*parts, strict=True))
    weights = kernels.tuned_weights(np.ascontiguousarray(kinds.swapaxes(0, 1)), *rest)
    return dataclasses.replace(guess, weights=weights, distance=distance)


REFERENCES: dict[str, Callable[[Dataset, Preparation, float], Reference]] = {
    "mean": _mean,
    "support": _support,
    "trees": _trees,
}
