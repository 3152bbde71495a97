"""Amounts that cannot be negative, such as costs and concentrations."""

import dataclasses
from typing import Self

import numpy as np

from metadeconf.gp.arrays import Array, namespace
from metadeconf.gp.likelihoods.base import Likelihood

# The Box-Cox powers that `candidates` offers, with the names of their scales for `description`.
_SCALES = {0.0: "logarithmic", 0.25: "fourth-root", 0.5: "square-root", 1.0: "linear"}
# The cap on the log label's variance when a mean is computed. It is a judgement: a log-normal mean
# is then e² ≈ 7 times the median, and a sample could hardly show more.
_MOST_LOG_VARIANCE = 4.0


@dataclasses.dataclass(frozen=True)
class Positive(Likelihood):
    """The label plus an offset is normal after a Box-Cox transformation.

    Attributes:
        power: The transformation's exponent: 0 for the logarithm, and 1 for none.
        offset: What is added first, so that 0 has a logarithm.
        zeros: Whether labels of 0 occur. They then stand for all latent values below that of 0.
    """

    power: float = 0.0
    offset: float = 1e-6
    zeros: bool = False

    name = "positive"

    @property
    def description(self) -> str:
        kind = "an amount of 0 or more" if self.zeros else "a positive amount"
        return f"{kind}, on a {_SCALES.get(self.power, 'power')} scale"

    @property
    def lowest(self) -> float:
        return 0.0

    @property
    def has_atoms(self) -> bool:
        return self.zeros

    @property
    def variance_power(self) -> float:
        return min(2 * (1 - self.power), 1.5 if self.zeros else 2)

    @classmethod
    def candidates(cls, labels: np.ndarray) -> list[Self]:
        if labels.min() < 0:
            return []
        zeros, positive = bool((labels == 0).any()), labels[labels > 0]
        small, low = np.quantile(positive, [0.01, 0.1]).tolist()
        forms = [cls(power, 0.0 if power else small / 100, zeros) for power in _SCALES]
        return forms + [cls(0.0, low, zeros)] * zeros

    def fitted(self, labels: np.ndarray) -> Self:
        scaled = super().fitted(labels)
        most = scaled.most_variance if self.power else _MOST_LOG_VARIANCE / scaled.spread**2
        return dataclasses.replace(scaled, most_variance=min(most, scaled.most_variance))

    def warp(self, y: Array) -> Array:
        shifted = y + self.offset
        return shifted**self.power if self.power else namespace(y).log(shifted)

    def unwarp(self, warped: Array) -> Array:
        xp = namespace(warped)
        if self.power:
            return xp.maximum(warped, 0) ** (1 / self.power) - self.offset
        # Far beyond any label, the cap keeps a wide distribution's mean finite in float32.
        return xp.exp(xp.minimum(warped, self.center + 40)) - self.offset
