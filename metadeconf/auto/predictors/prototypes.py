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


# A round limit, since `metric` takes eigendecompositions of matrices with this side.
MOST_INPUTS = 4096
# Each stage's ridge on the variances within classes, and its damping. Both are multiples of a mean
# variance. The pairs are a coarse grid, from which cross-validation picks one: the first stays near
# the features as they are, and the last suits a few columns.
_STAGES = ((8, 0.5), (2.5, 1.5), (1, 2), (0.02, 0.1))
# A round limit on the numbers that training holds in memory.
_MOST_VALUES = 20_000_000


@dataclasses.dataclass(frozen=True)
class Prototypes(Predictor):
    """Classifies by the nearest class mean of the support set, on features of unit length.

    Attributes:
        center, transform: The affine map that `metric` applies to the features first, or None.
        sharpness: The inverse temperature of the softmax. Calibration fits the real factor, so this
            only has to be near.
    """

    ways: int
    center: np.ndarray | None = None
    transform: np.ndarray | None = None
    sharpness: float = 10.0

    def with_ways(self, ways: int) -> Prototypes:
        return dataclasses.replace(self, ways=ways)

    def predict(self, episodes: Episodes) -> Distribution:
        support, query = (self._mapped(rows.x) for rows in episodes)
        members = dense_labels(episodes.support.y, self.ways) * episodes.support.mask[..., None]
        sizes = members.sum(1)[..., None]
        means = (members.mT @ support / np.maximum(sizes, 1)).astype(query.dtype)
        means = means if self.transform is None else _unit(means)
        scores = query @ means.mT - np.square(means).sum(-1)[:, None] / 2
        chances = np.exp(self.sharpness * scores, dtype=float) * (sizes.mT > 0) + 1e-30
        return Categorical(chances / chances.sum(-1, keepdims=True))

    def _mapped(self, x: np.ndarray) -> np.ndarray:
        return _unit(x if self.transform is None else (x - self.center) @ self.transform)


def suits(dataset: Dataset) -> bool:
    """Tells whether the data is a pool of classes, with feature vectors that are narrow enough."""
    schema = dataset.schema
    return not (dataset.task_column or schema.image_size) and schema.row_shape[0] <= MOST_INPUTS


def train_nearest(training: TrainingSet, done: Sequence[Stage]) -> Iterator[Stage]:
    """Yields the only stage of `nearest`, which has nothing to learn."""
    if not done:
        yield Stage(Prototypes(training.preparation.ways or 0))


def train_metric(training: TrainingSet, done: Sequence[Stage]) -> Iterator[Stage]:
    """Yields the stages of `metric` that follow those `done`, one for each pair in `_STAGES`."""
    x, classes = _training_rows(training)
    means = np.stack([x[classes == label].mean(0) for label in range(classes.max() + 1)])
    center = means.mean(0)
    within, total = (deviations.T @ deviations for deviations in (x - means[classes], x - center))
    variances, axes = _spectrum(within)
    for count, (ridge, damping) in list(enumerate(_STAGES, start=1))[len(done) :]:
        whitening = axes / np.sqrt(variances + ridge)
        sizes, directions = _spectrum(whitening.T @ total @ whitening)
        transform = whitening @ directions * np.sqrt(sizes / (sizes + damping))
        parts = (array.astype(np.float32) for array in (center, transform))
        yield Stage(Prototypes(training.preparation.ways or 0, *parts), count)


def _training_rows(training: TrainingSet) -> tuple[np.ndarray, np.ndarray]:
    """Returns the prepared rows, or as many as fit in memory, and their classes from 0."""
    dataset, random = training.dataset, np.random.default_rng(training.seed)
    rows = random.permutation(np.flatnonzero(dataset.tasks.rows_in(training.among)))
    rows = rows[: _MOST_VALUES // dataset.schema.row_shape[0]]
    # The labels are placeholders, since a pool numbers its classes otherwise than an episode does.
    answers = Answers(np.zeros_like(dataset.tasks.owners))
    support, query = (answers.padded([part], len(part)) for part in (rows[:1], rows))
    (prepared,) = training.prepared(Episodes(support, query))
    classes = np.unique(dataset.tasks.owners[rows], return_inverse=True)[1]
    return prepared.query.x[0].astype(float), classes


def _spectrum(scatter: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the eigenvalues as multiples of their mean, and the eigenvectors."""
    sizes, directions = np.linalg.eigh(scatter)
    return np.maximum(sizes, 0) / (sizes.mean() + 1e-30), directions


def _unit(x: np.ndarray) -> np.ndarray:
    """Scales each vector to unit length."""
    return x / np.linalg.norm(x, axis=-1, keepdims=True).clip(1e-12)
