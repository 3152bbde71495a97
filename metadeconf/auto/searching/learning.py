"""Learns the `Kinds` from past searches: fits a kernel and each task's surface, then clusters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from metadeconf.auto.searching.kinds import Kinds, warped
from metadeconf.auto.searching.similarity import Similarity, matern
from metadeconf.auto.searching.surfaces import SURFACE_VARIANCE
from metadeconf.gp.arrays import inverse_factor
from metadeconf.gp.conditioning import given_numbers
from metadeconf.gp.kernels import squared_distances

# Each kind, and each anchor, rests on at least this many tasks, so that none is one task's data.
LEAST_GROUP = 3
# Fewer anchors cannot describe a surface, and the cost grows with the cube of their number.
_LEAST_ANCHORS, _MOST_ANCHORS = 8, 384
# The kernel is fitted to this many rows of this many tasks, in about this many evaluations.
_KERNEL_ROWS, _KERNEL_TASKS, _KERNEL_STEPS = 64, 24, 25
# Anchors need only cover the candidates, so k-means is not run to convergence.
_K_MEANS_STEPS = 5
# An input with less than this share of its variance within tasks describes a task, not a candidate.
_WITHIN = 0.1
# In a table of searches, this share of a task's rows are different candidates. Either this share of
# all rows are candidates that recur in other tasks, or at most this share of the variance is noise.
_DISTINCT, _RECURRING, _NOISY = 0.25, 0.5, 0.5
# More tasks than this, if their candidates do not recur, are left to the fitted model.
_FEW_TASKS = 64
# Labels have a long tail if the median task's skewness is above this. An exponential's is 2.
_LONG_TAIL = 2.5
# The variance of a repeated measurement, as a share of the kernel's.
_REPEAT_NOISE = 0.01
# The bounds of the kernel's variance and of its noise variance. Without the first, a very smooth
# table would get lengths that suit only a far larger variance than any scaled surface has.
_VARIANCES, _NOISES = (1e-3, 2 * SURFACE_VARIANCE), (5e-4, 1.0)


class PastTask(NamedTuple):
    """Holds one past search's inputs `[rows, width]` and labels `[rows]`."""

    x: np.ndarray
    y: np.ndarray


def learned_kinds(tasks: Sequence[PastTask], informative: Sequence[int] = ()) -> Kinds | None:
    """Learns a prior over surfaces, or returns None if the tasks do not look like searches.

    In searches, many rows are different candidates, which recur across tasks or have labels that
    are smooth in the inputs. `informative` lists the inputs that identify a task and are related to
    its labels.
    """
    tasks = [task for task in tasks if np.ptp(task.y)]
    if len(tasks) < LEAST_GROUP:
        return None
    x = np.concatenate([task.x for task in tasks])
    varies = np.mean([task.x.var(0) for task in tasks], axis=0) > _WITHIN * x.var(0) + 1e-12
    distinct = [np.unique(task.x[:, varies], axis=0) for task in tasks] if varies.any() else []
    if sum(map(len, distinct)) < _DISTINCT * len(x):
        return None
    all_distinct = np.concatenate(distinct)
    candidates, firsts, counts = np.unique(
        all_distinct, axis=0, return_index=True, return_counts=True
    )
    owners = np.repeat(np.arange(len(tasks)), list(map(len, distinct)))[firsts]

    recur = counts[counts >= LEAST_GROUP].sum() >= _RECURRING * counts.sum()
    if not recur and len(tasks) > _FEW_TASKS:
        return None

    unit = _unit_of_tail(tasks)
    labels = [warped(task.y, unit) for task in tasks]
    levels, ranges = (np.array(list(map(end, labels))) for end in (np.min, np.ptp))
    scaled = zip(tasks, labels, levels, ranges, strict=True)
    tasks = [PastTask(task.x, (y - level) / span - 0.5) for task, y, level, span in scaled]
    similarity = _fitted_similarity(tasks, varies)
    if not recur and similarity.noise > _NOISY:
        return None

    centres = _anchors(candidates * similarity.scales[varies], counts, owners)
    if len(centres) < _LEAST_ANCHORS:
        return None
    anchors = np.zeros((len(centres), len(varies)))
    anchors[:, varies] = centres / similarity.scales[varies]
    weights, values, unexplained = _surfaces(tasks, similarity, anchors)
    groups = _groups(values - values.mean(1, keepdims=True))
    described = [place for place in informative if not varies[place]]
    task_descriptions = np.array([task.x[:, described].mean(0) for task in tasks])
    (means, within), *others = (
        _by_group(by_task, groups)
        for by_task in (weights, levels + ranges / 2, np.log(ranges), task_descriptions)
    )
    (levels, level_misses), (log_ranges, range_misses), (descriptions, misses) = others
    return Kinds(
        similarity,
        anchors,
        means.T,
        _main_variations(within, _by_group(values, groups)[1]),
        np.bincount(groups) / len(groups),
        levels,
        log_ranges,
        float(np.linalg.norm(level_misses)),
        max(float(np.linalg.norm(range_misses)), 0.25),
        unexplained,
        described,
        descriptions,
        np.linalg.norm(misses, axis=0) + 0.1 * task_descriptions.std(0) + 1e-6,
        unit,
    )


