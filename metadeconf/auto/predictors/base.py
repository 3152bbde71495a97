"""What all predictors have in common."""

import abc
import dataclasses

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.base.codec import Stored
from metadeconf.gp.distributions import LEAST_CHANCE, Categorical, Distribution, Predictive
from metadeconf.gp.likelihoods import Normal

# The probability that an interval holds its label.
LEVEL = 0.95
END_LEVELS = ((1 - LEVEL) / 2, (1 + LEVEL) / 2)


class Predictor(Stored, abc.ABC):
    """Is the base of a fitted model, which is a frozen dataclass.

    Preparation, calibration, ensembles and blends are predictors that wrap other predictors.
    """

    @abc.abstractmethod
    def predict(self, episodes: Episodes) -> Distribution:
        """Adapts to each support set, and predicts its queries without reading their labels."""

    def with_ways(self, ways: int) -> "Predictor":
        """Returns a copy for tasks that bring their own classes, and more than in training."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Stage(Stored):
    """Holds a predictor at one point of its training. Cross-validation finds the best point.

    Attributes:
        steps: The outer steps, or the boosting rounds, so far.
        cut_short: Whether the time ran out before this stage was reached.
        checkpoint: What training needs to go on from here.
        seconds: The time that it took to get here.
    """

    predictor: Predictor
    steps: int = 0
    cut_short: bool = False
    checkpoint: dict[str, np.ndarray] | None = None
    seconds: float = 0.0


def around(values: np.ndarray, variances: np.ndarray | float = 0.05) -> Predictive:
    """Returns a distribution for a method's latent predictions `[tasks, rows, 1]`.

    It has a core and a heavy tail, whose variances calibration then fits.
    """
    means = np.asarray(values, float).mT.repeat(2, axis=1)
    weights = np.broadcast_to([[0.85], [0.15]], means.shape)
    variances = np.broadcast_to(variances, values.shape).mT * np.array([[0.6], [3.3]])
    return Predictive(Normal(), weights, means, variances, np.zeros(values.shape[:2]))


def from_regression(values: np.ndarray, ways: int | None) -> Distribution:
    """Returns the distribution for a regression on numbers, or on one-hot classes."""
    return Categorical(as_chances(values)) if ways else around(values)


def dense_labels(y: np.ndarray, ways: int | None) -> np.ndarray:
    """Returns numbers as they are, and classes as one-hot rows."""
    return np.eye(ways)[y] if ways else np.asarray(y, float)


def as_chances(scores: np.ndarray) -> np.ndarray:
    """Makes probabilities of a regression on one-hot labels."""
    positive = np.maximum(scores, LEAST_CHANCE)
    return positive / positive.sum(-1, keepdims=True)
