"""The Gaussian process with which the references fit a support set.

Only the weights of its kernel's terms are tuned across tasks.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.base.codec import Stored
from metadeconf.gp.conditioning import ridge_weights
from metadeconf.gp.kernels import squared_distances, tanimoto

# Tuning tries these weights for each term, in this many sweeps over the terms. The grid has
# half-decade steps around the noise variance of 1, and is a rule of thumb.
_WEIGHTS, _SWEEPS = (0.0, *np.logspace(-2, 3, 11)), 2


@dataclasses.dataclass(frozen=True)
class SupportKernel(Stored):
    """Gaussian process regression on a support set, with a noise variance of 1.

    The kernel is a weighted sum of a constant term, a linear one, several Gaussian (RBF) ones and,
    for molecules, a Tanimoto one.

    Attributes:
        weights: The weight of each term, in that order. Terms beyond the list are left out.
        bits: How many inputs, at the end, are a fingerprint.
        distance: The mean squared distance between a task's rows.
        lengths: The squared length scales of the Gaussian terms, as multiples of `distance`.
    """

    weights: list[float]
    bits: int
    distance: float = 1.0
    lengths: tuple[float, ...] = (0.03, 0.2, 1.5)

    def __call__(self, episodes: Episodes, residuals: np.ndarray) -> np.ndarray:
        """Returns the posterior mean at the query rows, given the support rows' `residuals`."""
        terms = zip(self.weights, self._terms(episodes), strict=False)
        kernel = np.asarray(sum(weight * term for weight, term in terms))
        return _regress(kernel, episodes.support, residuals)

    def tuned(self, episodes: Episodes, support: np.ndarray, query: np.ndarray) -> "SupportKernel":
        """Returns a copy whose weights best predict the `query` residuals from the `support` ones.

        It minimises the squared error by coordinate descent over a grid.
        """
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
    """Returns the queries' posterior mean, for a `kernel` shaped as `_terms` yields them."""
    mask, shots = support.mask, support.mask.shape[1]
    gram = kernel[:, :shots] * (mask[..., None] & mask[:, None])
    noise = 1 / np.where(mask, support.shares, 1)
    return kernel[:, shots:] @ ridge_weights(gram, residuals * mask[..., None], noise)
