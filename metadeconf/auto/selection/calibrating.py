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

# A calibration is fitted on at most this many numeric labels, or probabilities of classes. Like the
# other numbers here, they are rules of thumb.
_MOST_LABELS, _MOST_PROBABILITIES = 2500, 60_000
# The ridge penalty that pulls a calibration toward changing nothing, against the loss summed over
# tasks.
_CAUTION = 0.05
# The same for each of a task prior's four settings. It is far larger, since a prior is trained to
# be calibrated as it is.
_PRIOR_CAUTION = np.array([100, 100, 4, 4])


def latent_settings(
    distribution: Predictive, scoring_set: ScoringSet, knows_variance: bool
) -> np.ndarray:
    """Fits the settings `[4, targets]` with which `calibration.adjusted` has the least loss.

    Unless the method `knows_variance`, the variances start from those of its residuals. Normal
    labels keep their means, which no link has biased, and so do several targets.
    """
    sample, labels, shares, _ = Sample.of(distribution, scoring_set, _MOST_LABELS)
    assert isinstance(sample, Predictive)
    likelihood, initial = (
        distribution.likelihood,
        np.zeros((4, len(parts_of(distribution.likelihood)))),
    )
    if not knows_variance:
        mean, variance = sample.moments()
        ratios = (np.square(likelihood.link(labels.values) - mean) / variance).reshape(
            -1, initial.shape[1]
        )
        weights = shares.reshape(ratios.shape) + 1e-300
        initial[2:] = np.log(np.average(ratios, 0, weights) + 1e-8)
    free_count = 2 if isinstance(likelihood, Normal | Several) else 4

    caution = (_PRIOR_CAUTION if knows_variance else np.full(4, _CAUTION))[-free_count:]

    def settings(changes: np.ndarray) -> np.ndarray:
        return initial + np.r_[np.zeros(4 - free_count), changes][:, None]

    def loss(changes: np.ndarray) -> float:
        moved = adjusted(sample, settings(changes)[None])
        fit = (
            objective(moved, labels, shares)
            if free_count == 4
            else (shares * log_losses(moved, labels)).sum()
        )
        return fit + (caution * changes @ changes) / scoring_set.tasks

    limits = [(-2, 2), (-0.9, 2), (-7, 4), (-7, 4)][-free_count:]
    found = scipy.optimize.minimize(
        loss, np.zeros(free_count), method="SLSQP", bounds=limits, tol=2e-4
    )
    return settings(found.x if found.fun <= loss(np.zeros(free_count)) else np.zeros(free_count))


def class_calibration(
    initial: ClassCalibration, distribution: Distribution, scoring_set: ScoringSet
) -> ClassCalibration:
    """Returns `initial` with the slopes and intercepts that minimise the penalised log loss.

    The regression can fall back on the base rates, so on these labels it does no worse than they
    do.
    """
    chances, known, shares = distribution.mean(), scoring_set.known, scoring_set.shares
    ways = chances.shape[-1]
    rows = np.random.default_rng(0).permutation(len(shares))[
        : max(_MOST_PROBABILITIES // ways, 2000)
    ]
    weights = shares[rows] * shares.sum() / shares[rows].sum()
    terms = initial.evidence(chances, scoring_set.episodes.support)[known][rows]
    labels = np.eye(ways)[scoring_set.labels.values[known][rows]]
    start = np.array([*initial.slopes, *np.zeros(ways if initial.base_rates else 0)])

    def loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logs = scipy.special.log_softmax(
            terms @ coefficients[:3] + (coefficients[3:] if len(coefficients) > 3 else 0), -1
        )
        misses, change = weights[:, None] * (np.exp(logs) - labels), coefficients - start
        gradient = np.r_[np.tensordot(misses, terms, 2), misses.sum(0)][: len(coefficients)]
        total = _CAUTION * change @ change / 2 - weights @ (labels * logs).sum(-1)
        return total, gradient + _CAUTION * change

    best = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B").x.tolist()
    return dataclasses.replace(initial, slopes=best[:3], intercepts=best[3:] or 0.0)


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
