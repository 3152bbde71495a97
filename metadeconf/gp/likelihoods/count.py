"""Counts of events, such as visits or units sold."""

import dataclasses
from typing import Self

import numpy as np

from metadeconf.gp.arrays import Array, namespace, special
from metadeconf.gp.likelihoods.base import FAR, Labels, Likelihood

# Labels whose 99th percentile is above this round limit are not modelled as counts. Float32 loses
# their log probabilities to rounding, and `Positive` serves as well.
_LARGEST = 100_000


@dataclasses.dataclass(frozen=True)
class Count(Likelihood):
    """The label is Poisson, and the latent value is the logarithm of its rate.

    The rate's uncertainty is taken as a gamma distribution with the same mean and variance of the
    logarithm. The count is then negative binomial, which has a closed form however large it is.
    """

    name = "count"

    @property
    def description(self) -> str:
        return "a count, with overdispersion and extra zeros"

    @property
    def lowest(self) -> float:
        return 0.0

    @property
    def has_atoms(self) -> bool:
        return True

    @property
    def variance_power(self) -> float:
        return 1.0

    @classmethod
    def candidates(cls, labels: np.ndarray) -> list[Self]:
        return super().candidates(labels) if np.quantile(labels, 0.99) <= _LARGEST else []

    def allows(self, y: Array) -> Array:
        return (y >= 0) & (y % 1 == 0)

    def warp(self, y: Array) -> Array:
        return namespace(y).log(y + 0.5)

    def unwarp(self, warped: Array) -> Array:
        return namespace(warped).floor(_exp(warped))

    def fitted(self, labels: np.ndarray) -> Self:
        # Where nearly all counts are 0, their logarithms hardly vary although the rates do, so the
        # spread has a floor.
        scaled = super().fitted(labels)
        center = min(scaled.center, float(np.log(labels.mean() + 1e-6)))
        return dataclasses.replace(scaled, center=center, spread=max(scaled.spread, 0.8))

    def cell(self, y: Array) -> tuple[Array, Array]:
        xp = namespace(y)
        return xp.where(y <= 0, -FAR, self.link(y - 0.5)), self.link(y + 0.5)

    def log_prob(self, mean: Array, variance: Array, labels: Labels) -> Array:
        xp, gammaln, y = namespace(mean), special(mean).gammaln, labels.values
        rate, shape = self._gamma(mean, variance)
        exact = gammaln(y + shape) - gammaln(shape) - gammaln(y + 1)
        exact -= shape * xp.log1p(rate / shape) + y * xp.log1p(shape / rate)
        if labels.sides is None:
            return exact
        bounded = super().log_prob(*self._as_normal(mean, variance), labels)
        return xp.where(labels.sides == 0, exact, bounded)

    def site(self, mean: Array, variance: Array, labels: Labels) -> tuple[Array, Array]:
        """Returns each count's normal pseudo-observation, by Laplace's approximation."""
        xp, y = namespace(mean), labels.values
        prior_mean, prior_variance = mean * self.spread + self.center, variance * self.spread**2
        # The mode is t - log(prior_variance), where t + exp(t) = total. Newton's method converges
        # from this start, however far the count is from the prior.
        total = xp.log(prior_variance) + prior_mean + prior_variance * y
        root = xp.where(total < 1, total, xp.log(xp.maximum(total, 1)))
        for _ in range(3):
            root -= (root + xp.exp(root) - total) / (1 + xp.exp(root))
        mode = root - xp.log(prior_variance)
        rate = _exp(mode)
        value = (mode + (y - rate) / rate - self.center) / self.spread
        noise = 1 / (rate * self.spread**2)
        if labels.sides is None:
            return value, noise
        moved, widened = self._as_normal(mean, variance)
        bounded_value, bounded_noise = super().site(moved, widened, labels)
        return (
            xp.where(labels.sides == 0, value, bounded_value + mean - moved),
            xp.where(labels.sides == 0, noise, bounded_noise + widened - variance),
        )

    def cdf(self, mean: Array, variance: Array, y: Array) -> Array:
        xp, (rate, shape) = namespace(mean), self._gamma(mean, variance)
        counted = xp.floor(xp.maximum(y, 0)) + 1
        return special(mean).betainc(shape, counted, shape / (shape + rate)) * (y >= 0)

    def expected(self, mean: Array, variance: Array) -> Array:
        return self._gamma(mean, variance)[0]

    def bracket(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        xp, (rate, shape) = namespace(mean), self._gamma(mean, variance)
        deviation = xp.sqrt(rate) * xp.sqrt(1 + rate / shape)
        return self.link(xp.zeros_like(rate)), self.link(rate + 20 * deviation + 20)

    def _gamma(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """Returns the mean and the shape of the rate's gamma distribution."""
        variance = variance * self.spread**2
        return _exp(mean * self.spread + self.center) * (1 + variance / 2), 1 / variance + 0.5

    def _as_normal(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """Approximates the count's `link` by a normal value, which is close enough for a bound."""
        rate = _exp(mean * self.spread + self.center)
        return self.link(rate), variance + 1 / ((rate + 0.5) * self.spread**2)


def _exp(logarithm: Array) -> Array:
    """Exponentiates a log rate, clipped so that float32 can square the rate and divide by it."""
    xp = namespace(logarithm)
    return xp.exp(xp.clip(logarithm, -20, 30))
