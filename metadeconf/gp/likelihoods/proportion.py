"""Shares of a whole, from 0 to 1 or in percent."""

import dataclasses
from typing import Self

import numpy as np

from metadeconf.gp.arrays import Array, sigmoid, special
from metadeconf.gp.likelihoods.base import Likelihood


@dataclasses.dataclass(frozen=True)
class Proportion(Likelihood):
    """The logit of the share is normal.

    Attributes:
        whole: The largest possible label: 1, or 100 for percent.
        margin: The range is widened by this share at each end, so that the ends have a logit. A
            wide margin makes the scale nearly linear.
        ends: Whether labels at the ends occur. They then stand for all latent values beyond.
    """

    whole: float = 1.0
    margin: float = 1e-3
    ends: bool = False

    name = "proportion"

    @property
    def description(self) -> str:
        return f"a share from 0 to {self.whole:g}"

    @property
    def lowest(self) -> float:
        return 0.0

    @property
    def highest(self) -> float:
        return self.whole

    @property
    def has_atoms(self) -> bool:
        return self.ends

    @classmethod
    def candidates(cls, labels: np.ndarray) -> list[Self]:
        """Returns a form for each of three margins, if the labels look like shares.

        Percentages are considered only if they come near 100, where that limit matters.
        """
        if labels.min() < 0 or not (labels.max() <= 1 or 90 < labels.max() <= 100):
            return []
        whole = 1.0 if labels.max() <= 1 else 100.0
        ends = bool(np.isin(labels, [0, whole]).any())
        return [cls(whole, margin, ends) for margin in (1e-3, 0.05, 1.0)]

    def warp(self, y: Array) -> Array:
        return special(y).logit((y / self.whole + self.margin) / (1 + 2 * self.margin))

    def unwarp(self, warped: Array) -> Array:
        return self.whole * (sigmoid(warped) * (1 + 2 * self.margin) - self.margin)
