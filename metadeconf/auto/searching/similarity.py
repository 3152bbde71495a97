"""The kernel of a search, which says how alike two candidates are."""

import dataclasses

import numpy as np

from metadeconf.base.codec import Stored
from metadeconf.gp.kernels import squared_distances, tanimoto

# Rows are the same candidate well within this squared distance, which allows for rounded inputs.
_SAME = 1e-4


@dataclasses.dataclass(frozen=True)
class Similarity(Stored):
    """Is a Matérn 5/2 kernel on a row's first inputs, times a Tanimoto kernel on a fingerprint.

    Attributes:
        scales: For each of the first inputs, one over its length scale.
        noise: The share of a label's variance that not even the nearest candidate shares.
        bits: How many inputs, after those, are a fingerprint.
    """

    scales: np.ndarray
    noise: float
    bits: int = 0

    @classmethod
    def of_rows(cls, x: np.ndarray, width: int, bits: int) -> "Similarity":
        """Guesses a kernel without labels: the length scale is the usual distance of two rows."""
        distance = np.sqrt(2 * x[:, : width - bits].var(0).sum())
        return cls(np.full(width - bits, 1 / (distance or 1)), 0.1, bits)

    def scaled(self, x: np.ndarray) -> np.ndarray:
        return x[..., : len(self.scales)] * self.scales

    def __call__(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns the covariances of two sets of rows, without the noise."""
        values = matern(squared_distances(self.scaled(first), self.scaled(second)))
        if self.bits:
            own = np.s_[:, len(self.scales) : len(self.scales) + self.bits]
            values *= tanimoto(first[own], second[own])
        return (1 - self.noise) * values

    def with_anchors(self, x: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        """Returns the covariances, in which a row shares its noise with an anchor at its place."""
        distances = squared_distances(self.scaled(x), self.scaled(anchors))
        return (1 - self.noise) * matern(distances) + self.noise * np.exp(-distances / _SAME)

    def shortened(self, factor: float) -> "Similarity":
        return dataclasses.replace(self, scales=self.scales * factor)


def matern(squared: np.ndarray) -> np.ndarray:
    """Returns the Matérn 5/2 correlation at squared distances."""
    distances = np.sqrt(5 * squared)
    return (1 + distances + 5 / 3 * squared) * np.exp(-distances)
