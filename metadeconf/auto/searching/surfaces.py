"""Models a new task's labels as a level, plus a range times a surface that runs from -½ to ½.

Each `Hypothesis` is a Gaussian process over that surface. The level is integrated out exactly, and
the range on a grid, so that tasks of very different scales can have the same shape.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from metadeconf.auto.searching.acquisition import Improvement
from metadeconf.auto.searching.similarity import Similarity
from metadeconf.gp.conditioning import given_numbers

# The variance of a surface that runs from -½ to ½.
SURFACE_VARIANCE = 0.07
_GRID_POINTS = 12
# The grid spans this many deviations of the prior, and these multiples of the labels' own range.
_GRID_DEVIATIONS, _GRID_MULTIPLES = 2.5, (0.5, 6.0)
# Only the heaviest components are kept.
_MOST_COMPONENTS, _LEAST_WEIGHT = 96, 1e-4
# Before the first label, the best so far is taken to be this many ranges below the surface.
NOTHING_FOUND = 10.0


class Scale(NamedTuple):
    """Is the prior of the middle of a task's labels, and of the logarithm of their range.

    The means are numbers, or have an entry for each of a hypothesis's surfaces.
    """

    level: np.ndarray | float
    level_deviation: float
    log_range: np.ndarray | float
    range_deviation: float


class Hypothesis(NamedTuple):
    """Describes what the surface may be, at a task's labelled rows and then at its candidates.

    Attributes:
        shares, means: The prior probability of each of some mean surfaces, and their values
            `[surfaces, rows]`.
        factors: Shapes `[rows, factors]` that are added with standard normal weights.
        variance: That of a further process, whose kernel is the `similarity`.
        drift: The variance that the level has beside its prior's, in squared ranges.
    """

    shares: np.ndarray
    means: np.ndarray
    factors: np.ndarray
    variance: float
    similarity: Similarity
    scale: Scale
    drift: float

    def covariance(self, x: np.ndarray, first: slice, second: slice) -> np.ndarray:
        """Returns the covariances of two runs of the rows `x`, without the noise."""
        shared = self.factors[first] @ self.factors[second].T
        return shared + self.variance * self.similarity(x[first], x[second])

    @property
    def noise(self) -> float:
        return self.variance * self.similarity.noise


def single_task_hypotheses(
    share: float, similarity: Similarity, scale: Scale, rows: int
) -> list[Hypothesis]:
    """Returns a smooth and a rough process, which know nothing of the surfaces of other tasks."""
    flat, none = np.zeros((1, rows)), np.zeros((rows, 0))
    return [
        Hypothesis(np.array([share / 2]), flat, none, SURFACE_VARIANCE, kernel, scale, 1.0)
        for kernel in (similarity, similarity.shortened(2))
    ]


class Posterior:
    """Conditions hypotheses on the labels `y` of the first rows of `x`. The others are candidates.

    Attributes:
        log_evidence: The log density of the labels.
    """

    def __init__(self, hypotheses: Sequence[Hypothesis], x: np.ndarray, y: np.ndarray) -> None:
        self._y, self._parts = y, [_Conditioned(own, x, y) for own in hypotheses]
        logs = np.concatenate([part.log_weights.ravel() for part in self._parts])
        self.log_evidence = float(np.logaddexp.reduce(logs))
        weights = np.exp(logs - self.log_evidence)
        least = max(np.sort(weights)[-_MOST_COMPONENTS:][0], _LEAST_WEIGHT)
        weights = np.where(weights >= least, weights, 0)
        ends = np.cumsum([part.log_weights.size for part in self._parts])[:-1]
        self._weights = np.split(weights / weights.sum(), ends)

    @property
    def range(self) -> float:
        """Returns the posterior mean of the labels' range."""
        pairs = zip(self._parts, self._weights, strict=True)
        return sum(float(weights @ part.ranges.ravel()) for part, weights in pairs)

    def improvement(self, sign: int) -> Improvement:
        """Returns the belief in units of the range. With a `sign` of -1, lower is better."""
        best = sign * max(sign * self._y, default=np.nan)
        weights, gaps, deviations = [], [], []
        for part, own in zip(self._parts, self._weights, strict=True):
            if len(kept := np.flatnonzero(own)):
                means, variances = part.predicted(kept, best)
                weights.append(own[kept])
                gaps.append(sign * means + NOTHING_FOUND * (not len(self._y)))
                deviations.append(np.sqrt(variances))
        return Improvement(
            np.hstack(weights), np.vstack(gaps), np.vstack(deviations), self.covariance
        )

    def covariance(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the candidates' covariance and noise variances under the likeliest hypothesis."""
        likeliest = self._parts[int(np.argmax(list(map(np.sum, self._weights))))]
        covariance = likeliest.covariance()
        return covariance, np.full(len(covariance), likeliest.hypothesis.noise)


class _Conditioned:
    """Conditions one hypothesis, with a component for each mean surface and each range."""

    def __init__(self, hypothesis: Hypothesis, x: np.ndarray, y: np.ndarray) -> None:
        self.hypothesis, self._x, count = hypothesis, x, len(y)
        self._known, self._asked = slice(count), slice(count, None)
        scale, surfaces = hypothesis.scale, hypothesis.means[:, None, :count]
        log_ranges, log_prior = _range_grid(scale, y)
        self._levels = np.broadcast_to(np.c_[scale.level], (len(surfaces), len(log_ranges)))
        self.ranges = np.broadcast_to(np.exp(log_ranges), self._levels.shape)

        covariance = hypothesis.covariance(x, self._known, self._known)
        everything = np.ones(count, bool)
        plain = given_numbers(covariance, np.zeros((count, 1)), hypothesis.noise, everything)
        self._root, self._ones = plain.root, plain.root.sum(1)
        standardised = (y - self._levels[..., None]) / self.ranges[..., None]
        self._residuals = (standardised - surfaces) @ plain.root.T

        # The level is one more term of the kernel, which is added as an update of rank one.
        variances = np.square(scale.level_deviation / self.ranges) + hypothesis.drift
        self._precisions = 1 / variances + self._ones @ self._ones
        self._shifts = self._residuals @ self._ones / self._precisions
        misfit = np.square(self._residuals).sum(-1) - np.square(self._shifts) * self._precisions
        misfit += np.log(variances * self._precisions) + count * np.log(2 * np.pi * self.ranges**2)
        self.log_weights = (
            np.log(hypothesis.shares)[:, None] + log_prior + plain.log_evidence - misfit / 2
        )

    def predicted(self, kept: np.ndarray, best: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns some components' means less the `best` label, and their variances, in ranges."""
        own, places = self.hypothesis, np.unravel_index(kept, self.ranges.shape)
        explained = self._explained()
        means = own.means[places[0], self._asked] + self._residuals[places] @ explained
        prior = np.square(own.factors[self._asked]).sum(1) + own.variance
        variances = np.maximum(prior - np.square(explained).sum(0), own.noise)
        if np.isnan(best):  # All candidates share the level, so it cannot decide between them.
            return means, np.broadcast_to(variances, means.shape)
        unexplained = 1 - self._ones @ explained
        means += np.outer(self._shifts[places], unexplained)
        means -= ((best - self._levels[places]) / self.ranges[places])[:, None]
        return means, variances + np.outer(1 / self._precisions[places], np.square(unexplained))

    def covariance(self) -> np.ndarray:
        explained = self._explained()
        return (
            self.hypothesis.covariance(self._x, self._asked, self._asked) - explained.T @ explained
        )

    def _explained(self) -> np.ndarray:
        return self._root @ self.hypothesis.covariance(self._x, self._known, self._asked)


def _range_grid(scale: Scale, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns logarithms of ranges, and their log probabilities under a heavy-tailed prior."""
    reach = _GRID_DEVIATIONS * scale.range_deviation
    low, high = np.min(scale.log_range) - reach, np.max(scale.log_range) + reach
    if len(y) and np.ptp(y):
        least, most = np.log(np.ptp(y) * np.array(_GRID_MULTIPLES))
        low, high = max(min(low, most - 2 * reach), least), max(min(high, least + 4 * reach), most)
    grid, step = np.linspace(low, high, _GRID_POINTS if len(y) else 1, retstep=True)
    scores = (grid - np.c_[scale.log_range]) / scale.range_deviation
    density = -2.5 * np.log1p(np.square(scores) / 4) + np.log(3 / 8)  # Student's, with 4 degrees.
    if not len(y):
        return grid, scipy.special.log_softmax(density, axis=1)
    return grid, density + np.log(step / scale.range_deviation)
