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

# The variance of a surface that runs from -½ to ½. Uniform values would have 1/12, a little more.
SURFACE_VARIANCE = 0.07
# The least and the most ranges on the grid. Within those limits, they are at most one standard
# deviation of the prior apart.
_GRID_POINTS = 12, 64
# The grid spans this many standard deviations of the prior, and these multiples of the observed
# range.
_GRID_DEVIATIONS, _GRID_MULTIPLES = 2.5, (0.5, 6.0)
# Labels that differ by less than this share of their size are equal but for rounding errors.
_ROUNDING = 1e-9
# For speed, a posterior keeps about this many mixture components, each of at least this weight.
_MOST_COMPONENTS, _LEAST_WEIGHT = 96, 1e-4
# Before the first label, the best so far is taken to be this many ranges below the surface.
# Expected improvement then ranks the candidates by their means.
NOTHING_FOUND = 10.0


class Scale(NamedTuple):
    """The prior of a task's level, which is the middle of its labels, and of their log range.

    Each has a mean and a standard deviation. The means are numbers, or have an entry for each of a
    hypothesis's mean surfaces.
    """

    level: np.ndarray | float
    level_deviation: float
    log_range: np.ndarray | float
    range_deviation: float


class Hypothesis(NamedTuple):
    """A Gaussian process prior on the surface, at a task's labelled rows and then its candidates.

    Attributes:
        shares, means: The prior probabilities of alternative mean surfaces, and their values
            `[surfaces, rows]`.
        factors: The low-rank part of the covariance: shapes `[rows, factors]` that are added with
            standard normal weights.
        variance: The variance of the residual process, whose kernel is the `similarity`.
        drift: The level's variance beyond that in the `scale`, in units of the squared range.
    """

    shares: np.ndarray
    means: np.ndarray
    factors: np.ndarray
    variance: float
    similarity: Similarity
    scale: Scale
    drift: float

    def covariance(self, x: np.ndarray, first: slice, second: slice) -> np.ndarray:
        """Returns the covariances of two slices of the rows `x`, without the noise."""
        shared = self.factors[first] @ self.factors[second].T
        return shared + self.variance * self.similarity(x[first], x[second])

    @property
    def noise(self) -> float:
        return self.variance * self.similarity.noise


def single_task_hypotheses(
    share: float, similarity: Similarity, scale: Scale, rows: int
) -> list[Hypothesis]:
    """Returns a smooth and a rough Gaussian process prior that use no other task's surface.

    They have a mean of 0, and split the prior probability `share` equally.
    """
    flat, none = np.zeros((1, rows)), np.zeros((rows, 0))
    return [
        Hypothesis(np.array([share / 2]), flat, none, SURFACE_VARIANCE, kernel, scale, 1.0)
        for kernel in (similarity, similarity.shortened(2))
    ]


class SurfacePosterior:
    """The posterior mixture of hypotheses, given the labels `y` of the first rows of `x`.

    The other rows of `x` are the candidates.

    Attributes:
        log_evidence: The log marginal likelihood of the labels.
    """

    def __init__(self, hypotheses: Sequence[Hypothesis], x: np.ndarray, y: np.ndarray) -> None:
        self._y, self._parts = y, [_Conditioned(hypothesis, x, y) for hypothesis in hypotheses]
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
        """Returns the belief about each candidate's improvement, in units of the range.

        With a `sign` of -1, lower labels are better.
        """
        best = sign * max(sign * self._y, default=np.nan)
        weights, gaps, deviations = [], [], []
        for part, part_weights in zip(self._parts, self._weights, strict=True):
            if len(kept := np.flatnonzero(part_weights)):
                means, variances = part.predicted(kept, best)
                weights.append(part_weights[kept])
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
    """The posterior of one hypothesis, with a component for each mean surface and each range.

    Attributes:
        ranges: Each component's range, `[surfaces, grid points]`.
        log_weights: Each component's log prior plus log marginal likelihood, in the same shape.
    """

    def __init__(self, hypothesis: Hypothesis, x: np.ndarray, y: np.ndarray) -> None:
        self.hypothesis, self._x, count = hypothesis, x, len(y)
        self._labelled, self._candidates = slice(count), slice(count, None)
        scale, surfaces = hypothesis.scale, hypothesis.means[:, None, :count]
        log_ranges, log_prior = _range_grid(scale, y)
        self._levels = np.broadcast_to(np.c_[scale.level], (len(surfaces), len(log_ranges)))
        self.ranges = np.broadcast_to(np.exp(log_ranges), self._levels.shape)

        covariance = hypothesis.covariance(x, self._labelled, self._labelled)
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
        """Returns the candidates' means less the `best` label, and their variances.

        Both are `[kept components, candidates]`, in units of each component's range.
        """
        hypothesis, places = self.hypothesis, np.unravel_index(kept, self.ranges.shape)
        explained = self._explained()
        means = hypothesis.means[places[0], self._candidates] + self._residuals[places] @ explained
        prior = np.square(hypothesis.factors[self._candidates]).sum(1) + hypothesis.variance
        variances = np.maximum(prior - np.square(explained).sum(0), hypothesis.noise)
        if np.isnan(best):  # All candidates share the level, so it cannot decide between them.
            return means, np.broadcast_to(variances, means.shape)
        unexplained = 1 - self._ones @ explained
        means += np.outer(self._shifts[places], unexplained)
        means -= ((best - self._levels[places]) / self.ranges[places])[:, None]
        return means, variances + np.outer(1 / self._precisions[places], np.square(unexplained))

    def covariance(self) -> np.ndarray:
        """Returns the posterior covariance of the candidates' surface, for a known level."""
        explained = self._explained()
        return (
            self.hypothesis.covariance(self._x, self._candidates, self._candidates)
            - explained.T @ explained
        )

    def _explained(self) -> np.ndarray:
        """Returns the whitened covariances of labelled rows and candidates, `L⁻¹ K`."""
        return self._root @ self.hypothesis.covariance(self._x, self._labelled, self._candidates)


def student_log_density(scores: np.ndarray) -> np.ndarray:
    """Returns the log density of Student's t distribution with 4 degrees of freedom."""
    return -2.5 * np.log1p(np.square(scores) / 4) + np.log(3 / 8)


def _range_grid(scale: Scale, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a grid of log ranges, and their log probabilities under a heavy-tailed prior.

    Labels rule out a range far below their own. They never rule out the prior's greater ranges,
    since a few labels may lie close together by chance.
    """
    reach = _GRID_DEVIATIONS * scale.range_deviation
    low, high = np.min(scale.log_range) - reach, np.max(scale.log_range) + reach
    if len(y) and np.ptp(y) > _ROUNDING * np.abs(y).max():
        low, most = np.log(np.ptp(y) * np.array(_GRID_MULTIPLES))
        high = max(high, most)
    points = int(np.clip(2 + (high - low) / scale.range_deviation, *_GRID_POINTS))
    grid, step = np.linspace(low, high, points if len(y) else 1, retstep=True)
    scores = (grid - np.c_[scale.log_range]) / scale.range_deviation
    density = student_log_density(scores)
    if not len(y):
        return grid, scipy.special.log_softmax(density, axis=1)
    return grid, density + np.log(step / scale.range_deviation)
