"""The base of all likelihoods, which say how a label arises from a normal latent value."""

import abc
import dataclasses
import math
from typing import ClassVar, NamedTuple, Self

import numpy as np

from metadeconf.base.codec import Stored
from metadeconf.gp.arrays import Array, namespace, normal_log_density, special

# Stands for infinity on the standardised latent scale, and keeps gradients finite. Any value far
# beyond the labels would do.
FAR = 1e6
# The floor on probabilities, which keeps logarithms finite. Float32 reaches down to about 1e-38.
LEAST_PROBABILITY = 1e-30
# The nodes and weights of Gauss-Hermite quadrature under a standard normal. Twelve nodes are a
# rule of thumb, and are exact for polynomials up to degree 23.
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(12)


class Labels(NamedTuple):
    """Labels, some of which may be censored, so that only a bound on them is known.

    Attributes:
        values: The labels, in their own units.
        sides: For each label, 1 if the true one is at least that value, -1 if it is at most that
            value, and 0 if it is exact. None means that all are exact.
    """

    values: Array
    sides: Array = None


@dataclasses.dataclass(frozen=True)
class Likelihood(Stored, abc.ABC):
    """The base class for a kind of numeric label, such as counts or proportions.

    A label is an increasing function of a normal latent value. A subclass is a frozen dataclass
    that sets `name` and defines `warp` and `unwarp`; everything else then follows, including
    bounds as labels, heavy tails and quantiles. Its methods get NumPy or JAX arrays, so they take
    their functions from `namespace(y)`. Defining a subclass makes its name known to `fit`.

    Attributes:
        name: The word that selects it.
        description: What the summary of a fit calls it.
        lowest, highest: The range of possible labels.
        has_atoms: Whether the ends of that range are point masses, as 0 is for a count.
        variance_power: A label's variance grows as its mean to this power. It decides the
            `deviance`, by which predicted means are judged.
        center, spread: Standardise the warped labels. `fitted` sets them.
        most_variance: The cap on the latent variance when a label's mean is computed. On a log
            scale, the far tail of a wider distribution would dominate the mean.
    """

    center: float = dataclasses.field(default=0.0, kw_only=True)
    spread: float = dataclasses.field(default=1.0, kw_only=True)
    most_variance: float = dataclasses.field(default=1.5, kw_only=True)

    name: ClassVar[str] = ""
    kinds: ClassVar[dict[str, type["Likelihood"]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            Likelihood.kinds[cls.name] = cls

    @property
    def description(self) -> str:
        return self.name

    @property
    def lowest(self) -> float:
        return -math.inf

    @property
    def highest(self) -> float:
        return math.inf

    @property
    def has_atoms(self) -> bool:
        return False

    @property
    def is_warped_normal(self) -> bool:
        """Tells whether each label fixes its latent value, so that `link` makes labels normal."""
        methods = ("cell", "log_prob", "site")
        return not self.has_atoms and all(
            getattr(type(self), name) is getattr(Likelihood, name) for name in methods
        )

    @property
    def variance_power(self) -> float:
        return 0.0

    @classmethod
    def candidates(cls, labels: np.ndarray) -> list[Self]:
        """Returns the forms of this likelihood that could have given these labels, if any."""
        return [cls()] if cls().allows(labels).all() else []

    @abc.abstractmethod
    def warp(self, y: Array) -> Array:
        """Maps labels to a scale on which effects add up and the noise's variance is constant."""

    @abc.abstractmethod
    def unwarp(self, warped: Array) -> Array:
        """Undoes `warp`, for any real number."""

    def fitted(self, labels: np.ndarray) -> Self:
        """Returns a copy whose latent scale has mean 0 and variance 1 for these labels."""
        warped = self.warp(labels)
        # Outliers are clipped so that they do not inflate the spread, unless nothing else varies.
        clipped = np.clip(warped, *np.quantile(warped, [0.005, 0.995]))
        spread = next((float(part.std()) for part in (clipped, warped) if np.ptp(part)), 1.0)
        return dataclasses.replace(self, center=float(clipped.mean()), spread=spread)

    def allows(self, y: Array) -> Array:
        """Marks the labels that lie in the possible range."""
        return (y >= self.lowest) & (y <= self.highest)

    def link(self, y: Array) -> Array:
        """Maps labels to the standardised latent scale."""
        within = namespace(y).clip(y, self.lowest, self.highest)
        return (self.warp(within) - self.center) / self.spread

    def inverse(self, latent: Array) -> Array:
        """Maps latent values to labels."""
        y = self.unwarp(latent * self.spread + self.center)
        return namespace(y).clip(y, self.lowest, self.highest)

    def cell(self, y: Array) -> tuple[Array, Array]:
        """Returns the ends of the latent interval that gives each label. They may be equal."""
        latent, xp = self.link(y), namespace(y)
        if not self.has_atoms:
            return latent, latent
        return xp.where(y <= self.lowest, -FAR, latent), xp.where(y >= self.highest, FAR, latent)

    def log_prob(self, mean: Array, variance: Array, labels: Labels) -> Array:
        """Returns the labels' log probability, given a normal latent value.

        For an exact label of a continuous kind it is a density on the latent scale. Adding
        `log_slope` takes that to the labels' own scale.
        """
        xp, (low, high) = namespace(mean), self._interval(labels)
        density = normal_log_density(low, mean, variance)
        if low is high:
            return density
        ends = ((end - mean) / xp.sqrt(variance) for end in (low, high))
        return xp.where(low == high, density, xp.log(_normal_mass(*ends)))

    def log_slope(self, labels: Labels) -> Array:
        """Returns the logarithm of the link's slope where `log_prob` is a density, and else 0."""
        (low, high), step = self._interval(labels), 1e-3
        xp, warped = namespace(low), self.link(labels.values) * self.spread + self.center
        rise = self.unwarp(warped + step * self.spread) - self.unwarp(warped - step * self.spread)
        return xp.where(low == high, -xp.log(xp.maximum(rise / (2 * step), LEAST_PROBABILITY)), 0)

    def site(self, mean: Array, variance: Array, labels: Labels) -> tuple[Array, Array]:
        """Returns the value and variance of a normal pseudo-observation that replaces each label.

        This is the site of expectation propagation. Given a latent value with this `mean` and
        `variance`, it leads to the same posterior mean and variance as the label would.
        """
        xp, (low, high) = namespace(mean), self._interval(labels)
        if low is high:
            return low + xp.zeros_like(mean), xp.zeros_like(variance)
        deviation = xp.sqrt(variance)
        # Further from the interval, the site hardly changes, but rounding would spoil it.
        mean = xp.clip(mean, low - 5 * deviation, high + 5 * deviation)
        lower, upper = (low - mean) / deviation, (high - mean) / deviation
        upper = xp.where(low == high, lower + 1, upper)
        mass = _normal_mass(lower, upper)
        at_lower, at_upper = (xp.exp(normal_log_density(end, 0, 1)) for end in (lower, upper))
        mean_shift = (at_lower - at_upper) / mass
        variance_drop = xp.clip(
            mean_shift**2 + (upper * at_upper - lower * at_lower) / mass, 1e-3, 1 - 1e-4
        )
        return (
            xp.where(low == high, low, mean + deviation * mean_shift / variance_drop),
            xp.where(low == high, 0, variance * (1 - variance_drop) / variance_drop),
        )

    def cdf(self, mean: Array, variance: Array, y: Array) -> Array:
        """Returns the probability that the label is at most `y`."""
        xp = namespace(mean)
        below = special(mean).ndtr((self.cell(y)[1] - mean) / xp.sqrt(variance))
        return xp.where(y < self.lowest, 0, xp.where(y >= self.highest, 1, below))

    def expected(self, mean: Array, variance: Array) -> Array:
        """Returns the label's mean."""
        xp = namespace(mean)
        if math.isinf(self.highest - self.lowest):
            variance = xp.minimum(variance, self.most_variance)
        nodes = xp.asarray(_NODES, mean.dtype).reshape(-1, *[1] * mean.ndim)
        weights = xp.asarray(_NODE_WEIGHTS / _NODE_WEIGHTS.sum(), mean.dtype)
        return xp.tensordot(weights, self.inverse(mean + xp.sqrt(variance) * nodes), 1)

    def bracket(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """Returns two latent values between which to search for the label's quantiles."""
        reach = 7 * namespace(variance).sqrt(variance)
        return mean - reach, mean + reach

    def deviance(self, y: Array, predicted: Array) -> Array:
        """Returns the error of predicted means: squared, or a Poisson, Tweedie or gamma deviance.

        Each is least, on average, at the true mean.
        """
        xp, power = namespace(y, predicted), self.variance_power
        if power == 0:
            return xp.square(y - predicted)
        least = self.unwarp(self.center) * 1e-6 + LEAST_PROBABILITY
        y, predicted = xp.maximum(y, least), xp.maximum(predicted, least)
        if power == 1:
            return 2 * (y * xp.log(y / predicted) - y + predicted)
        if power == 2:
            return 2 * (y / predicted - xp.log(y / predicted) - 1)
        rising = (predicted ** (2 - power) - y ** (2 - power)) / (2 - power)
        return 2 * (rising - y * (predicted ** (1 - power) - y ** (1 - power)) / (1 - power))

    def error(self, labels: Labels, predicted: Array) -> Array:
        """Returns the `deviance`, which is 0 for a prediction that satisfies a bound."""
        y, sides = labels
        if sides is not None:
            predicted = namespace(predicted).where(sides * (predicted - y) > 0, y, predicted)
        return self.deviance(y, predicted)

    @property
    def has_extra_zeros(self) -> bool:
        """Tells whether some labels may be 0 whatever their latent value is."""
        return self.has_atoms and self.lowest == 0

    def _interval(self, labels: Labels) -> tuple[Array, Array]:
        """Returns each label's `cell`, opened on one side if the label is only a bound."""
        low, high = self.cell(labels.values)
        if labels.sides is None:
            return low, high
        xp = namespace(low, labels.sides)
        return xp.where(labels.sides < 0, -FAR, low), xp.where(labels.sides > 0, FAR, high)


def _normal_mass(lower: Array, upper: Array) -> Array:
    """Returns the standard normal's probability between `lower` and `upper`.

    It works in the lower tail, by symmetry, since the CDF loses its precision near 1.
    """
    sign = namespace(lower).where(lower + upper > 0, -1, 1)
    ndtr = special(lower).ndtr
    return sign * (ndtr(sign * upper) - ndtr(sign * lower)) + LEAST_PROBABILITY
