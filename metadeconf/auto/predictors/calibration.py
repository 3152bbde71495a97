"""Predictors that make another's probabilities mean what they say. `selection` fits them."""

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
    """Is the base of a map from a method's distribution to a better one."""

    def __call__(self, made: Distribution, episodes: Episodes) -> Distribution:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Calibrated(Predictor):
    """Applies the calibrations in turn."""

    predictor: Predictor
    calibrations: list[Calibration]

    def predict(self, episodes: Episodes) -> Distribution:
        made = self.predictor.predict(episodes)
        for calibration in self.calibrations:
            made = calibration(made, episodes)
        return made

    def with_ways(self, ways: int) -> "Calibrated":
        return Calibrated(self.predictor.with_ways(ways), self.calibrations)


@dataclasses.dataclass(frozen=True)
class LatentCalibration(Calibration):
    """Moves and scales a distribution of numbers, for each band of support sizes.

    Attributes:
        settings: `[bands, 4, targets]`, each as `adjusted` takes them.
        edges: As in `Blend`.
    """

    settings: np.ndarray
    edges: list[int]

    def __call__(self, made: Distribution, episodes: Episodes) -> Distribution:
        assert isinstance(made, Predictive)
        return adjusted(made, self.settings[bands_of(episodes, self.edges)])


def adjusted(made: Predictive, settings: np.ndarray) -> Predictive:
    """Applies settings `[tasks, 4, targets]`. With zeros, nothing changes.

    They are a shift of the latent means, a change of their slope, and the logarithms of factors on
    the variances of the core and of the tail.
    """
    components, labels = made.means.shape[1:]
    shift, slope, *factors = np.tile(settings, labels // settings.shape[-1]).swapaxes(0, 1)[
        :, :, None
    ]
    factor = np.exp(np.concatenate(factors, axis=1)).repeat(components // 2, axis=1)
    return made.moved(shift + slope * made.means, factor)


@dataclasses.dataclass(frozen=True)
class RatingClasses(Calibration):
    """Turns a rating's distribution into the probability of each class with these `values`."""

    values: list[float]

    def __call__(self, made: Distribution, episodes: Episodes) -> Distribution:
        assert isinstance(made, Predictive)
        below = [made.cdf(np.full(made.zeros.shape, value, float)) for value in sorted(self.values)]
        chances = np.diff(np.stack(below, axis=-1), prepend=0)
        return Categorical(as_chances(chances[..., np.argsort(np.argsort(self.values))]))


@dataclasses.dataclass(frozen=True)
class ClassCalibration(Calibration):
    """Maps class probabilities to better ones.

    Attributes:
        base_rates: Each class's share of the training rows. None if tasks bring their own classes.
        fills_classes: Whether the method can predict a class that the support set lacks. If not,
            such a class starts from its base rate, divided by one more than the support rows.
        slopes, intercepts: A multinomial logit on the three `evidence` terms.
        doubt: This share of every prediction is the base rate, since no model is ever as sure as it
            can claim.
    """

    base_rates: Sequence[float] | None
    fills_classes: bool
    slopes: Sequence[float] = (1.0, 0.0, 0.0)
    intercepts: Sequence[float] | float = 0.0
    doubt: float = 1e-3

    def __call__(self, made: Distribution, episodes: Episodes) -> Distribution:
        terms = self.evidence(made.mean(), episodes.support)
        chances = scipy.special.softmax(terms @ np.array(self.slopes) + self.intercepts, axis=-1)
        floor = np.array(self.base_rates or [1 / chances.shape[-1]])
        return Categorical((1 - self.doubt) * chances + self.doubt * floor)

    def evidence(self, chances: np.ndarray, support: Rows) -> np.ndarray:
        """Returns each row's log probability of each class.

        Where the support set lacks the class, it adds that again, and a 1.
        """
        absent = np.zeros((len(chances), 1, chances.shape[-1]), bool)
        if self.base_rates:
            held = (support.y[..., None] == np.arange(chances.shape[-1])) & support.mask[..., None]
            absent, sizes = ~held.any(1, keepdims=True), support.mask.sum(1)[:, None, None]
            if not self.fills_classes:
                chances = as_chances(np.where(absent, self.base_rates / (sizes + 1), chances))
            absent = absent & (sizes > 0)  # An empty support set is no evidence against a class.
        logs = np.log(np.maximum(chances, LEAST_CHANCE))
        return np.stack(np.broadcast_arrays(logs, absent * logs, absent), axis=-1)