def _unit_of_tail(tasks: Sequence[PastTask]) -> float | None:
    """Returns a power of two near the labels' lower quartile, if they have a long tail."""
    skews = [np.mean(((task.y - task.y.mean()) / task.y.std()) ** 3) for task in tasks]
    if not np.median(skews) > _LONG_TAIL:
        return None
    sizes = np.abs(np.concatenate([task.y for task in tasks]))
    return float(2 ** np.round(np.log2(np.quantile(sizes[sizes > 0], 0.25))))


def _fitted_similarity(tasks: Sequence[PastTask], varies: np.ndarray) -> Similarity:
    """Fits the length scales, variance and noise by marginal likelihood, with a weak prior.

    `varies` marks the inputs that vary within a task. The kernel ignores the others.
    """
    tasks = tasks[:_KERNEL_TASKS]
    size = min(max(len(task.y) for task in tasks), _KERNEL_ROWS)
    mask = np.arange(size) < np.array([[len(task.y)] for task in tasks])
    x = np.array([np.resize(task.x[:size, varies], (size, varies.sum())) for task in tasks], float)
    y = np.array([np.resize(task.y[:size] - task.y.mean(), size) for task in tasks]) * mask
    start = np.r_[np.full(x.shape[-1], -np.log(2 * x.var(1).sum(-1).mean()) / 2), -3, -5]

    def loss_and_gradient(logs: np.ndarray) -> tuple[float, np.ndarray]:
        scaled, (variance, noise) = x * np.exp(logs[:-2]), np.exp(logs[-2:])
        squared = squared_distances(scaled, scaled)
        kernel = variance * matern(squared)
        weights, root, evidence = given_numbers(kernel + 0.1, y[..., None], noise, mask)
        pull = (root.mT @ root - weights @ weights.mT) / 2
        distances = np.sqrt(5 * squared)
        slope = pull * variance * -5 / 3 * (1 + distances) * np.exp(-distances)
        by_input = 2 * (slope.sum(-1)[..., None] * scaled - slope @ scaled) * scaled
        gradient = np.r_[by_input.sum((0, 1)), (pull * kernel).sum(), 0]
        gradient[-1] = noise * np.trace(pull, axis1=1, axis2=2).sum()
        # A normal prior on the logarithms keeps the scales of a small table near their start.
        return np.square(logs - start).sum() / 2 - evidence.sum(), gradient + logs - start

    bounds = [
        *((log_scale - 5, log_scale + 5) for log_scale in start[:-2]),
        np.log(_VARIANCES),
        np.log(_NOISES),
    ]
    options = {"maxfun": _KERNEL_STEPS}
    logs = scipy.optimize.minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    ).x
    scales, (variance, noise) = np.zeros(len(varies)), np.exp(logs[-2:])
    scales[varies] = np.exp(logs[:-2])
    return Similarity(scales, float(noise / (variance + noise)))


