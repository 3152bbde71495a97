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


MOST_INPUTS = 500
_MOST_VALUES = 10_000_000
# As much weight as one row has, which settles the effects of inputs that repeat each other.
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
        known, asked = (_with_ones(rows.x) for rows in episodes)
        residuals = dense_labels(episodes.support.y, self.ways) - known @ self.fixed
        design, new = (x[..., [-1, *self.slopes]] @ self.factor for x in (known, asked))
        roots = np.sqrt(episodes.support.shares)[..., None]
        design, residuals = design * roots, residuals * roots
        precision = design.mT @ design + np.eye(len(self.factor))
        values = asked @ self.fixed + new @ np.linalg.solve(precision, design.mT @ residuals)
        return from_regression(values, self.ways)


def fit_mixed_model(training: TrainingSet) -> Stage:
    schema, preparation = training.dataset.schema, training.preparation
    rows, owners = training.whole_tasks(_MOST_VALUES)
    x, y, mask, *_ = rows
    # Beside a date, the time since the support set would only add that set's chance mean.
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
    """Returns the fields of a `MixedModel`, from rows and their tasks.

    The fixed effects and the noise have closed forms, so only the factor is searched for.
    """
    roots, order = np.sqrt(weights)[:, None], np.argsort(owners, kind="stable")
    design, y = _with_ones(x) * roots, y * roots
    both, random = np.hstack([design, y])[order], design[order][:, [-1, *slopes]]
    starts = np.unique(owners[order], return_index=True)[1]
    crossed = np.stack([np.add.reduceat(some[:, None] * both, starts) for some in random.T], axis=1)
    inputs, size = design.shape[1], random.shape[1]
    own = crossed[..., [inputs - 1, *slopes]]
    total = both.T @ both + np.diag(_RIDGE * (np.arange(both.shape[1]) < inputs - 1) + 1e-9)

    def profile(entries: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        factor = np.zeros((size, size))
        factor[np.tril_indices(size)] = entries
        root = np.linalg.cholesky(factor.T @ own @ factor + np.eye(size))
        explained = (np.linalg.inv(root) @ factor.T @ crossed).reshape(-1, both.shape[1])
        left = total - explained.T @ explained
        fixed = np.linalg.solve(left[:inputs, :inputs], left[:inputs, inputs:])
        squares = np.trace(left[inputs:, inputs:] - left[inputs:, :inputs] @ fixed)
        spread = 2 * np.log(np.diagonal(root, axis1=1, axis2=2)).sum() / len(x)
        return np.log(max(squares, 1e-12)) + spread, fixed, factor

    first = np.eye(size)[np.tril_indices(size)]
    best = scipy.optimize.minimize(lambda some: profile(some)[0], first, method="Nelder-Mead").x
    _, fixed, factor = profile(best)
    return fixed, slopes, factor


def _with_ones(x: np.ndarray) -> np.ndarray:
    return np.concatenate([x, np.ones((*x.shape[:-1], 1))], axis=-1)
