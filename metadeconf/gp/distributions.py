"""Predictive distributions: of classes, and of numbers under a likelihood."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from metadeconf.gp.arrays import Array, log_sum_exp, namespace, repeat
from metadeconf.gp.likelihoods.base import LEAST_PROBABILITY, Labels, Likelihood

# Bisection narrows a range by 2²⁴, about 17 million. That is enough to find a count of 100,000
# exactly, or a number to a millionth of its spread.
_BISECTIONS = 24
# The floor on a class's probability, so that one surprise cannot make a log loss infinite. The
# value is a rule of thumb, which caps a label's loss at about 14.
LEAST_CHANCE = 1e-6


class Distribution(abc.ABC):
    """The base of what a predictor returns: a predictive distribution for each query label.

    A subclass is a dataclass, whose arrays have the tasks on their first axis.
    """

    @abc.abstractmethod
    def mean(self) -> Array:
        """Returns each label's mean. For classes, that is each class's probability."""

    def quantile(self, level: float) -> Array:
        """Returns each label's quantile: the least value whose CDF reaches `level`."""
        raise NotImplementedError

    def log_prob(self, labels: Labels) -> Array:
        """Returns each label's log density, or its log probability if it is discrete or a bound."""
        raise NotImplementedError

    def sample(self, random: np.random.Generator) -> Array:
        """Draws each label once, independently of the others."""
        return self.quantile(random.random(self.mean().shape))  # type: ignore[arg-type]

    @classmethod
    def mixture(cls, parts: Sequence[Self], weights: Sequence[Array]) -> Self:
        """Mixes distributions, with weights `[tasks, 1]` that add up to 1."""
        raise NotImplementedError

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        """Averages distributions of one form, such as those of an ensemble's members."""
        return cls.mixture(parts, [np.full((1, 1), 1 / len(parts))] * len(parts))

    @classmethod
    def blended(cls, parts: Sequence[Self], weights: np.ndarray) -> Self:
        """Mixes distributions with weights `[tasks, parts]`, skipping parts of zero weight."""
        used = np.flatnonzero(weights.any(0)).tolist()
        return cls.mixture(
            [parts[index] for index in used], [weights[:, [index]] for index in used]
        )

    def for_tasks(self, tasks: Any) -> Self:
        """Returns the distributions of the tasks that an index or a mask selects."""
        return self.combined([self], lambda arrays: arrays[0][tasks])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Concatenates the distributions of several batches along the axis of tasks."""
        return parts[0].combined(parts, np.concatenate)

    @staticmethod
    def combined(parts: Sequence[Any], combine: Callable[[list[Array]], Array]) -> Any:
        """Builds a distribution by applying `combine` to the parts' arrays, field by field."""
        names = (field.name for field in dataclasses.fields(parts[0]))
        fields = [name for name in names if isinstance(getattr(parts[0], name), np.ndarray)]
        arrays = {name: combine([getattr(part, name) for part in parts]) for name in fields}
        return dataclasses.replace(parts[0], **arrays)


@dataclasses.dataclass(frozen=True)
class Categorical(Distribution):
    """A distribution over classes, whose probabilities are `[tasks, rows, classes]`."""

    probabilities: Array

    def mean(self) -> Array:
        return self.probabilities

    def log_prob(self, labels: Labels) -> Array:
        probabilities = np.take_along_axis(self.probabilities, labels.values[..., None], axis=-1)[
            ..., 0
        ]
        return np.log(np.maximum(probabilities, LEAST_CHANCE))

    def sample(self, random: np.random.Generator) -> Array:
        return random.multinomial(1, self.probabilities).argmax(-1)

    @classmethod
    def mixture(cls, parts: Sequence[Self], weights: Sequence[Array]) -> Self:
        pairs = zip(parts, weights, strict=True)
        return cls(sum(weight[..., None] * part.probabilities for part, weight in pairs))


