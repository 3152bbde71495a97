"""Finds the weights with which methods' out-of-fold distributions do best as a mixture.

The best weights on a few tasks are mostly noise, so they are averaged over resamples of the tasks.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy

from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.auto.selection.scoring import (
    ERROR_WEIGHT,
    Sample,
    errors,
    is_clearly_lower,
    log_losses,
    losses,
)
from metadeconf.gp.distributions import Distribution, Predictive

# The bootstrap's resamples, and a limit on the labels that it uses. Like the other numbers here,
# they are rules of thumb.
_RESAMPLES, _MOST_LABELS = 20, 20_000
# A method with less weight than this is not worth storing and running.
_LEAST_WEIGHT = 0.1
# The error's weight in the loss is halved where its relative standard error is this large.
_TRUSTED = 0.1


@dataclasses.dataclass(frozen=True)
class Blending:
    """Several methods' out-of-fold predictions of a sample of labels, to fit a blend's weights on.

    Attributes:
        sample: The labels, with the first method's distribution.
        chances: The probability or density that each method gives each label, `[labels, methods]`.
        means: The predicted means in the same shape, or None for classes.
        error_weight: As `ERROR_WEIGHT`, but less where a few units make up most of the error.
    """

    sample: Sample
    chances: np.ndarray
    means: np.ndarray | None = None
    error_weight: float = 0.0

    @classmethod
    def of(cls, distributions: Sequence[Distribution], scoring_set: ScoringSet) -> "Blending":
        """Samples the labels of a scoring set, given each method's distribution for it."""
        samples = [
            Sample.of(distribution, scoring_set, _MOST_LABELS) for distribution in distributions
        ]
        chances = np.exp(
            -np.concatenate([log_losses(sample.distribution, sample.labels) for sample in samples])
        ).T
        if not isinstance(distributions[0], Predictive):
            return cls(samples[0], chances)
        means = np.concatenate([sample.distribution.mean() for sample in samples]).T
        least = min(
            (losses(distribution, scoring_set) for distribution in distributions), key=np.mean
        )
        uncertainty = least.var() / (len(least) * least.mean() ** 2 + 1e-300)
        return cls(samples[0], chances, means, ERROR_WEIGHT / (1 + uncertainty / _TRUSTED**2))

    def weights(self, units: np.ndarray | None = None, resamples: int = _RESAMPLES) -> np.ndarray:
        """Returns weights that are at least 0 and add up to 1, fitted on the marked `units`."""
        sample, count = self.sample, self.chances.shape[1]
        # Rubin's Bayesian bootstrap, in which no task drops out altogether.
        draws = np.random.default_rng(0).exponential(size=(resamples, sample.units.max() + 1))
        shares = sample.shares * (1 if units is None else units[sample.units] + 1e-12)
        methods, weights = np.arange(count), np.ones(1)
        for _ in range(2 if count > 1 else 0):
            weights = np.mean(
                [self._best(methods, shares * draw[sample.units]) for draw in draws], 0
            )
            kept = weights >= min(_LEAST_WEIGHT, weights.max())
            methods, weights = methods[kept], weights[kept]
        return np.bincount(methods, weights / weights.sum(), count)

    def _best(self, methods: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Returns the weights of `methods` that minimise the loss, with labels weighed by `shares`.

        The loss is `scoring.objective`, with this blending's `error_weight`.
        """
        (distribution, labels, *_), shares, count = self.sample, shares / shares.sum(), len(methods)
        chances = self.chances[:, methods]
        means = None if self.means is None else self.means[:, methods]
        step = None if means is None else 1e-4 * (np.ptp(means, axis=1) + 1e-300)

        def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            mixed = chances @ weights + 1e-300
            total, gradient = -shares @ np.log(mixed), -(shares / mixed) @ chances
            if means is not None and isinstance(distribution, Predictive):
                mean = means @ weights
                at_mean, at_step = (
                    errors(distribution, labels, at[None])[0] for at in (mean, mean + step)
                )
                error = shares @ at_mean + 1e-300
                total += self.error_weight * np.log(error)
                # Centring the means changes no step along the simplex, and keeps more digits.
                slopes = shares * (at_step - at_mean) / step / error
                gradient += self.error_weight * slopes @ (means - mean[:, None])
            return total, gradient

        simplex = {"type": "eq", "fun": lambda weights: weights.sum() - 1, "jac": np.ones_like}
        options = {"method": "SLSQP", "bounds": [(1e-6, 1)] * count, "constraints": simplex}
        weights = scipy.optimize.minimize(
            loss, np.full(count, 1 / count), jac=True, tol=1e-5, **options
        ).x
        return weights / weights.sum()


def blends_clearly_better(
    scoring_set: ScoringSet, distributions: Sequence[Distribution], others: Sequence[Distribution]
) -> bool:
    """Tells whether the best blend of `distributions` clearly beats the best blend of `others`."""
    scores = []
    for parts in (distributions, others):
        blending = Blending.of(parts, scoring_set)
        weights = blending.weights(resamples=_RESAMPLES // 4)
        blend = parts[0].blended(parts, weights[None])
        log_loss = scoring_set.by_unit(log_losses(blend, scoring_set.labels))
        scores.append((log_loss, losses(blend, scoring_set)))
    weight = blending.error_weight / (scores[1][1].mean() + 1e-300)
    return is_clearly_lower(*(log_loss + weight * error for log_loss, error in scores))
