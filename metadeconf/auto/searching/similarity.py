"""The kernel of a search, which says how alike two candidates are."""

import dataclasses

import numpy as np

from metadeconf.base.codec import Stored
from metadeconf.gp.kernels import squared_distances, tanimoto

# The squared distance within which a row counts as being at an anchor. It allows for rounded
# inputs.
_SAME = 1e-4


@dataclasses.dataclass(frozen=True)
class Similarity(Stored):
    """A Matérn 5/2 kernel on a row's first inputs, times a Tanimoto kernel on any fingerprint.

    Attributes:
        scales: For each of the first inputs, one over its length scale.
        noise: The share of a label's variance that is independent noise (the nugget).
        bits: How many inputs, after those, are a fingerprint.
    """

    scales: np.ndarray
    noise: float
    bits: int = 0

    @classmethod
    def of_rows(cls, x: np.ndarray, width: int, bits: int) -> "Similarity":
        """Guesses a kernel without labels: its length scale is the RMS distance between rows."""
        distance = np.sqrt(2 * x[:, : width - bits].var(0).sum())
        return cls(np.full(width - bits, 1 / (distance or 1)), 0.1, bits)

    def scaled(self, x: np.ndarray) -> np.ndarray:
        return x[..., : len(self.scales)] * self.scales

    def __call__(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns the covariances of two sets of rows, without the noise."""
        values = matern(squared_distances(self.scaled(first), self.scaled(second)))
        if self.bits:
            bits = np.s_[:, len(self.scales) : len(self.scales) + self.bits]
            values *= tanimoto(first[bits], second[bits])
        return (1 - self.noise) * values

    def with_anchors(self, x: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        """Returns the covariances of rows and anchors, with the nugget where the two coincide."""
        distances = squared_distances(self.scaled(x), self.scaled(anchors))
        return (1 - self.noise) * matern(distances) + self.noise * np.exp(-distances / _SAME)

    def shortened(self, factor: float) -> "Similarity":
        """Returns the kernel with its length scales divided by `factor`."""
        return dataclasses.replace(self, scales=self.scales * factor)


def matern(squared: np.ndarray) -> np.ndarray:
    """Returns the Matérn 5/2 correlation at squared distances."""
    distances = np.sqrt(5 * squared)
    return (1 + distances + 5 / 3 * squared) * np.exp(-distances)
