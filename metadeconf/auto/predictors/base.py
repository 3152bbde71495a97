"""The `Predictor` interface, and helpers that turn point predictions into distributions."""

import abc
import dataclasses

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.base.codec import Stored
from metadeconf.gp.distributions import LEAST_CHANCE, Categorical, Distribution, Predictive
from metadeconf.gp.likelihoods import Normal

# The customary coverage of a prediction interval, and the quantiles at the interval's two ends.
LEVEL = 0.95
END_LEVELS = ((1 - LEVEL) / 2, (1 + LEVEL) / 2)


class Predictor(Stored, abc.ABC):
    """The base class of a fitted model, which is a frozen dataclass.

    Preparation, calibration, ensembles and blends are predictors that wrap other predictors.
    """

    @abc.abstractmethod
    def predict(self, episodes: Episodes) -> Distribution:
        """Adapts to each support set, and predicts its queries without reading their labels."""

    def with_ways(self, ways: int) -> "Predictor":
        """Returns a copy that tells `ways` classes apart, for a task with more than training had.

        It applies only where each task brings its own classes. A model whose number of classes is
        fixed raises an `InputError`.
        """
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Stage(Stored):
    """A snapshot of a predictor during training. Cross-validation picks the best one.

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


def distribution_around(values: np.ndarray, variances: np.ndarray | float = 0.05) -> Predictive:
    """Returns a predictive distribution centred on latent predictions `[tasks, rows, 1]`.

    It is a mixture of two normals, a narrow core and a heavy tail, whose total variance is about
    `variances`. Calibration later fits the variance of each.
    """
    means = np.asarray(values, float).mT.repeat(2, axis=1)
    weights = np.broadcast_to([[0.85], [0.15]], means.shape)
    variances = np.broadcast_to(variances, values.shape).mT * np.array([[0.6], [3.3]])
    return Predictive(Normal(), weights, means, variances, np.zeros(values.shape[:2]))


def from_regression(values: np.ndarray, ways: int | None) -> Distribution:
    """Turns a regression's outputs into a distribution: of classes if `ways`, else of numbers."""
    return Categorical(as_chances(values)) if ways else distribution_around(values)


def dense_labels(y: np.ndarray, ways: int | None) -> np.ndarray:
    """Returns numbers as they are, and classes as one-hot rows."""
    return np.eye(ways)[y] if ways else np.asarray(y, float)


def as_chances(scores: np.ndarray) -> np.ndarray:
    """Clips and normalises the outputs of a regression on one-hot labels into probabilities."""
    positive = np.maximum(scores, LEAST_CHANCE)
    return positive / positive.sum(-1, keepdims=True)
