"""What meta-learners and references have in common once they are fitted."""

from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from metadeconf.base.episodes import Episodes

LEVEL = 0.95
# No class gets less, so that one surprise cannot make a log loss infinite.
LEAST_CHANCE = 1e-6


class Prediction(NamedTuple):
    """Holds a predictor's answers for the query rows.

    Attributes:
        values: `[tasks, rows, N]`: each target's number, or each class's probability.
        bounds: `[tasks, rows, N, 2]`: the ends of intervals at `LEVEL`, or None.
    """

    values: np.ndarray
    bounds: np.ndarray | None = None


class Predictor(Protocol):
    """A predictor sees prepared episodes, which have one target or one set of classes."""

    def __call__(self, episodes: Episodes, bounds: bool = False) -> Prediction:
        """Adapts to each support set, and predicts its queries without reading their labels.

        Intervals cost more than values, so they come only if `bounds` asks and the method has them.
        """

    def to_dict(self) -> dict[str, Any]:
        """Returns all that the predictor consists of, as plain values and NumPy arrays."""

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Undoes `to_dict`."""


class Stage(NamedTuple):
    """A predictor at one point of its training. Cross-validation decides which point is best.

    Attributes:
        steps: The outer steps, or the boosting rounds, so far.
        cut_short: Whether the time ran out before this stage was reached.
        checkpoint: What training needs to go on from here.
    """

    predictor: Predictor
    steps: int = 0
    cut_short: bool = False
    checkpoint: dict[str, np.ndarray] | None = None


def dense_labels(y: np.ndarray, ways: int | None) -> np.ndarray:
    """Numbers as they are, and classes as one-hot rows."""
    return np.eye(ways)[y] if ways else np.asarray(y, float)


def as_chances(scores: np.ndarray) -> np.ndarray:
    """Makes probabilities of a regression on one-hot labels."""
    positive = np.maximum(scores, LEAST_CHANCE)
    return positive / positive.sum(-1, keepdims=True)
