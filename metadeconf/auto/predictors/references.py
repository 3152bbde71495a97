"""The references: baselines without meta-learning, which a meta-learner must beat.

Each is a first guess, the same for all tasks, and a correction that is fitted on the support set.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.auto.predictors.base import (
    Predictor,
    Stage,
    dense_labels,
    distribution_around,
    from_regression,
)
from metadeconf.auto.predictors.kernels import SupportKernel
from metadeconf.auto.predictors.preparation import one_target
from metadeconf.auto.predictors.trees import Trees, grow_trees, tree_rows
from metadeconf.gp.distributions import Distribution

if TYPE_CHECKING:
    from metadeconf.auto.predictors.training_set import TrainingSet


# A constant kernel of this weight gives the support set's mean, to seven digits.
_ALL_BUT_INFINITE = 1e7
# The kernel is tuned on about this many query rows, and at most this many values of each term.
_TUNING_ROWS, _MOST_TUNING_VALUES = 6000, 1_000_000
# The trees train on this many times as many query rows as the tasks have rows, within limits on the
# rows and the rounds. These and the two above are rules of thumb that bound the time.
_TREE_PASSES, _MOST_TREE_ROWS, _MOST_ROUNDS = 2, 400_000, 300


@dataclasses.dataclass(frozen=True)
class Reference(Predictor):
    """Predicts a first guess, plus a Gaussian process on the support set's residuals from it.

    Attributes:
        prior: The first guess if there are no `trees`: the mean label, or each class's share.
        classes: Whether the labels are classes, which are regressed on as one-hot rows.
        kernel: The Gaussian process.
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
        """Returns the rows' labels less the first guess."""
        return dense_labels(rows.y, len(self.prior) * self.classes) - self._guess(rows.x)

    def _guess(self, x: Any) -> np.ndarray:
        return np.array(self.prior) if self.trees is None else self.trees(x, raw=False)


@dataclasses.dataclass(frozen=True)
class Separate(Predictor):
    """Predicts each of several targets with an independent predictor."""

    predictors: list[Predictor]

    def predict(self, episodes: Episodes) -> Distribution:
        values = [
            predictor.predict(one_target(episodes, target, len(self.predictors))).mean()
            for target, predictor in enumerate(self.predictors)
        ]
        return distribution_around(np.stack(values, axis=2).reshape(*episodes.query.x.shape[:2], 1))


def train_reference(
    fit: Callable[[TrainingSet], Stage], training: TrainingSet, done: Sequence[Stage]
) -> Iterator[Stage]:
    """Yields a reference's only stage, from `fit`. Several targets are each fitted separately."""
    if done:
        return
    if training.preparation.targets == 1:
        yield fit(training)
        return
    by_target = map(training.of_target, range(training.preparation.targets))
    stages = [(fit if single.among.any() else fit_mean)(single) for single in by_target]
    separate = Separate([stage.predictor for stage in stages])
    yield Stage(separate, cut_short=any(stage.cut_short for stage in stages))


def fit_mean(training: TrainingSet) -> Stage:
    """Fits the reference that predicts the support set's mean label, or its class frequencies."""
    return Stage(_mean_reference(training))


def fit_support(training: TrainingSet) -> Stage:
    """Fits the reference that is a Gaussian process on the support set alone."""
    return Stage(_with_tuned_kernel(_mean_reference(training), training))


def fit_trees(training: TrainingSet) -> Stage:
    """Fits trees on most tasks, and tunes a Gaussian process on their residuals in the others."""
    most, others = training.split()
    queries = [
        part.episodes(min(_TREE_PASSES * part.rows, _MOST_TREE_ROWS)).query
        for part in (most, others)
    ]
    if not all(query.mask.any() for query in queries):  # Of several targets, one may be rare.
        return fit_support(training)
    rows, validation = (tree_rows(query.x, query) for query in queries)
    trees, cut_short = grow_trees(training, rows, _MOST_ROUNDS, validation)
    guess = dataclasses.replace(_mean_reference(training), trees=trees)
    return Stage(_with_tuned_kernel(guess, others), cut_short=cut_short)


def _mean_reference(training: TrainingSet) -> Reference:
    """Returns a reference with a constant guess, whose correction is the support set's mean."""
    tasks, ways = training.dataset.tasks, training.preparation.ways
    prior = [0.0]
    if ways and training.dataset.task_column:
        prior = dense_labels(tasks.answers.y[tasks.rows_in(training.among)], ways).mean(0).tolist()
    elif ways:
        prior = [1 / ways] * ways
    return Reference(
        prior, bool(ways), SupportKernel([_ALL_BUT_INFINITE], training.dataset.schema.bits)
    )


def _with_tuned_kernel(guess: Reference, training: TrainingSet) -> Reference:
    """Returns `guess` with its kernel tuned on its residuals in the training tasks."""
    episodes = training.episodes(_TUNING_ROWS)
    shots, queries = (rows.x.shape[1] for rows in episodes)
    count = max(_MOST_TUNING_VALUES // (shots * (shots + queries)), 1)
    episodes = episodes.for_tasks(slice(count))
    kernel = guess.kernel.tuned(episodes, *map(guess.residuals, episodes))
    return dataclasses.replace(guess, kernel=kernel)
