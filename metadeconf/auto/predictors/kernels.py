"""The Gaussian process of the references. Its kernel's weights are tuned, and nothing else is
learned across tasks."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.base.codec import Stored
from metadeconf.gp.conditioning import ridge_weights
from metadeconf.gp.kernels import squared_distances, tanimoto

# The weights that tuning tries for each term, and how often it goes through the terms.
_WEIGHTS, _SWEEPS = (0.0, *np.logspace(-2, 3, 11)), 2


@dataclasses.dataclass(frozen=True)
class SupportKernel(Stored):
    """Has a constant term, a linear one, some Gaussian ones and a Tanimoto one. The noise is 1.

    Attributes:
        weights: Those of the first few terms.
        bits: How many inputs, at the end, are a fingerprint.
        distance: The mean squared distance between a task's rows.
        lengths: The squared lengths of the Gaussian terms, as multiples of that.
    """

    weights: list[float]
    bits: int
    distance: float = 1.0
    lengths: tuple[float, ...] = (0.03, 0.2, 1.5)

    def __call__(self, episodes: Episodes, residuals: np.ndarray) -> np.ndarray:
        """Returns the query rows' values, from the support rows' `residuals`."""
        terms = zip(self.weights, self._terms(episodes), strict=False)
        kernel = np.asarray(sum(weight * term for weight, term in terms))
        return _regress(kernel, episodes.support, residuals)

    def tuned(self, episodes: Episodes, support: np.ndarray, query: np.ndarray) -> "SupportKernel":
        """Finds the weights with the least squared error on the `query` residuals, one by one."""
        distances = squared_distances(*(self._dense(rows.x) for rows in episodes[::-1]))
        real = episodes.query.mask[..., None] & episodes.support.mask[:, None]
        distance = float(distances[real].sum() / max(real.sum(), 1)) or 1.0
        scaled = dataclasses.replace(self, distance=distance)
        terms, shares = np.stack(list(scaled._terms(episodes))), episodes.query.shares
        shares = shares / shares.sum(1, keepdims=True).clip(1e-300)

        def error(weights: list[float]) -> float:
            values = _regress(np.tensordot(weights, terms, 1), episodes.support, support)
            return (np.square(values - query).sum(-1) * shares).sum()

        best = [1.0] * len(terms)
        for _, term in itertools.product(range(_SWEEPS), reversed(range(len(terms)))):
            tries = ([*best[:term], float(new), *best[term + 1 :]] for new in _WEIGHTS)
            best = min(tries, key=error)
        return dataclasses.replace(scaled, weights=best)

    def _terms(self, episodes: Episodes) -> Iterator[np.ndarray]:
        """Yields each term as `[tasks, support and query rows, support rows]`."""
        mask = episodes.support.mask
        x, shots = np.concatenate([self._dense(rows.x) for rows in episodes], axis=1), mask.shape[1]
        yield np.ones((*x.shape[:2], shots))
        if x.shape[-1]:
            shares = mask / np.maximum(mask.sum(1, keepdims=True), 1)
            x = x - shares[:, None] @ x[:, :shots]
            yield x @ x[:, :shots].mT / self.distance
            distances = squared_distances(x, x[:, :shots]) / self.distance
            yield from (np.exp(-distances / length) for length in self.lengths)
        if self.bits:
            bits = np.concatenate([rows.x[..., -self.bits :] for rows in episodes], axis=1)
            yield tanimoto(bits, bits[:, :shots])

    def _dense(self, x: np.ndarray) -> np.ndarray:
        """Returns the rows as flat floats, without the fingerprint."""
        flat = x.reshape(*x.shape[:2], -1)[..., : -self.bits or None].astype(float)
        return flat / 255 if x.dtype == np.uint8 else flat


def _regress(kernel: np.ndarray, support: Rows, residuals: np.ndarray) -> np.ndarray:
    mask, shots = support.mask, support.mask.shape[1]
    known = kernel[:, :shots] * (mask[..., None] & mask[:, None])
    noise = 1 / np.where(mask, support.shares, 1)
    return kernel[:, shots:] @ ridge_weights(known, residuals * mask[..., None], noise)
