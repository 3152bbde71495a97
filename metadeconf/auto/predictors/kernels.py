"""Kernel ridge regression on one support set, for the references. Its weights are tuned, and
nothing else is learned across tasks."""

import itertools
from collections.abc import Sequence

import jax
import numpy as np

from metadeconf.backbones.gaussian_process import tanimoto
from metadeconf.episodes import Episodes, holds_pixels

# The squared lengths of the Gaussian kernels, as multiples of a typical squared distance.
_LENGTHS = (0.03, 0.2, 1.5)
_WEIGHTS = (0.0, *np.logspace(-2, 3, 11))
_SWEEPS = 3


def typical_distance(episodes: Episodes, bits: int) -> float:
    """The mean squared distance between a task's query rows and its support rows."""
    support, query = (_flat(rows.x)[..., : -bits or None] for rows in episodes)
    real = episodes.query.mask[..., None] & episodes.support.mask[:, None]
    return float(_distances(query, support)[real].mean()) or 1.0


def grams(episodes: Episodes, bits: int, distance: float) -> np.ndarray:
    """`[kinds, tasks, support and query rows, support rows]`: constant, linear, Gaussian and
    Tanimoto kernels. Padding in the support set is like no other row."""
    mask = np.asarray(episodes.support.mask)
    x = np.concatenate([_flat(rows.x) for rows in episodes], axis=1)
    shots, width = mask.shape[1], x.shape[-1] - bits
    kinds = [np.ones((*x.shape[:2], shots))]
    if width:
        shares = mask / np.maximum(mask.sum(1, keepdims=True), 1)
        dense = x[..., :width] - shares[:, None] @ x[:, :shots, :width]
        distances = _distances(dense, dense[:, :shots]) / distance
        kinds.append(dense @ dense[:, :shots].mT / distance)
        kinds += [np.exp(-distances / length) for length in _LENGTHS]
    if bits:
        kinds.append(np.asarray(_tanimoto(x[..., width:], x[:, :shots, width:])))
    real = np.pad(mask, ((0, 0), (0, x.shape[1] - shots)), constant_values=True)
    return np.stack(kinds) * (real[..., None] & mask[:, None])


def ridge_fit(weights: Sequence[float], kinds: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """The query rows' values, from the support rows' `residuals`. The noise variance is 1."""
    shots = residuals.shape[1]
    kernel = np.tensordot(weights, kinds[: len(weights)], 1)
    return kernel[:, shots:] @ np.linalg.solve(kernel[:, :shots] + np.eye(shots), residuals)


def tuned_weights(
    kinds: np.ndarray, support: np.ndarray, query: np.ndarray, mask: np.ndarray
) -> list[float]:
    """Those with the least squared error on the `query` residuals, found one at a time."""
    shares = mask / mask.sum(1, keepdims=True)

    def error(weights: list[float]) -> float:
        return (np.square(ridge_fit(weights, kinds, support) - query).sum(-1) * shares).sum()

    best = [1.0] * len(kinds)
    for _, kind in itertools.product(range(_SWEEPS), reversed(range(len(kinds)))):
        best = min(([*best[:kind], float(new), *best[kind + 1 :]] for new in _WEIGHTS), key=error)
    return best


def _flat(x: np.ndarray) -> np.ndarray:
    return np.asarray(x, float).reshape(*x.shape[:2], -1) / (255 if holds_pixels(x, 2) else 1)


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    lengths = np.square(first).sum(-1)[..., None] + np.square(second).sum(-1)[:, None]
    return np.maximum(lengths - 2 * first @ second.mT, 0)


_tanimoto = jax.jit(jax.vmap(tanimoto))
