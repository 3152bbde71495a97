"""Methods with no meta-learning, which a meta-learner must beat to be worth having.

Each is a first guess, the same for all tasks, and a correction that is fitted on the support set.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.auto.predictors.base import Predictor, Stage, around, dense_labels, from_regression
from metadeconf.auto.predictors.kernels import SupportKernel
from metadeconf.auto.predictors.preparation import one_target
from metadeconf.auto.predictors.trees import Trees, grow_trees, tree_rows
from metadeconf.gp.distributions import Distribution

if TYPE_CHECKING:
    from metadeconf.auto.predictors.training_set import TrainingSet


# A constant kernel of this weight gives the support set's mean, to seven digits.
_ALL_BUT_INFINITE = 1e7
_TUNING_ROWS, _MOST_TUNING_VALUES = 6000, 1_000_000
_TREE_PASSES, _MOST_TREE_ROWS, _MOST_ROUNDS = 2, 400_000, 300


@dataclasses.dataclass(frozen=True)
class Reference(Predictor):
    """Predicts by a method that is no meta-learner.

    Attributes:
        prior: The first guess if there are no `trees`: the mean label, or each class's share.
        kernel: That of the correction.
    """

    prior: list[float]
    classes: bool
    kernel: SupportKernel
    trees: Trees | None = None

    def predict(self, episodes: Episodes) -> Distribution:
        correction = self.kernel(episodes, self.residuals(episodes.support))
        return from_regression(self._guess(episodes.query.x) + correction, self.classes)

    def with_ways(self, ways: int) -> Reference:
        return dataclasses.replace(self, prior=[1 / ways] * ways)

    def residuals(self, rows: Rows) -> np.ndarray:
        return dense_labels(rows.y, len(self.prior) * self.classes) - self._guess(rows.x)

    def _guess(self, x: Any) -> np.ndarray:
        return np.array(self.prior) if self.trees is None else self.trees(x, raw=False)


@dataclasses.dataclass(frozen=True)
class Separate(Predictor):
    """Holds a predictor for each of several targets, which share nothing."""

    predictors: list[Predictor]

    def predict(self, episodes: Episodes) -> Distribution:
        values = [
            predictor.predict(one_target(episodes, target, len(self.predictors))).mean()
            for target, predictor in enumerate(self.predictors)
        ]
        return around(np.stack(values, axis=2).reshape(*episodes.query.x.shape[:2], 1))


def train_reference(
    fit: Callable[[TrainingSet], Stage], training: TrainingSet, done: Sequence[Stage]
) -> Iterator[Stage]:
    """Yields the only stage. With several targets, `fit` is called for each."""
    if done:
        return
    if training.preparation.targets == 1:
        yield fit(training)
        return
    each = map(training.of_target, range(training.preparation.targets))
    stages = [(fit if own.among.any() else fit_mean)(own) for own in each]
    whole = Separate([stage.predictor for stage in stages])
    yield Stage(whole, cut_short=any(stage.cut_short for stage in stages))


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
    rows, validation = (tree_rows(query.x, query) for query in queries)
    trees, cut_short = grow_trees(training, rows, _MOST_ROUNDS, validation)
    guess = dataclasses.replace(_mean(training), trees=trees)
    return Stage(_corrected(guess, others), cut_short=cut_short)


def _mean(training: TrainingSet) -> Reference:
    tasks, ways = training.dataset.tasks, training.preparation.ways
    prior = [0.0]
    if ways and training.dataset.task_column:
        prior = dense_labels(tasks.answers.y[tasks.rows_in(training.among)], ways).mean(0).tolist()
    elif ways:
        prior = [1 / ways] * ways
    return Reference(
        prior, bool(ways), SupportKernel([_ALL_BUT_INFINITE], training.dataset.schema.bits)
    )


def _corrected(guess: Reference, training: TrainingSet) -> Reference:
    episodes = training.episodes(_TUNING_ROWS)
    shots, queries = (rows.x.shape[1] for rows in episodes)
    count = max(_MOST_TUNING_VALUES // (shots * (shots + queries)), 1)
    episodes = episodes.for_tasks(slice(count))
    kernel = guess.kernel.tuned(episodes, *map(guess.residuals, episodes))
    return dataclasses.replace(guess, kernel=kernel)
