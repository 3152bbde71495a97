"""What meta-learners and references have in common once they are fitted."""

from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from metadeconf.episodes import Episodes

LEVEL = 0.95


class Prediction(NamedTuple):
    """
    Attributes:
        values: `[tasks, rows, N]`: the number, or each class's probability.
        bounds: `[tasks, rows, 2]`: the ends of an interval at `LEVEL`, if the method has one.
    """

    values: np.ndarray
    bounds: np.ndarray | None = None


class Predictor(Protocol):
    def __call__(self, episodes: Episodes) -> Prediction:
        """Adapts to each support set, and predicts its queries without reading their labels."""

    def save(self, folder: Path) -> dict[str, Any]:
        """Stores what is large in `folder`, and returns the rest as plain values."""

    def with_ways(self, ways: int) -> "Predictor":
        """For tasks that bring their own classes, and more of them than in training."""
