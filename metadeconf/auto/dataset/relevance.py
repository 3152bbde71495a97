"""Tests whether a column that is nearly constant within tasks predicts how the tasks differ.

A patient's age may decide the level or the shape of their curve, and a serial number does not. Both
identify a task, so only a relation that holds across many tasks tells them apart.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import scipy

# The test's significance level, a judgement: the chance that a column of random codes passes.
_FALSE_ALARMS = 0.02
# The principal components kept of the tasks' shapes, and the random Fourier features in the pooled
# fit. Both are rules of thumb.
_SHAPES, _WAVES = 5, 32
# Smaller values than this are taken for rounding error.
_ROUNDING = 1e-6


def task_signatures(x: np.ndarray, y: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Summarises how each task departs from a pooled ridge regression: `[tasks, signatures]`.

    The first signature is the task's level, and the others are the principal components of its
    shape. `x` is `[tasks, rows, inputs]`, of the inputs that vary within tasks.
    """
    random = np.random.default_rng(0)
    directions = random.normal(size=(x.shape[-1], _WAVES)) * 1.5 / np.sqrt(max(x.shape[-1], 1))
    waves = np.cos(x @ directions + random.uniform(0, 2 * np.pi, _WAVES))
    basis = np.concatenate([x, waves, np.ones((*mask.shape, 1))], axis=-1)
    shares = (mask / mask.sum(1, keepdims=True))[..., None]
    weighted = (shares * basis)[mask]
    ridge = 0.01 * len(mask) * np.diag(np.arange(basis.shape[-1])[::-1] > 0)
    residuals = y - basis @ np.linalg.solve(weighted.T @ basis[mask] + ridge, weighted.T @ y[mask])
    levels = (shares * residuals).sum(1)
    shapes = (shares * basis).mT @ (residuals - levels[:, None])
    return np.hstack([_components(levels, 1), _components(shapes.reshape(len(mask), -1), _SHAPES)])


def related_columns(means: Mapping[str, np.ndarray], signatures: np.ndarray) -> list[str]:
    """Returns the columns that significantly predict any of the tasks' signatures.

    `means` maps each column to its mean inputs in each task, `[tasks, inputs]`.
    """
    # The level gets half of the false alarms, and the shapes share the rest.
    count = signatures.shape[1]
    limits = _FALSE_ALARMS / 2 / np.where(np.arange(count) == 0, 1, max(count - 1, 1))
    scores = _normal_scores(signatures)
    return [
        name for name, task_means in means.items() if (_p_values(task_means, scores) < limits).any()
    ]


def _p_values(means: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns each signature's p-value, from an F-test of its regression on a column's means.

    A column of one or two inputs, such as a number, is also tested with a parabola. The smaller
    p-value then counts, with a Bonferroni correction.
    """
    designs = [means]
    if means.shape[1] <= 2:
        ranked = _normal_scores(means)
        designs = [ranked, np.hstack([ranked, np.square(ranked)])]
    p_values = []
    for design in designs:
        basis = scipy.linalg.orth(design - design.mean(0), _ROUNDING)
        used, spare = basis.shape[1], len(basis) - basis.shape[1] - 1
        explained = np.square(basis.T @ scores).sum(0) / (np.square(scores).sum(0) + _ROUNDING)
        testable = used > 0 and spare > 0
        p_values.append(
            scipy.special.betaincc(used / 2, spare / 2, explained) if testable else 1 + explained
        )
    return len(designs) * np.min(p_values, axis=0)


def _components(values: np.ndarray, count: int) -> np.ndarray:
    """Returns the rows' scores on their first `count` principal components."""
    left, sizes, _ = np.linalg.svd(values - values.mean(0), full_matrices=False)
    return (left * sizes * (sizes > _ROUNDING))[:, :count]


def _normal_scores(values: np.ndarray) -> np.ndarray:
    """Replaces each column by the normal quantiles of its ranks, so that no outlier decides."""
    ranks = pd.DataFrame(values).round(6).rank().to_numpy()
    scores = scipy.special.ndtri(ranks / (len(values) + 1))
    return scores - scores.mean(0)
