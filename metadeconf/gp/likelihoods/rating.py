"""Ratings and grades: a few values in order."""

import dataclasses
from typing import Self

import numpy as np
import scipy

from metadeconf.gp.arrays import Array, namespace, special
from metadeconf.gp.likelihoods.base import FAR, Likelihood

# Labels with up to this many distinct values may be ratings, as on a scale from 0 to 10.
_FEW_VALUES = 11
# The limit if the top value is in common use, which allows that scale in steps of a half.
_MOST_VALUES = 21


@dataclasses.dataclass(frozen=True)
class Rating(Likelihood):
    """An ordered probit: cuts divide the latent scale into an interval for each value.

    Attributes:
        values: The possible labels, in rising order.
        cuts: The latent thresholds between them. `fitted` sets them to match the values'
            frequencies. The default ones give 10%, 20%, 40%, 20% and 10%.
    """

    values: tuple[float, ...] = (1.0, 2.0, 3.0, 4.0, 5.0)
    cuts: tuple[float, ...] = (-1.28, -0.52, 0.52, 1.28)

    name = "rating"

    @property
    def description(self) -> str:
        return f"a rating of {len(self.values)} values, from {self.lowest:g} to {self.highest:g}"

    @property
    def lowest(self) -> float:
        return self.values[0]

    @property
    def highest(self) -> float:
        return self.values[-1]

    @property
    def has_extra_zeros(self) -> bool:
        return False

    @classmethod
    def candidates(cls, labels: np.ndarray) -> list[Self]:
        """Returns a rating on the labels' distinct values, if there are few enough.

        More are allowed if over 1% of the labels have the top value. A rare top value suggests the
        tail of a count instead.
        """
        values = np.unique(labels)
        most = _MOST_VALUES if (labels == values[-1]).mean() > 0.01 else _FEW_VALUES
        return [cls(tuple(values.tolist()), ())] if len(values) <= most else []

    def fitted(self, labels: np.ndarray) -> Self:
        counts = (labels[:, None] == self.values).sum(0) + 0.5
        cuts = scipy.special.ndtri(counts.cumsum()[:-1] / counts.sum())
        return dataclasses.replace(self, cuts=tuple(cuts.tolist()))

    def warp(self, y: Array) -> Array:
        """Maps each value to the median of its latent interval under a standard normal."""
        shares = np.r_[0, scipy.special.ndtr(self.cuts), 1]
        return self._along_values(y, scipy.special.ndtri((shares[1:] + shares[:-1]) / 2))

    def unwarp(self, warped: Array) -> Array:
        xp = namespace(warped)
        passed = (warped[..., None] > xp.asarray(self.cuts, warped.dtype)).sum(-1)
        return xp.asarray(self.values, warped.dtype)[passed]

    def cell(self, y: Array) -> tuple[Array, Array]:
        """Returns the ends of each label's latent interval, even for a label off the scale.

        A label between two values gets an interval between theirs. One above the scale starts above
        the last cut, and one below it ends below the first.
        """
        xp, cuts = namespace(y), np.array(self.cuts)
        low = self._along_values(y, np.r_[cuts[0] - 1, cuts]) + (y > self.highest) / 2
        high = self._along_values(y, np.r_[cuts, cuts[-1] + 1]) - (y < self.lowest) / 2
        return xp.where(y <= self.lowest, -FAR, low), xp.where(y >= self.highest, FAR, high)

    def cdf(self, mean: Array, variance: Array, y: Array) -> Array:
        xp = namespace(y)
        values = xp.asarray(self.values, y.dtype)
        reached = values[xp.maximum((y[..., None] >= values).sum(-1) - 1, 0)]
        return super().cdf(mean, variance, reached) * (y >= self.lowest)

    def expected(self, mean: Array, variance: Array) -> Array:
        xp = namespace(mean)
        cuts, steps = (xp.asarray(row, mean.dtype) for row in (self.cuts, np.diff(self.values)))
        above = special(mean).ndtr((mean[..., None] - cuts) / xp.sqrt(variance)[..., None])
        return self.lowest + (above * steps).sum(-1)

    def _along_values(self, y: Array, heights: np.ndarray) -> Array:
        """Interpolates linearly at `y`, given one of `heights` for each of the rating's values."""
        xp = namespace(y)
        return xp.interp(y, xp.asarray(self.values, y.dtype), xp.asarray(heights, y.dtype))
