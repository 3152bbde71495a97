"""Picks the candidates that a belief makes most worth measuring, one by one or as a batch."""

import abc
import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
import scipy

# A batch's later picks average over this many possible outcomes of its earlier ones.
_FANTASIES = 256
# A batch of chances gives up this many expected hits to lower the variance of its hits by one.
_RISK_AVERSION = 0.5
# Beyond this many standard deviations, an expected improvement would round to 0.
_HOPELESS = 30
_TINY = 1e-12


class Belief(abc.ABC):
    """Is the base of what is believed about some candidates, for one goal."""

    @abc.abstractmethod
    def gains(self) -> np.ndarray:
        """Returns what each candidate is worth, if it is the only one that is measured."""

    @abc.abstractmethod
    def later_gains(self, picks: list[int]) -> Iterator[np.ndarray]:
        """Yields what each is worth beside the `picks`, to which the caller adds one each time."""

    def batch(self, count: int, identities: np.ndarray) -> list[int]:
        """Picks greedily. A candidate with an earlier pick's identity is a last resort."""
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
    """Is a mixture of normal beliefs about how far each label would beat the best so far.

    A candidate is worth its expected improvement (Jones, Schonlau and Welch, 1998).

    Attributes:
        weights: Those of the components.
        gaps, deviations: The means and standard deviations, `[components, candidates]`.
        covariance: Computes that of the candidates' noiseless values, and their noise variances.
            Only their proportions are used.
    """

    weights: np.ndarray
    gaps: np.ndarray
    deviations: np.ndarray
    covariance: Callable[[], tuple[np.ndarray, np.ndarray]]

    def gains(self) -> np.ndarray:
        return self.weights @ expected_improvement(self.gaps, self.deviations)

    def later_gains(self, picks: list[int]) -> Iterator[np.ndarray]:
        """Imagines outcomes of the picks, and takes the expected improvement after each of them.

        The noise is left out, or a batch would measure one place again and again in hope of luck.
        """
        random, levels = np.random.default_rng(0), (np.arange(_FANTASIES) + 0.5) / _FANTASIES
        drawn = np.searchsorted(self.weights.cumsum(), levels * self.weights.sum())
        gaps, deviations = self.gaps[drawn], self.deviations[drawn]
        left, best = _correlation(*self.covariance()), np.zeros((_FANTASIES, 1))
        while True:
            column = _observe(left, picks[-1])
            gaps += deviations * column * random.permutation(scipy.special.ndtri(levels))[:, None]
            best = np.maximum(best, gaps[:, picks[-1], None])
            remaining = deviations * np.sqrt(left.diagonal().clip(_TINY))
            yield expected_improvement(gaps - best, remaining).mean(0)


@dataclasses.dataclass(frozen=True)
class Hits(Belief):
    """Holds each candidate's chance of being in the class that is sought.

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
    """Holds the covariance of the candidates' noiseless values, and each label's noise variance.

    A candidate is worth the variance that its label takes from all others (Cohn, 1996).
    """

    covariance: np.ndarray
    noise: np.ndarray

    def gains(self) -> np.ndarray:
        return _variance_removed(self.covariance + np.diag(self.noise))

    def later_gains(self, picks: list[int]) -> Iterator[np.ndarray]:
        left = self.covariance + np.diag(self.noise)
        while True:
            _observe(left, picks[-1])
            yield _variance_removed(left)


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
    own = covariance.diagonal()
    return (np.square(covariance).sum(0) - np.square(own)) / own.clip(_TINY)
