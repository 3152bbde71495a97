"""The prior over a new task's surface, learned from clusters ("kinds") of past searches."""

import dataclasses

import numpy as np
import scipy

from metadeconf.auto.searching.similarity import Similarity
from metadeconf.auto.searching.surfaces import (
    SURFACE_VARIANCE,
    Hypothesis,
    Scale,
    single_task_hypotheses,
    student_log_density,
)
from metadeconf.base.codec import Stored

# The values of `Hypothesis.drift` for a task of a known kind, and for any other related task.
_KIND_DRIFT, _DRIFT = 0.01, 0.05
# The extra residual variance of a task that shares only the shapes of the past surfaces.
_RESHAPED = SURFACE_VARIANCE / 10


@dataclasses.dataclass(frozen=True)
class Kinds(Stored):
    """Holds the mean surface of each cluster of similar tasks, and how tasks vary around those.

    A surface is a weighted sum of the kernel's values at the `anchors`. The `odds` and the
    `residual` were chosen on validation tasks of `experiments.searches`.

    Attributes:
        anchors: The inducing points: inputs that several tasks measured, or centres of clusters of
            rows.
        means: The anchors' weights for each kind's mean surface, `[anchors, kinds]`.
        variations: Their weights for the principal components of the variation within kinds.
        shares: Each kind's share of the tasks.
        levels, log_ranges, level_deviation, range_deviation: The fields of a `Scale`, whose means
            are by kind.
        unexplained: The mean posterior variance of a past task's surface, given its rows.
        described, descriptions, description_spreads: The inputs that describe a whole task, each
            kind's mean of them, and their standard deviations within a kind.
        unit: If labels have a long tail, they are divided by this and their asinh is taken.
        odds: The prior probabilities that a new task is of one of the kinds, is any blend of them,
            shares only their shapes and perhaps in reverse, or is unlike them all.
        residual: The variance of the part of a related task's surface that no other task shares.
    """

    similarity: Similarity
    anchors: np.ndarray
    means: np.ndarray
    variations: np.ndarray
    shares: np.ndarray
    levels: np.ndarray
    log_ranges: np.ndarray
    level_deviation: float
    range_deviation: float
    unexplained: float
    described: list[int]
    descriptions: np.ndarray
    description_spreads: np.ndarray
    unit: float | None
    odds: tuple[float, ...] = (0.44, 0.44, 0.1, 0.02)
    residual: float = 0.005

    def hypotheses(self, x: np.ndarray) -> list[Hypothesis]:
        """Returns the Gaussian process priors at the rows `x`, for the four cases in `odds`."""
        similarity, (of_kind, blended, reshaped, unlike) = self.similarity, self.odds
        weights = similarity.with_anchors(x, self.anchors)
        means, variations = (weights @ self.means).T, weights @ self.variations
        shares = self._shares_for(x)
        mean_surface = shares @ means
        factors = np.c_[variations, (means - mean_surface).T * np.sqrt(shares)]
        shapes = np.c_[factors, mean_surface]
        variance, scale = self.residual + self.unexplained, self.common_scale
        by_kind = Scale(self.levels, self.level_deviation, self.log_ranges, self.range_deviation)
        flat = np.zeros((1, len(x)))
        return [
            Hypothesis(
                of_kind * shares,
                means,
                variations,
                variance,
                similarity,
                by_kind,
                _KIND_DRIFT,
            ),
            Hypothesis(
                np.array([blended]),
                mean_surface[None],
                factors,
                2 * variance,
                similarity,
                scale,
                _DRIFT,
            ),
            Hypothesis(
                np.array([reshaped]), flat, shapes, variance + _RESHAPED, similarity, scale, _DRIFT
            ),
            *single_task_hypotheses(unlike, similarity, scale, len(x)),
        ]

    @property
    def common_scale(self) -> Scale:
        """Returns the prior of a task's level and range, pooled over the kinds."""
        levels, ranges = (
            (float(self.shares @ by_kind), float(np.cov(by_kind, aweights=self.shares, ddof=0)))
            for by_kind in (self.levels, self.log_ranges)
        )
        return Scale(
            levels[0],
            np.sqrt(levels[1] + self.level_deviation**2),
            ranges[0],
            np.sqrt(ranges[1] + self.range_deviation**2),
        )

    def _shares_for(self, x: np.ndarray) -> np.ndarray:
        """Returns each kind's probability, given the inputs that describe the whole task.

        Those inputs are often redundant, so all together count as at most two observations.
        """
        if not self.described:
            return self.shares
        misses = (x[:, self.described].mean(0) - self.descriptions) / self.description_spreads
        evidence = student_log_density(misses).mean(1) * min(len(self.described), 2)
        return scipy.special.softmax(np.log(self.shares) + evidence)


def warped(y: np.ndarray, unit: float | None) -> np.ndarray:
    """Compresses long-tailed labels with asinh, if there is a `unit`."""
    return np.arcsinh(y / unit) if unit else y
