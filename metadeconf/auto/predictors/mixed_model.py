"""A reference: the linear mixed model, fitted by maximum likelihood.

Every input has a fixed effect. Each task has a random intercept and, with `--order`, a random slope
on the time, which may be correlated with it. Classes are regressed on one-hot labels. The algebra
follows Bates, Mächler, Bolker and Walker, "Fitting linear mixed-effects models using lme4", 2015.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
import scipy

from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.predictors.base import Predictor, Stage, dense_labels, from_regression
from metadeconf.gp.distributions import Distribution

if TYPE_CHECKING:
    from metadeconf.auto.predictors.training_set import TrainingSet


# Limits on the inputs, in which the work is cubic, and on the values that a fit holds in memory.
# Both are rules of thumb.
MOST_INPUTS = 500
_MOST_VALUES = 10_000_000
# The ridge penalty on the fixed effects. It weighs as much as one row, which is enough to settle
# the effects of collinear inputs.
_RIDGE = 1.0


@dataclasses.dataclass(frozen=True)
class MixedModel(Predictor):
    """Predicts with a linear mixed model.

    Attributes:
        fixed: `[inputs + 1, N]`, with the intercept last.
        slopes: The inputs with a random slope.
        factor: The random effects have the covariance `factor @ factor.T`, times the noise's.
    """

    fixed: np.ndarray
    slopes: list[int]
    factor: np.ndarray
    ways: int | None

    def predict(self, episodes: Episodes) -> Distribution:
        support_x, query_x = (_with_ones(rows.x) for rows in episodes)
        residuals = dense_labels(episodes.support.y, self.ways) - support_x @ self.fixed
        design, query_design = (
            x[..., [-1, *self.slopes]] @ self.factor for x in (support_x, query_x)
        )
        roots = np.sqrt(episodes.support.shares)[..., None]
        design, residuals = design * roots, residuals * roots
        precision = design.mT @ design + np.eye(len(self.factor))
        values = query_x @ self.fixed + query_design @ np.linalg.solve(
            precision, design.mT @ residuals
        )
        return from_regression(values, self.ways)


def fit_mixed_model(training: TrainingSet) -> Stage:
    """Fits a `MixedModel` on the training tasks' rows, or on as many as fit in memory."""
    schema, preparation = training.dataset.schema, training.preparation
    rows, owners = training.whole_tasks(_MOST_VALUES)
    x, y, mask, *_ = rows
    # Beside the date itself, the time since the support set adds only the noise of that set's mean
    # date. So it is zeroed, unless it is the order or the date is not an input.
    for column, start in zip(schema.times, schema.absolute_times, strict=True):
        for place in preparation.places_of([start]):
            x[..., place + 1] *= column.orders or not x[..., place].any()
    slopes = preparation.places_of([schema.places[schema.order.name][1]] if schema.order else [])
    labels = dense_labels(y[mask], preparation.ways)
    fields = maximum_likelihood(x[mask], labels, owners[mask], slopes, rows.shares[mask])
    return Stage(MixedModel(*fields, preparation.ways))


def maximum_likelihood(
    x: np.ndarray, y: np.ndarray, owners: np.ndarray, slopes: list[int], weights: np.ndarray
) -> tuple[np.ndarray, list[int], np.ndarray]:
    """Returns a `MixedModel`'s `fixed`, `slopes` and `factor`. `owners` has each row's task.

    The fixed effects and the noise have closed forms, so only the factor is searched for.
    """
    roots, order = np.sqrt(weights)[:, None], np.argsort(owners, kind="stable")
    design, y = _with_ones(x) * roots, y * roots
    design_and_y, random = np.hstack([design, y])[order], design[order][:, [-1, *slopes]]
    starts = np.unique(owners[order], return_index=True)[1]
    crossed = np.stack(
        [np.add.reduceat(column[:, None] * design_and_y, starts) for column in random.T], axis=1
    )
    inputs, size = design.shape[1], random.shape[1]
    random_gram = crossed[..., [inputs - 1, *slopes]]
    total = design_and_y.T @ design_and_y + np.diag(
        _RIDGE * (np.arange(design_and_y.shape[1]) < inputs - 1) + 1e-9
    )

    def profile(entries: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Returns the profiled deviance per row, the fixed effects and the covariance factor."""
        factor = np.zeros((size, size))
        factor[np.tril_indices(size)] = entries
        root = np.linalg.cholesky(factor.T @ random_gram @ factor + np.eye(size))
        explained = (np.linalg.inv(root) @ factor.T @ crossed).reshape(-1, design_and_y.shape[1])
        remaining = total - explained.T @ explained
        fixed = np.linalg.solve(remaining[:inputs, :inputs], remaining[:inputs, inputs:])
        squares = np.trace(remaining[inputs:, inputs:] - remaining[inputs:, :inputs] @ fixed)
        log_determinant = 2 * np.log(np.diagonal(root, axis1=1, axis2=2)).sum() / len(x)
        return np.log(max(squares, 1e-12)) + log_determinant, fixed, factor

    initial = np.eye(size)[np.tril_indices(size)]
    best = scipy.optimize.minimize(
        lambda entries: profile(entries)[0], initial, method="Nelder-Mead"
    ).x
    _, fixed, factor = profile(best)
    return fixed, slopes, factor


def _with_ones(x: np.ndarray) -> np.ndarray:
    """Appends a column of ones, for the intercept."""
    return np.concatenate([x, np.ones((*x.shape[:-1], 1))], axis=-1)
