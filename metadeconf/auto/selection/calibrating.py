"""Fits calibrations on out-of-fold predictions."""

import dataclasses

import numpy as np
import scipy

from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.auto.predictors.calibration import ClassCalibration, adjusted
from metadeconf.auto.selection.scoring import Sample, log_losses, objective
from metadeconf.gp.distributions import Distribution, Predictive
from metadeconf.gp.likelihoods import Normal
from metadeconf.gp.likelihoods.several import Several, parts_of

# A calibration is fitted on at most this many numeric labels, or probabilities of classes.
_MOST_LABELS, _MOST_PROBABILITIES = 2500, 60_000
# The pull toward leaving a prediction as it is, in tasks' worth of evidence.
_CAUTION = 0.05
# The same for each setting of a task prior, which has been trained to be right as it is.
_PRIOR_CAUTION = np.array([100, 100, 4, 4])


def latent_settings(made: Predictive, scoring_set: ScoringSet, knows_variance: bool) -> np.ndarray:
    """Finds the settings `[4, targets]` with which `adjusted` has the least loss.

    Normal labels keep their means, which no link has biased.
    """
    sample, labels, shares, _ = Sample.of(made, scoring_set, _MOST_LABELS)
    assert isinstance(sample, Predictive)
    likelihood, first = made.likelihood, np.zeros((4, len(parts_of(made.likelihood))))
    if not knows_variance:
        mean, variance = sample.moments()
        ratios = (np.square(likelihood.link(labels.values) - mean) / variance).reshape(
            -1, first.shape[1]
        )
        weights = shares.reshape(ratios.shape) + 1e-300
        first[2:] = np.log(np.average(ratios, 0, weights) + 1e-8)
    free = 2 if isinstance(likelihood, Normal | Several) else 4

    caution = (_PRIOR_CAUTION if knows_variance else np.full(4, _CAUTION))[-free:]

    def settings(changes: np.ndarray) -> np.ndarray:
        return first + np.r_[np.zeros(4 - free), changes][:, None]

    def loss(changes: np.ndarray) -> float:
        moved = adjusted(sample, settings(changes)[None])
        fit = (
            objective(moved, labels, shares)
            if free == 4
            else (shares * log_losses(moved, labels)).sum()
        )
        return fit + (caution * changes @ changes) / scoring_set.tasks

    limits = [(-2, 2), (-0.9, 2), (-7, 4), (-7, 4)][-free:]
    found = scipy.optimize.minimize(loss, np.zeros(free), method="SLSQP", bounds=limits, tol=2e-4)
    return settings(found.x if found.fun <= loss(np.zeros(free)) else np.zeros(free))


def class_calibration(
    first: ClassCalibration, made: Distribution, scoring_set: ScoringSet
) -> ClassCalibration:
    """Minimises the log loss, so the result is no worse there than the base rate is."""
    chances, known, shares = made.mean(), scoring_set.known, scoring_set.shares
    ways = chances.shape[-1]
    rows = np.random.default_rng(0).permutation(len(shares))[
        : max(_MOST_PROBABILITIES // ways, 2000)
    ]
    weights = shares[rows] * shares.sum() / shares[rows].sum()
    terms = first.evidence(chances, scoring_set.episodes.support)[known][rows]
    labels = np.eye(ways)[scoring_set.labels.values[known][rows]]
    start = np.array([*first.slopes, *np.zeros(ways if first.base_rates else 0)])

    def loss(free: np.ndarray) -> tuple[float, np.ndarray]:
        logs = scipy.special.log_softmax(terms @ free[:3] + (free[3:] if len(free) > 3 else 0), -1)
        misses, change = weights[:, None] * (np.exp(logs) - labels), free - start
        gradient = np.r_[np.tensordot(misses, terms, 2), misses.sum(0)][: len(free)]
        total = _CAUTION * change @ change / 2 - weights @ (labels * logs).sum(-1)
        return total, gradient + _CAUTION * change

    best = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B").x.tolist()
    return dataclasses.replace(first, slopes=best[:3], intercepts=best[3:] or 0.0)


def base_rates(dataset: Dataset) -> list[float] | None:
    """Returns each class's share of the training rows, or None if tasks bring their own classes.

    A class that no training row has counts as half a row.
    """
    tasks = dataset.tasks
    if not dataset.task_column:
        return None
    labels = tasks.answers.y[tasks.rows_in(tasks.folds >= 0)]
    counts = np.maximum(np.bincount(labels, minlength=tasks.ways or 0), 0.5)
    return (counts / counts.sum()).tolist()
