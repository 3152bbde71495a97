"""Calibrations, which correct a predictor's probabilities. `selection` fits them."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy

from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.auto.predictors.base import Predictor, as_chances
from metadeconf.auto.predictors.ensembles import bands_of
from metadeconf.base.codec import Stored
from metadeconf.gp.distributions import LEAST_CHANCE, Categorical, Distribution, Predictive


class Calibration(Stored):
    """The base class of a map from a predicted distribution to a better calibrated one."""

    def __call__(self, distribution: Distribution, episodes: Episodes) -> Distribution:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Calibrated(Predictor):
    """Wraps a predictor, and applies the `calibrations` to its distribution in turn."""

    predictor: Predictor
    calibrations: list[Calibration]

    def predict(self, episodes: Episodes) -> Distribution:
        distribution = self.predictor.predict(episodes)
        for calibration in self.calibrations:
            distribution = calibration(distribution, episodes)
        return distribution

    def with_ways(self, ways: int) -> "Calibrated":
        return Calibrated(self.predictor.with_ways(ways), self.calibrations)


@dataclasses.dataclass(frozen=True)
class LatentCalibration(Calibration):
    """Shifts and scales a distribution of numbers on its latent scale.

    Attributes:
        settings: `[bands, 4, targets]`: what `adjusted` takes, for each band of support set sizes.
        edges: The numbers of support rows at which the second and later bands begin.
    """

    settings: np.ndarray
    edges: list[int]

    def __call__(self, distribution: Distribution, episodes: Episodes) -> Distribution:
        assert isinstance(distribution, Predictive)
        return adjusted(distribution, self.settings[bands_of(episodes, self.edges)])


def adjusted(distribution: Predictive, settings: np.ndarray) -> Predictive:
    """Returns the distribution with its latent means and variances corrected.

    `settings` is `[tasks, 4, targets]`. The four are a shift of the means, a change of their slope,
    and the logarithms of factors on the variances of the core and of the tail. With zeros, nothing
    changes.
    """
    components, labels = distribution.means.shape[1:]
    shift, slope, *factors = np.tile(settings, labels // settings.shape[-1]).swapaxes(0, 1)[
        :, :, None
    ]
    factor = np.exp(np.concatenate(factors, axis=1)).repeat(components // 2, axis=1)
    return distribution.moved(shift + slope * distribution.means, factor)


@dataclasses.dataclass(frozen=True)
class RatingClasses(Calibration):
    """Turns a rating's distribution into class probabilities. `values` has each class's rating."""

    values: list[float]

    def __call__(self, distribution: Distribution, episodes: Episodes) -> Distribution:
        assert isinstance(distribution, Predictive)
        below = [
            distribution.cdf(np.full(distribution.zeros.shape, value, float))
            for value in sorted(self.values)
        ]
        chances = np.diff(np.stack(below, axis=-1), prepend=0)
        return Categorical(as_chances(chances[..., np.argsort(np.argsort(self.values))]))


@dataclasses.dataclass(frozen=True)
class ClassCalibration(Calibration):
    """Recalibrates class probabilities by multinomial logistic regression.

    Attributes:
        base_rates: Each class's share of the training rows. None if tasks bring their own classes.
        fills_classes: Whether the method can predict a class that the support set lacks. If not,
            such a class starts from its base rate, divided by one more than the support rows.
        slopes, intercepts: The regression's coefficients, for the three features of `evidence` and
            for each class.
        doubt: The weight with which the base rates are mixed into every prediction, so that no
            class is ever ruled out.
    """

    base_rates: Sequence[float] | None
    fills_classes: bool
    slopes: Sequence[float] = (1.0, 0.0, 0.0)
    intercepts: Sequence[float] | float = 0.0
    doubt: float = 1e-3

    def __call__(self, distribution: Distribution, episodes: Episodes) -> Distribution:
        terms = self.evidence(distribution.mean(), episodes.support)
        chances = scipy.special.softmax(terms @ np.array(self.slopes) + self.intercepts, axis=-1)
        floor = np.array(self.base_rates or [1 / chances.shape[-1]])
        return Categorical((1 - self.doubt) * chances + self.doubt * floor)

    def evidence(self, chances: np.ndarray, support: Rows) -> np.ndarray:
        """Returns the regression's three features, `[tasks, rows, classes, 3]`.

        The first is the log probability of the class. Where the support set lacks the class, the
        second is that again and the third is 1; elsewhere both are 0.
        """
        absent = np.zeros((len(chances), 1, chances.shape[-1]), bool)
        if self.base_rates:
            in_support = (support.y[..., None] == np.arange(chances.shape[-1])) & support.mask[
                ..., None
            ]
            absent, sizes = ~in_support.any(1, keepdims=True), support.mask.sum(1)[:, None, None]
            if not self.fills_classes:
                chances = as_chances(np.where(absent, self.base_rates / (sizes + 1), chances))
            absent = absent & (sizes > 0)  # An empty support set is no evidence against a class.
        logs = np.log(np.maximum(chances, LEAST_CHANCE))
        return np.stack(np.broadcast_arrays(logs, absent * logs, absent), axis=-1)