@dataclasses.dataclass(frozen=True)
class Predictive(Distribution):
    """The distribution of numeric labels: a mixture of normal latent values, and a likelihood.

    A latent value is a label on the standardised scale of `Likelihood.link`. The variances here
    include the noise, and those from `Prior.latent` do not.

    Attributes:
        likelihood: Says how a label arises from its latent value.
        weights, means, variances: The mixture's components, `[..., components, labels]`. For one
            method, the first half have its usual noise and the second half its heavy tails. A blend
            concatenates its methods' components.
        zeros: The probability of an extra zero (zero inflation), `[..., labels]`. The components
            share the rest.
    """

    likelihood: Likelihood
    weights: Array
    means: Array
    variances: Array
    zeros: Array

    def mean(self) -> Array:
        """Returns each label's mean. It is cached, since most likelihoods need a quadrature."""
        if "_mean" not in vars(self):  # Python 3.11's cached_property would make threads queue.
            expected = self.likelihood.expected(self.means, self.variances)
            vars(self)["_mean"] = (1 - self.zeros) * (self.weights * expected).sum(-2)
        return vars(self)["_mean"].copy()

    def cdf(self, y: Array) -> Array:
        """Returns the probability that each label is at most `y`."""
        return self.zeros * (y >= 0) + (1 - self.zeros) * self._components_cdf(y)

    def quantile(self, level: float) -> Array:
        xp, likelihood = namespace(self.means), self.likelihood
        mixture_level = (level - self.zeros) / (1 - self.zeros)

        def is_below(latent: Array) -> Array:
            return self._components_cdf(likelihood.inverse(latent)) < mixture_level

        # Components of negligible weight would only widen the search, and cost it precision.
        has_weight = self.weights > 1e-9
        lows, highs = likelihood.bracket(self.means, self.variances)
        ends = (
            xp.where(has_weight, lows, np.inf).min(-2),
            xp.where(has_weight, highs, -np.inf).max(-2),
        )
        quantiles = xp.where(mixture_level > 0, likelihood.inverse(_bisect(is_below, *ends)), 0)
        # Comparisons with NaN are false, so a prediction that diverged would get finite quantiles.
        return xp.where(xp.isnan(self.weights + self.means).any(-2), np.nan, quantiles)

    def log_prob(self, labels: Labels) -> Array:
        log_probs = self.latent_log_prob(labels) + self.likelihood.log_slope(labels)
        possible = self.likelihood.allows(labels.values)
        possible = possible if labels.sides is None else possible | (labels.sides != 0)
        return namespace(log_probs).where(possible, log_probs, -np.inf)

    def latent_log_prob(self, labels: Labels) -> Array:
        """Returns `log_prob` without the link's Jacobian term, which no prediction can change."""
        xp = namespace(self.means)
        aligned = Labels._make(None if field is None else field[..., None, :] for field in labels)
        by_component = self.likelihood.log_prob(self.means, self.variances, aligned)
        mixed = log_sum_exp(xp.log(self.weights + LEAST_PROBABILITY) + by_component, -2)
        if not self.likelihood.has_extra_zeros:
            return mixed
        return with_extra_zeros(mixed, self.zeros, labels)

    def moments(self) -> tuple[Array, Array]:
        """Returns the mean and the variance of each latent value."""
        mean = (self.weights * self.means).sum(-2)
        spread = self.variances + (self.means - mean[..., None, :]) ** 2
        return mean, (self.weights * spread).sum(-2)

    def moved(self, shift: Array = 0.0, factor: Array = 1.0) -> Self:
        """Adds to the latent means, and multiplies the latent variances."""
        return dataclasses.replace(
            self, means=self.means + shift, variances=self.variances * factor
        )

    def with_mean(self, mean: Array) -> Self:
        """Moves the latent values so that the labels have this mean, or the nearest they can."""
        start = self.likelihood.link(mean) - self.moments()[0]
        shift = _bisect(
            lambda trial: self.moved(trial[..., None, :]).mean() < mean, start - 6, start + 3
        )
        return self.moved(shift[..., None, :])

    @classmethod
    def mixture(cls, parts: Sequence[Self], weights: Sequence[Array]) -> Self:
        pairs = list(zip(parts, weights, strict=True))
        zeros = sum(weight * part.zeros for part, weight in pairs)
        shares = [
            (weight * (1 - part.zeros) / (1 - zeros))[..., None, :] * part.weights
            for part, weight in pairs
        ]
        means, variances = ([getattr(part, name) for part in parts] for name in _MOMENTS)
        joined = (np.concatenate(arrays, axis=-2) for arrays in (shares, means, variances))
        return cls(parts[0].likelihood, *joined, zeros)  # type: ignore[call-arg]

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        """Merges corresponding components by their moments, so that their number does not grow."""
        if len(parts) == 1:
            return parts[0]
        stacked = cls.combined(parts, np.stack)
        weights = stacked.weights + LEAST_PROBABILITY
        shares = weights / weights.sum(0)
        means = (shares * stacked.means).sum(0)
        variances = (shares * (stacked.variances + np.square(stacked.means - means))).sum(0)
        return cls(stacked.likelihood, weights.mean(0), means, variances, stacked.zeros.mean(0))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Concatenates batches, padding those with fewer components with ones of zero weight."""
        most = max(part.means.shape[-2] for part in parts)

        def filled(part: Any) -> Any:
            padding = ((0, 0), (0, most - part.means.shape[-2]), (0, 0))
            moments = {name: np.pad(getattr(part, name), padding, "edge") for name in _MOMENTS}
            return dataclasses.replace(part, weights=np.pad(part.weights, padding), **moments)

        return super().joined(list(map(filled, parts)))

    def _components_cdf(self, y: Array) -> Array:
        """Returns the mixture's CDF at `y`, without the extra zeros."""
        below = self.likelihood.cdf(self.means, self.variances, y[..., None, :])
        return (self.weights * below).sum(-2)


# The fields of `Predictive` that hold its components' moments.
_MOMENTS = ("means", "variances")


def _bisect(is_below: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Finds, by bisection, the least value from `low` to `high` at which `is_below` is False."""

    def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
        xp, middle = namespace(*ends), (ends[0] + ends[1]) / 2
        below = is_below(middle)
        return xp.where(below, middle, ends[0]), xp.where(below, ends[1], middle)

    return repeat(_BISECTIONS, halve, (low, high))[1]


def with_extra_zeros(log_probs: Array, zeros: Array, labels: Labels) -> Array:
    """Adds zero inflation to log probabilities: a label is 0 with probability `zeros` anyway."""
    xp, (y, sides) = namespace(log_probs), labels
    may_be_zero = y == 0 if sides is None else (y == 0) | (sides < 0)
    ordinary = log_probs + xp.log1p(-zeros)
    return xp.where(
        may_be_zero, xp.logaddexp(ordinary, xp.log(zeros + LEAST_PROBABILITY)), ordinary
    )
