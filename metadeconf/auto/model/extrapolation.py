"""Adds predictive variance for inputs outside the training range, and for unseen group levels."""

import dataclasses

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.base.codec import Stored
from metadeconf.gp.distributions import Predictive


@dataclasses.dataclass(frozen=True)
class Extrapolation(Stored):
    """Widens the predictive distribution of query rows that are unlike the training rows.

    Beyond its range in training and in the support set, each input is given an unknown linear
    effect, so the added standard deviation grows with the distance.

    Attributes:
        inputs: The indices of the inputs whose range is checked.
        lowest, highest: Their range in training.
        spans: How many of the last `inputs` are times relative to the support set. They are not
            checked for a task without support rows.
        codes: The index of the input that holds each grouping column's level.
        level_variances: The variance `[groupings, targets]` that an unseen level adds to what the
            blend already allows for.
        slope: The prior standard deviation of the unknown effect, in standardised latent labels for
            each standard deviation of an input. The default is a rule of thumb.
    """

    inputs: list[int]
    lowest: list[float]
    highest: list[float]
    spans: int
    codes: list[int]
    level_variances: np.ndarray
    slope: float = 0.75

    def excess(self, episodes: Episodes) -> np.ndarray:
        """Returns the standard deviations by which each of a query's `inputs` is out of range.

        They are `[tasks, rows, inputs]`.
        """
        if not self.inputs:
            return np.zeros((*episodes.query.mask.shape, 0))
        support, query = (
            np.nan_to_num(rows.x[..., self.inputs]).astype(float) for rows in episodes
        )
        real = episodes.support.mask[..., None]
        lowest = np.minimum(self.lowest, support.min(1, where=real, initial=np.inf, keepdims=True))
        highest = np.maximum(
            self.highest, support.max(1, where=real, initial=-np.inf, keepdims=True)
        )
        beyond = query - np.clip(query, lowest, highest)
        beyond[~real.any((1, 2)), :, len(self.inputs) - self.spans :] = 0
        return np.abs(beyond)

    def widened(self, distribution: Predictive, episodes: Episodes) -> Predictive:
        """Returns the `distribution` with the extra variance added on the latent scale."""
        new_levels = (episodes.query.x[..., self.codes] < 0) @ self.level_variances
        distances = np.linalg.norm(self.excess(episodes), axis=-1, keepdims=True)
        variances = np.square(self.slope * distances) + new_levels
        variances = distribution.variances + variances.reshape(len(variances), 1, -1)
        return dataclasses.replace(distribution, variances=variances)
