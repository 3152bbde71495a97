"""Makes probabilities and intervals mean what they say, by fitting on out-of-fold predictions."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy

from metadeconf.auto.dataset.draws import ScoringSet
from metadeconf.auto.predictors.base import LEAST_CHANCE, LEVEL, as_chances
from metadeconf.base.episodes import Rows

# A few rows far outside a narrow interval should not widen all others without end.
_MOST_WIDENING = 100
_MOST_VALUES = 60_000
# The pull toward leaving probabilities as they are, in tasks' worth of evidence.
_CAUTION = 0.05
# This share of every prediction is the base rate, since no model is ever as sure as it can claim.
_DOUBT = 1e-3


@dataclasses.dataclass(frozen=True)
class Calibration:
    """Maps what a method predicts to class probabilities.

    Attributes:
        base_rates: Each class's share of the training rows. None if tasks bring their own classes.
        fills_classes: Whether the method can predict a class that the support set lacks. If not,
            such a class starts from its base rate, divided by one more than the support rows.
        ranks, cuts, steepness: For a method that predicts a rating as a number: each class's place
            in order, and an ordered logit from that number to the classes.
        slopes, intercepts: A multinomial logit on the three `_evidence` terms.
    """

    base_rates: Sequence[float] | None
    fills_classes: bool
    ranks: Sequence[int] = ()
    cuts: Sequence[float] = ()
    steepness: float = 1.0
    slopes: Sequence[float] = (1.0, 0.0, 0.0)
    intercepts: Sequence[float] | float = 0.0

    def __call__(self, values: np.ndarray, support: Rows) -> np.ndarray:
        logits = self._evidence(values, support) @ np.array(self.slopes) + self.intercepts
        floor = self.base_rates or np.full(logits.shape[-1], 1 / logits.shape[-1])
        return (1 - _DOUBT) * scipy.special.softmax(logits, axis=-1) + _DOUBT * np.array(floor)

    def fitted(self, values: np.ndarray, scoring_set: ScoringSet) -> "Calibration":
        """Minimises the log loss, so it is no worse there than the base rate is."""
        support, query = scoring_set.episodes
        shares, _ = scoring_set.shares()
        ways = len(self.ranks) or values.shape[-1]
        some = np.random.default_rng(0).permutation(len(shares))[: max(_MOST_VALUES // ways, 2000)]
        y, weights = query.y[query.mask][some], shares[some] * shares.sum() / shares[some].sum()
        linked = self._with_link(values[query.mask][some], y, weights) if self.ranks else self
        terms, labels = linked._evidence(values, support)[query.mask][some], np.eye(ways)[y]
        first = np.array([*self.slopes, *np.zeros(ways if self.base_rates else 0)])

        def loss(free: np.ndarray) -> tuple[float, np.ndarray]:
            logs = scipy.special.log_softmax(
                terms @ free[:3] + (free[3:] if len(free) > 3 else 0), -1
            )
            misses, change = weights[:, None] * (np.exp(logs) - labels), free - first
            gradient = np.r_[np.tensordot(misses, terms, 2), misses.sum(0)][: len(free)]
            total = _CAUTION * change @ change / 2 - weights @ (labels * logs).sum(-1)
            return total, gradient + _CAUTION * change

        best = scipy.optimize.minimize(loss, first, jac=True, method="L-BFGS-B").x.tolist()
        return dataclasses.replace(linked, slopes=best[:3], intercepts=best[3:] or 0.0)

    def _evidence(self, values: np.ndarray, support: Rows) -> np.ndarray:
        """Returns each row's log probability of each class.

        Where the support set lacks the class, it adds that again, and a 1.
        """
        chances = self._ordered(values) if self.ranks else values
        absent = np.zeros((len(values), 1, chances.shape[-1]), bool)
        if self.base_rates:
            held = (support.y[..., None] == np.arange(chances.shape[-1])) & support.mask[..., None]
            absent, sizes = ~held.any(1, keepdims=True), support.mask.sum(1)[:, None, None]
            if not self.fills_classes:
                chances = as_chances(np.where(absent, self.base_rates / (sizes + 1), chances))
            absent = absent & (sizes > 0)  # An empty support set is no evidence against a class.
        logs = np.log(np.maximum(chances, LEAST_CHANCE))
        return np.stack(np.broadcast_arrays(logs, absent * logs, absent), axis=-1)

    def _ordered(self, values: np.ndarray) -> np.ndarray:
        below = scipy.special.expit(self.steepness * (np.sort(self.cuts) - values))
        return np.diff(below, prepend=0, append=1)[..., list(self.ranks)]

    def _with_link(self, values: np.ndarray, y: np.ndarray, weights: np.ndarray) -> "Calibration":
        def link(free: np.ndarray) -> Calibration:
            cuts = free[1] + np.r_[0, np.exp(free[2:]).cumsum()]
            return dataclasses.replace(self, cuts=cuts.tolist(), steepness=float(np.exp(free[0])))

        def loss(free: np.ndarray) -> float:
            chances = link(free)._ordered(values)[np.arange(len(y)), y]
            return -np.average(np.log(chances + LEAST_CHANCE), weights=weights)

        # Standardised labels lie within about ±2.
        first = np.r_[1, -1.5, np.full(len(self.ranks) - 2, np.log(3 / (len(self.ranks) - 2)))]
        return link(scipy.optimize.minimize(loss, first, bounds=[(-8, 8)] * len(first)).x)


def base_rates(labels: np.ndarray, ways: int) -> list[float]:
    """A class that no training row has counts as half a row."""
    counts = np.maximum(np.bincount(labels, minlength=ways), 0.5)
    return (counts / counts.sum()).tolist()


def widening(values: np.ndarray, sides: np.ndarray, query: Rows) -> list[float]:
    """Finds, for each target, the least factor on the intervals' `sides` with which they cover
    `LEVEL` of a task's labels."""
    misses = query.y - values
    side = np.where(misses < 0, sides[..., 0], sides[..., 1])
    needed = np.abs(misses) / np.maximum(np.abs(side), np.finfo(np.float32).tiny ** 0.5)
    shares, factors = query.mask / query.mask.sum(1, keepdims=True), []
    for own in np.moveaxis(needed, -1, 0):
        known = query.mask & ~np.isnan(own)
        options = {"weights": shares[known], "method": "inverted_cdf"}
        factor = np.quantile(own[known], LEVEL, **options) if known.any() else 1  # type: ignore[call-overload]
        factors.append(float(min(factor, _MOST_WIDENING)))
    return factors
