"""Compares feature vectors with class means, for tasks that bring their own classes.

`nearest` takes the features as they are. `metric` first applies a map that the training classes
give in closed form. It whitens what varies within a class, as in Hatch et al.,
"Within-class covariance normalization for SVM-based speaker recognition", 2006. Then it damps the
directions in which the rows hardly vary at all, since those are mostly noise.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from metadeconf.auto.dataset.episodes import Answers, Episodes
from metadeconf.auto.predictors.base import Predictor, Stage, dense_labels
from metadeconf.gp.distributions import Categorical, Distribution

if TYPE_CHECKING:
    from metadeconf.auto.dataset.loading import Dataset
    from metadeconf.auto.predictors.training_set import TrainingSet


MOST_INPUTS = 4096
# Each stage's ridge on the variances within classes, and its damping. Both are multiples of a mean
# variance. The first stage stays near the features as they are, and the last suits a few columns.
_STAGES = ((8, 0.5), (2.5, 1.5), (1, 2), (0.02, 0.1))
_MOST_VALUES = 20_000_000


@dataclasses.dataclass(frozen=True)
class Prototypes(Predictor):
    """Without a `transform`, it is the nearest class mean of unit-length features.

    `sharpness` multiplies the scores. Calibration fits the real factor, so it only has to be near.
    """

    ways: int
    center: np.ndarray | None = None
    transform: np.ndarray | None = None
    sharpness: float = 10.0

    def with_ways(self, ways: int) -> Prototypes:
        return dataclasses.replace(self, ways=ways)

    def predict(self, episodes: Episodes) -> Distribution:
        known, asked = (self._mapped(rows.x) for rows in episodes)
        members = dense_labels(episodes.support.y, self.ways) * episodes.support.mask[..., None]
        sizes = members.sum(1)[..., None]
        means = (members.mT @ known / np.maximum(sizes, 1)).astype(asked.dtype)
        means = means if self.transform is None else _unit(means)
        scores = asked @ means.mT - np.square(means).sum(-1)[:, None] / 2
        chances = np.exp(self.sharpness * scores, dtype=float) * (sizes.mT > 0) + 1e-30
        return Categorical(chances / chances.sum(-1, keepdims=True))

    def _mapped(self, x: np.ndarray) -> np.ndarray:
        return _unit(x if self.transform is None else (x - self.center) @ self.transform)


def suits(dataset: Dataset) -> bool:
    schema = dataset.schema
    return not (dataset.task_column or schema.image_size) and schema.row_shape[0] <= MOST_INPUTS


def train_nearest(training: TrainingSet, done: Sequence[Stage]) -> Iterator[Stage]:
    if not done:
        yield Stage(Prototypes(training.preparation.ways or 0))


def train_metric(training: TrainingSet, done: Sequence[Stage]) -> Iterator[Stage]:
    x, classes = _training_rows(training)
    means = np.stack([x[classes == one].mean(0) for one in range(classes.max() + 1)])
    center = means.mean(0)
    within, total = (some.T @ some for some in (x - means[classes], x - center))
    variances, axes = _spectrum(within)
    for count, (ridge, damping) in list(enumerate(_STAGES, start=1))[len(done) :]:
        whitening = axes / np.sqrt(variances + ridge)
        sizes, directions = _spectrum(whitening.T @ total @ whitening)
        transform = whitening @ directions * np.sqrt(sizes / (sizes + damping))
        parts = (some.astype(np.float32) for some in (center, transform))
        yield Stage(Prototypes(training.preparation.ways or 0, *parts), count)


def _training_rows(training: TrainingSet) -> tuple[np.ndarray, np.ndarray]:
    """Returns the prepared rows, or as many as fit in memory, and their classes from 0."""
    dataset, random = training.dataset, np.random.default_rng(training.seed)
    rows = random.permutation(np.flatnonzero(dataset.tasks.rows_in(training.among)))
    rows = rows[: _MOST_VALUES // dataset.schema.row_shape[0]]
    answers = Answers(np.zeros_like(dataset.tasks.owners))  # A pool's own are no class of a task.
    one, every = (answers.padded([part], len(part)) for part in (rows[:1], rows))
    (prepared,) = training.prepared(Episodes(one, every))
    classes = np.unique(dataset.tasks.owners[rows], return_inverse=True)[1]
    return prepared.query.x[0].astype(float), classes


def _spectrum(scatter: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the eigenvalues as multiples of their mean, and the eigenvectors."""
    sizes, directions = np.linalg.eigh(scatter)
    return np.maximum(sizes, 0) / (sizes.mean() + 1e-30), directions


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=-1, keepdims=True).clip(1e-12)
