"""The headline scores, from held-out predictions of every task.

A validation task is predicted by the members that did not train on it, blended with weights that
were fitted without it. A test task is predicted by the chosen model.
"""

from typing import Any

import numpy as np
import scipy

from metadeconf.audit.estimate import Estimate
from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.auto.predictors.base import END_LEVELS
from metadeconf.auto.selection.scoring import metric_scores
from metadeconf.auto.selection.search import Search
from metadeconf.gp.distributions import Distribution, Predictive

# For cross-fitting, the held-out tasks are split into this many parts, and each part's weights are
# averaged over this many bootstrap resamples. Both are kept small for speed.
_PARTS, _RESAMPLES = 4, 5


def cross_fitted(search: Search) -> Distribution:
    """Returns the blend's out-of-fold distribution, under weights that never saw the task."""
    scoring_set, predictions = (
        search.validation.bands[-1],
        [candidate.out_of_fold[-1] for candidate in search.eligible],
    )
    units = np.zeros(scoring_set.known.shape, int)
    units[scoring_set.known] = scoring_set.label_units
    parts = np.arange(units.max() + 1) % _PARTS
    weights = np.array(
        [search.blending.weights(parts != part, _RESAMPLES) for part in range(_PARTS)]
    )
    return predictions[0].blended(predictions, weights[parts[units.max(1)]])


def covered(distribution: Predictive, scoring_set: ScoringSet) -> np.ndarray:
    """Marks the labels that lie in their interval, and the bounds that reach into it."""
    y, sides = scoring_set.labels
    sides = np.zeros(y.shape) if sides is None else sides
    above_low, below_high = (
        distribution.cdf(y) >= END_LEVELS[0],
        distribution.cdf(np.nextafter(y, -np.inf)) < END_LEVELS[1],
    )
    return (above_low | (sides > 0)) & (below_high | (sides < 0))


def headline(
    search: Search, pairs: list[tuple[Distribution, ScoringSet]], intervals: bool
) -> dict[str, Any]:
    """Returns the `score` and any `coverage` over all held-out tasks, each with its 95% interval.

    `pairs` has each scoring set after the distribution that was predicted for it.
    """
    targets = search.dataset.tasks.targets
    scores = np.concatenate([metric_scores(*pair, targets) for pair in pairs])
    labels = sum(int(scoring_set.known[: scoring_set.tasks].sum()) for _, scoring_set in pairs)
    summary = {
        "score": _share(scores, labels) if targets[0].ways else _positive(scores),
        "coverage": None,
    }
    if intervals:
        hits = [
            scoring_set.by_unit(covered(distribution, scoring_set))
            for distribution, scoring_set in pairs
            if isinstance(distribution, Predictive)
        ]
        summary["coverage"] = _share(np.concatenate(hits), labels)
    return summary


def _positive(errors: np.ndarray) -> dict[str, Any]:
    """Returns the mean error with a Student's t interval on the log scale, as errors are skewed."""
    estimate = Estimate.of(errors)
    factor = np.exp(estimate.ci95 / estimate.mean) if estimate.mean else 1.0
    return _interval(estimate, estimate.mean / factor, estimate.mean * factor)


def _share(shares: np.ndarray, labels: int) -> dict[str, Any]:
    """Returns a mean proportion with Wilson's interval.

    The effective sample size follows from the spread between tasks, and lies between the number of
    tasks and the number of `labels`.
    """
    estimate, z = Estimate.of(shares), scipy.special.ndtri(END_LEVELS[1])
    share, error = min(estimate.mean, 1), estimate.ci95 / z
    count = (
        np.clip(share * (1 - share) / error**2, len(shares), labels)
        if error > 1e-9
        else len(shares)
    )
    middle, half = (
        share + z**2 / (2 * count),
        z * np.sqrt(share * (1 - share) / count + (z / count) ** 2 / 4),
    )
    return _interval(estimate, *((middle + side * half) / (1 + z**2 / count) for side in (-1, 1)))


def _interval(estimate: Estimate, low: float, high: float) -> dict[str, Any]:
    """Returns an estimate and its interval in the form that `Results.held_out` has."""
    return {"mean": estimate.mean, "low": float(low), "high": float(high), "tasks": estimate.tasks}
