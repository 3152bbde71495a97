"""Kernel ridge regression on one support set, for the references. Its weights are tuned, and
nothing else is learned across tasks."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from metadeconf.gp.kernels import tanimoto
from metadeconf.base.episodes import Episodes, holds_pixels

# The squared lengths of the Gaussian kernels, as multiples of a typical squared distance.
_LENGTHS = (0.03, 0.2, 1.5)
_WEIGHTS = (0.0, *np.logspace(-2, 3, 11))
_SWEEPS = 3


def typical_distance(episodes: Episodes, bits: int) -> float:
    """Returns the mean squared distance between a task's query rows and its support rows."""
    support, query = (_dense(rows.x, bits) for rows in episodes)
    real = episodes.query.mask[..., None] & episodes.support.mask[:, None]
    return float(squared_distances(query, support)[real].sum() / max(real.sum(), 1)) or 1.0


def grams(episodes: Episodes, bits: int, distance: float) -> np.ndarray:
    """Computes constant, linear, Gaussian and Tanimoto kernels, as `[kinds, tasks, support and
    query rows, support rows]`.

    Padding in the support set is like no other row.
    """
    return np.stack(list(_kernels(episodes, bits, distance))) * _real_pairs(episodes)


def ridge_fit(kernel: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Returns the query rows' values, from the support rows' `residuals`.

    The noise variance is 1.
    """
    shots = residuals.shape[1]
    return kernel[:, shots:] @ np.linalg.solve(kernel[:, :shots] + np.eye(shots), residuals)


def ridge_values(
    weights: Sequence[float], episodes: Episodes, bits: int, distance: float, residuals: np.ndarray
) -> np.ndarray:
    """Runs `ridge_fit` on a weighted sum of the first few kernels, which are made one at a time."""
    terms = zip(weights, _kernels(episodes, bits, distance), strict=False)
    return ridge_fit(
        sum(weight * kind for weight, kind in terms) * _real_pairs(episodes), residuals
    )


def tuned_weights(
    kinds: np.ndarray, support: np.ndarray, query: np.ndarray, mask: np.ndarray
) -> list[float]:
    """Finds the kernels' weights with the least squared error on the `query` residuals, one by
    one."""
    shares = mask / np.maximum(mask.sum(1, keepdims=True), 1)

    def error(weights: list[float]) -> float:
        values = ridge_fit(np.tensordot(weights, kinds, 1), support)
        return (np.square(values - query).sum(-1) * shares).sum()

    best = [1.0] * len(kinds)
    for _, kind in itertools.product(range(_SWEEPS), reversed(range(len(kinds)))):
        best = min(([*best[:kind], float(new), *best[kind + 1 :]] for new in _WEIGHTS), key=error)
    return best


def _kernels(episodes: Episodes, bits: int, distance: float) -> Iterator[np.ndarray]:
    mask = episodes.support.mask
    x = np.concatenate([_dense(rows.x, bits) for rows in episodes], axis=1)
    shots = mask.shape[1]
    yield np.ones((*x.shape[:2], shots))
    if x.shape[-1]:
        shares = mask / np.maximum(mask.sum(1, keepdims=True), 1)
        dense = x - shares[:, None] @ x[:, :shots]
        yield dense @ dense[:, :shots].mT / distance
        distances = squared_distances(dense, dense[:, :shots]) / distance
        yield from (np.exp(-distances / length) for length in _LENGTHS)
    if bits:
        support, query = (rows.x[..., -bits:] for rows in episodes)
        yield np.concatenate([_tanimoto(side, support) for side in (support, query)], axis=1)


def _real_pairs(episodes: Episodes) -> np.ndarray:
    mask, queries = episodes.support.mask, episodes.query.x.shape[1]
    return np.pad(mask, ((0, 0), (0, queries)), constant_values=True)[..., None] & mask[:, None]


def _dense(x: np.ndarray, bits: int) -> np.ndarray:
    """Returns the rows as flat floats, without the fingerprint."""
    flat = np.asarray(x).reshape(*x.shape[:2], -1)[..., : -bits or None].astype(float)
    return flat / 255 if holds_pixels(x, 2) else flat


def squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    lengths = np.square(first).sum(-1)[..., None] + np.square(second).sum(-1)[:, None]
    return np.maximum(lengths - 2 * first @ second.mT, 0)


_tanimoto = jax.jit(jax.vmap(tanimoto))