def _anchors(candidates: np.ndarray, counts: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Returns the inducing points: the candidates that recur most, and k-means centres of others.

    `counts` tells how many tasks have each candidate, and `owners` names one of them.
    """
    ranked = np.argsort(-counts, kind="stable")
    recurring, others = np.split(ranked, [min((counts >= LEAST_GROUP).sum(), _MOST_ANCHORS)])
    anchors = [candidates[recurring]]
    if wanted := min(_MOST_ANCHORS - len(recurring), len(others) // (2 * LEAST_GROUP)):
        sample = np.random.default_rng(0).permutation(others)[: 16 * wanted]
        rows = candidates[sample]
        centres, members = _k_means(rows, wanted)
        tasks = np.bincount(np.unique([members, owners[sample]], axis=1)[0], minlength=wanted)
        anchors.append(centres[tasks >= LEAST_GROUP])
    return np.concatenate(anchors)


def _k_means(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Runs k-means from the first `count` rows, and returns the centres and each row's cluster.

    An empty cluster keeps its centre. SciPy's `kmeans2` would warn of it, and a warning cannot be
    silenced safely on the worker thread that runs this.
    """
    centres = rows[:count]
    for _ in range(_K_MEANS_STEPS):
        members = scipy.cluster.vq.vq(rows, centres)[0]
        sums, sizes = np.zeros_like(centres), np.bincount(members, minlength=count)[:, None]
        np.add.at(sums, members, rows)
        centres = np.divide(sums, sizes, out=centres.copy(), where=sizes > 0)
    return centres, members


def _surfaces(
    tasks: Sequence[PastTask], similarity: Similarity, anchors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Fits a common surface, and then each task's deviation from it, as sparse Gaussian processes.

    Returns each task's weights of the anchors, its values at them, and the mean posterior variance.
    """
    covariance = similarity.with_anchors(anchors, anchors)
    root = inverse_factor(covariance + 1e-6 * np.eye(len(anchors)))
    features = [similarity.with_anchors(task.x, anchors) @ root.T for task in tasks]
    noises = [np.maximum(1 - np.square(basis).sum(1), 0) + _REPEAT_NOISE for basis in features]
    pooled, y = np.concatenate(features), np.concatenate([task.y for task in tasks])
    weighed = pooled / (np.concatenate(noises) + 0.5)[:, None]
    common = np.linalg.solve(weighed.T @ pooled + np.eye(len(anchors)), weighed.T @ y)
    at_anchors, coefficients, unexplained = covariance @ root.T, [], []
    for task, basis, noise in zip(tasks, features, noises, strict=True):
        residuals = (task.y - basis @ common)[:, None]
        posterior = given_numbers(basis @ basis.T, residuals, noise, np.ones(len(basis), bool))
        variances = posterior.at(basis @ at_anchors.T, np.ones(len(anchors)))[1]
        coefficients.append(common + basis.T @ posterior.weights[:, 0])
        unexplained.append(variances.mean() * np.square(residuals).mean())
    return (
        np.array(coefficients) @ root,
        np.array(coefficients) @ at_anchors.T,
        float(np.mean(unexplained)),
    )


def _groups(values: np.ndarray) -> np.ndarray:
    """Clusters the tasks by their surfaces, and returns each task's cluster.

    The most unusual task that is left forms a cluster with its nearest neighbours, and the last
    cluster takes the rest. This is the microaggregation of Domingo-Ferrer and Mateo-Sanz, IEEE TKDE
    2002.
    """
    groups, left = np.full(len(values), len(values) // LEAST_GROUP - 1), np.arange(len(values))
    for group in range(groups[0]):
        remaining = values[left]
        unusual = remaining[np.linalg.norm(remaining - remaining.mean(0), axis=1).argmax()]
        taken, left = np.split(
            left[np.linalg.norm(remaining - unusual, axis=1).argsort()], [LEAST_GROUP]
        )
        groups[taken] = group
    return groups


def _by_group(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each group's mean, and residuals whose squares sum to the within-group variance."""
    means = np.array([values[groups == group].mean(0) for group in range(groups.max() + 1)])
    return means, (values - means[groups]) / np.sqrt(len(groups) - len(means))


def _main_variations(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns the anchors' weights for the principal components of the within-group residuals."""
    mixing = np.linalg.svd(values, full_matrices=False)[0]
    return weights.T @ mixing[:, : len(values) // 2]
