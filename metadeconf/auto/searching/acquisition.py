"""Acquisition functions, which score candidates and pick a batch of them greedily."""

import abc
import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
import scipy

# A batch's later picks average over this many simulated outcomes (fantasies) of its earlier ones.
_FANTASIES = 256
# The penalty, in expected hits, for each unit of a candidate's covariance with an earlier pick.
_RISK_AVERSION = 0.5
# Standard scores are clipped at minus this, since near -38 the normal density underflows to 0.
_HOPELESS = 30
# A floor for variances, which keeps divisions finite.
_TINY = 1e-12


class Belief(abc.ABC):
    """The base of a posterior over candidates, together with its acquisition function."""

    @abc.abstractmethod
    def gains(self) -> np.ndarray:
        """Returns each candidate's acquisition value, if it alone is measured next."""

    @abc.abstractmethod
    def later_gains(self, picks: list[int]) -> Iterator[np.ndarray]:
        """Yields acquisition values given the `picks`, to which the caller adds one each time."""

    def batch(self, count: int, identities: np.ndarray) -> list[int]:
        """Picks up to `count` candidates greedily. A copy of an earlier pick is a last resort."""
        picks: list[int] = []
        gains, later, repeats = self.gains(), self.later_gains(picks), np.zeros(len(identities))
        while len(picks) < min(count, len(identities)):
            gains = next(later) if picks else gains
            picks.append(int(np.lexsort((-gains, repeats))[0]))
            repeats[identities == identities[picks[-1]]] += 1
            repeats[picks[-1]] = np.inf
        return picks


@dataclasses.dataclass(frozen=True)
class Improvement(Belief):
    """Scores candidates by expected improvement (Jones, Schonlau and Welch, 1998).

    The amount by which each label would beat the best so far is a mixture of normals.

    Attributes:
        weights: The weights of the mixture's components.
        gaps, deviations: Their means and standard deviations, `[components, candidates]`.
        covariance: Computes the covariance of the candidates' noiseless values, and their noise
            variances. Their common scale does not matter.
    """

    weights: np.ndarray
    gaps: np.ndarray
    deviations: np.ndarray
    covariance: Callable[[], tuple[np.ndarray, np.ndarray]]

    def gains(self) -> np.ndarray:
        return self.weights @ expected_improvement(self.gaps, self.deviations)

    def later_gains(self, picks: list[int]) -> Iterator[np.ndarray]:
        """Simulates outcomes of the picks, and averages the expected improvement after them.

        The noise is left out, or a batch would measure one place again and again in hope of luck.
        """
        random, levels = np.random.default_rng(0), (np.arange(_FANTASIES) + 0.5) / _FANTASIES
        drawn = np.searchsorted(self.weights.cumsum(), levels * self.weights.sum())
        gaps, deviations = self.gaps[drawn], self.deviations[drawn]
        remaining_covariance, best = _correlation(*self.covariance()), np.zeros((_FANTASIES, 1))
        while True:
            column = _observe(remaining_covariance, picks[-1])
            gaps += deviations * column * random.permutation(scipy.special.ndtri(levels))[:, None]
            best = np.maximum(best, gaps[:, picks[-1], None])
            remaining = deviations * np.sqrt(remaining_covariance.diagonal().clip(_TINY))
            yield expected_improvement(gaps - best, remaining).mean(0)


@dataclasses.dataclass(frozen=True)
class Hits(Belief):
    """Scores candidates by their probability of being a hit, that is, in the class that is sought.

    A batch seeks many hits, and avoids candidates that would all fail together.
    """

    chances: np.ndarray
    covariance: Callable[[], tuple[np.ndarray, np.ndarray]]

    def gains(self) -> np.ndarray:
        return self.chances

    def later_gains(self, picks: list[int]) -> Iterator[np.ndarray]:
        deviations = np.sqrt(self.chances * (1 - self.chances))
        covariance = np.outer(deviations, deviations) * _correlation(*self.covariance())
        while True:
            yield self.chances - _RISK_AVERSION * covariance[picks].max(0)


@dataclasses.dataclass(frozen=True)
class Information(Belief):
    """Scores a candidate by the variance that its label removes from all others (Cohn, 1996).

    Attributes:
        covariance: The covariance of the candidates' noiseless values.
        noise: Each label's noise variance.
    """

    covariance: np.ndarray
    noise: np.ndarray

    def gains(self) -> np.ndarray:
        return _variance_removed(self.covariance + np.diag(self.noise))

    def later_gains(self, picks: list[int]) -> Iterator[np.ndarray]:
        remaining_covariance = self.covariance + np.diag(self.noise)
        while True:
            _observe(remaining_covariance, picks[-1])
            yield _variance_removed(remaining_covariance)


def expected_improvement(gaps: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """Returns the mean of the positive part of a normal value."""
    scores = np.maximum(gaps / deviations, -_HOPELESS)
    density = np.exp(-np.square(scores) / 2) / np.sqrt(2 * np.pi)
    return deviations * (scores * scipy.special.ndtr(scores) + density)


def _correlation(covariance: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Divides the covariance of noiseless values by the standard deviations of their labels."""
    deviations = np.sqrt((covariance.diagonal() + noise).clip(_TINY))
    return covariance / np.outer(deviations, deviations)


def _observe(covariance: np.ndarray, place: int) -> np.ndarray:
    """Conditions a covariance on one of its values, in place, and returns the Cholesky column."""
    column = covariance[:, place] / np.sqrt(max(covariance[place, place], _TINY))
    covariance -= np.outer(column, column)
    return column


def _variance_removed(covariance: np.ndarray) -> np.ndarray:
    """Returns, for each value, how much observing it would lower the others' total variance."""
    variances = covariance.diagonal()
    return (np.square(covariance).sum(0) - np.square(variances)) / variances.clip(_TINY)
