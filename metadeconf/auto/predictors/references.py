"""Methods with no meta-learning, which a meta-learner must beat to be worth having.

Each is a first guess, the same for all tasks, and a correction that is fitted on the support set.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from metadeconf.auto.predictors import kernels
from metadeconf.auto.predictors.base import Prediction, Stage, as_chances, dense_labels
from metadeconf.auto.predictors.training_set import TrainingSet
from metadeconf.auto.predictors.trees import Trees, grow_trees, tree_rows
from metadeconf.base.episodes import Episodes, Rows

# A constant kernel of this weight gives the support set's mean, to seven digits.
_ALL_BUT_INFINITE = 1e7
_TUNING_ROWS, _MOST_TUNING_VALUES = 6000, 1_000_000
_TREE_PASSES, _MOST_TREE_ROWS, _MOST_ROUNDS = 2, 400_000, 300


@dataclasses.dataclass(frozen=True)
class Reference:
    """Predicts by a method that is no meta-learner.

    Attributes:
        prior: The first guess if there are no `trees`: the mean label, or each class's share.
        weights, bits, distance: The correction's kernels; see `kernels`.
    """

    prior: list[float]
    classes: bool
    weights: list[float]
    bits: int
    distance: float
    trees: Trees | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Reference":
        built: dict[str, Any] = {"trees": stored["trees"] and Trees(stored["trees"])}
        return cls(**stored | built)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"trees": self.trees and self.trees.text}

    def __call__(self, episodes: Episodes, bounds: bool = False) -> Prediction:
        correction = kernels.ridge_values(
            self.weights, episodes, self.bits, self.distance, self.residuals(episodes.support)
        )
        values = self._guess(episodes.query.x) + correction
        return Prediction(as_chances(values) if self.classes else values)

    def with_ways(self, ways: int) -> "Reference":
        """Returns a copy for tasks that bring their own classes, and more of them than in
        training."""
        return dataclasses.replace(self, prior=[1 / ways] * ways)

    def residuals(self, rows: Rows) -> np.ndarray:
        return dense_labels(rows.y, len(self.prior) * self.classes) - self._guess(rows.x)

    def _guess(self, x: Any) -> np.ndarray:
        return np.array(self.prior) if self.trees is None else self.trees(x, raw=False)


def fit_mean(training: TrainingSet) -> Stage:
    """Returns the support set's mean label, or its commonest class."""
    return Stage(_mean(training))


def fit_support(training: TrainingSet) -> Stage:
    """Returns a Gaussian process on the support set alone; with a Tanimoto kernel, for
    molecules."""
    return Stage(_corrected(_mean(training), training))


def fit_trees(training: TrainingSet) -> Stage:
    """Fits trees on most tasks, and tunes a Gaussian process on their residuals in the others."""
    most, others = training.split()
    queries = [
        some.episodes(min(_TREE_PASSES * some.rows, _MOST_TREE_ROWS)).query
        for some in (most, others)
    ]
    if not all(query.mask.any() for query in queries):  # Of several targets, one may be rare.
        return fit_support(training)
    rows, validation = (tree_rows(*query[:3]) for query in queries)
    trees, cut_short = grow_trees(training, rows, _MOST_ROUNDS, validation)
    guess = dataclasses.replace(_mean(training), trees=trees)
    return Stage(_corrected(guess, others), cut_short=cut_short)


def _mean(training: TrainingSet) -> Reference:
    tasks, ways = training.dataset.tasks, training.preparation.ways
    prior = [0.0]
    if ways and training.dataset.task_column:
        prior = dense_labels(tasks.labels[tasks.rows_in(training.among)], ways).mean(0).tolist()
    elif ways:
        prior = [1 / ways] * ways
    return Reference(prior, bool(ways), [_ALL_BUT_INFINITE], training.dataset.schema.bits, 1)


def _corrected(guess: Reference, training: TrainingSet) -> Reference:
    episodes = training.episodes(_TUNING_ROWS)
    shots, queries = (rows.x.shape[1] for rows in episodes)
    count = max(_MOST_TUNING_VALUES // (shots * (shots + queries)), 1)
    episodes = jax.tree.map(lambda leaf: leaf[:count], episodes)
    distance = kernels.typical_distance(episodes, guess.bits)
    kinds = kernels.grams(episodes, guess.bits, distance)
    support, query = map(guess.residuals, episodes)
    weights = kernels.tuned_weights(kinds, support, query, episodes.query.mask)
    return dataclasses.replace(guess, weights=weights, distance=distance)
