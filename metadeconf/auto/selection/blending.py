"""Finds the weights with which methods' out-of-fold predictions do best together.

The best weights on a few tasks are mostly noise, so they are averaged over resamples of the tasks.
"""

from collections.abc import Callable, Sequence

import numpy as np
import scipy

from metadeconf.auto.dataset.draws import ScoringSet

_RESAMPLES, _MOST_ROWS = 30, 20_000
# A method with less weight than this is not worth storing and running.
_LEAST_WEIGHT = 0.05
# The belief in the favourites, in tasks' worth of evidence.
_FAVOUR = 50


def blend_weights(
    predictions: Sequence[np.ndarray],
    scoring_set: ScoringSet,
    ways: int | None,
    favourites: Sequence[int] = (),
) -> np.ndarray:
    """Returns weights `[methods, targets]`, which are at least 0 and add up to 1 for each target.

    They minimise the squared error, or for classes the log loss. The fewer the tasks, the further
    they are then moved toward equal weights on the `favourites`.
    """
    weights = _fitted_weights(predictions, scoring_set, ways)
    if favourites:
        pull = _FAVOUR / (_FAVOUR + len(np.unique(scoring_set.units)))
        weights *= 1 - pull
        weights[list(favourites)] += pull / len(favourites)
    weights *= weights >= np.minimum(_LEAST_WEIGHT, weights.max(0))
    return weights / weights.sum(0)


def _fitted_weights(
    predictions: Sequence[np.ndarray], scoring_set: ScoringSet, ways: int | None
) -> np.ndarray:
    query, (shares, units) = scoring_set.episodes.query, scoring_set.shares()
    y, values = query.y[query.mask], np.stack([some[query.mask] for some in predictions], axis=-1)
    if ways:
        return _bagged(_likeliest, values[np.arange(len(y)), y], shares, units)[:, None]
    misses = np.nan_to_num(values - y[..., None]).astype(float)
    columns = [_bagged(_closest, own, shares, units) for own in misses.swapaxes(0, 1)]
    return np.stack(columns, axis=1)


def _bagged(
    solve: Callable[[np.ndarray, np.ndarray], np.ndarray],
    rows: np.ndarray,
    shares: np.ndarray,
    units: np.ndarray,
) -> np.ndarray:
    random = np.random.default_rng(0)
    # Rubin's Bayesian bootstrap, in which no task drops out altogether.
    resamples = random.exponential(size=(_RESAMPLES, units.max() + 1))

    def mean_solution(methods: np.ndarray) -> np.ndarray:
        weights = np.zeros(rows.shape[1])
        weights[methods] = np.mean(
            [solve(rows[:, methods], shares * some[units]) for some in resamples], 0
        )
        return weights

    weights = mean_solution(np.ones(rows.shape[1], bool))
    return mean_solution(weights >= min(_LEAST_WEIGHT, weights.max()))


def _closest(misses: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Solves least squares on the simplex.

    With a row that asks for a sum of 1, non-negative least squares finds a multiple of that
    solution.
    """
    moments = (shares[:, None] * misses).T @ misses
    sizes, directions = np.linalg.eigh(moments / (np.diag(moments).min() + 1e-30))
    root = np.sqrt(np.maximum(sizes, 0))[:, None] * directions.T
    count = len(root)
    weights, _ = scipy.optimize.nnls(
        np.vstack([root, np.ones(count)]), np.eye(count + 1)[-1], maxiter=1000
    )
    return weights / weights.sum()


def _likeliest(chances: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Finds the weights of least log loss, from the probability that each method gave each true
    class."""
    step = -(-len(chances) // _MOST_ROWS)
    chances, shares, count = (
        chances[::step],
        shares[::step] / shares[::step].sum(),
        chances.shape[1],
    )

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        # The added sum makes the weights add up to 1 at the optimum, with no constraint.
        mixed = chances @ weights + 1e-12
        return weights.sum() - shares @ np.log(mixed), 1 - (shares / mixed) @ chances

    options = {"jac": True, "bounds": [(0, None)] * count, "tol": 1e-10}
    weights = scipy.optimize.minimize(loss, np.full(count, 1 / count), **options).x
    return weights / weights.sum()
