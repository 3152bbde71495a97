"""The variance of a prediction for what training never showed: a far input, or a new level."""

import dataclasses

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.base.codec import Stored
from metadeconf.gp.distributions import Predictive


@dataclasses.dataclass(frozen=True)
class Extrapolation(Stored):
    """Beyond what training and the support set have shown, each input has an unknown slope.

    Attributes:
        inputs: The inputs that are watched.
        lowest, highest: Their range in training.
        spans: How many of the last ones are times since the support set, which needs support rows.
        codes, level_variances: Each grouping's input, and for each target the variance that a new
            level adds to what the blend already allows for.
        slope: The standard deviation of that slope, in standardised latent labels for each
            standard deviation of an input.
    """

    inputs: list[int]
    lowest: list[float]
    highest: list[float]
    spans: int
    codes: list[int]
    level_variances: np.ndarray
    slope: float = 0.75

    def excess(self, episodes: Episodes) -> np.ndarray:
        """Tells how far each query row lies outside, in standard deviations, `[tasks, rows]`."""
        if not self.inputs:
            return np.zeros(episodes.query.mask.shape)
        known, asked = (np.nan_to_num(rows.x[..., self.inputs]).astype(float) for rows in episodes)
        real = episodes.support.mask[..., None]
        lowest = np.minimum(self.lowest, known.min(1, where=real, initial=np.inf, keepdims=True))
        highest = np.maximum(self.highest, known.max(1, where=real, initial=-np.inf, keepdims=True))
        beyond = asked - np.clip(asked, lowest, highest)
        beyond[~real.any((1, 2)), :, len(self.inputs) - self.spans :] = 0
        return np.linalg.norm(beyond, axis=-1)

    def widened(self, made: Predictive, episodes: Episodes) -> Predictive:
        new_levels = (episodes.query.x[..., self.codes] < 0) @ self.level_variances
        variances = np.square(self.slope * self.excess(episodes))[..., None] + new_levels
        variances = made.variances + variances.reshape(len(variances), 1, -1)
        return dataclasses.replace(made, variances=variances)
