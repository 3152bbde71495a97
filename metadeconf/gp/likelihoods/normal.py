"""Labels that can be any number."""

import dataclasses

from metadeconf.gp.arrays import Array
from metadeconf.gp.likelihoods.base import Likelihood


@dataclasses.dataclass(frozen=True)
class Normal(Likelihood):
    """Takes a label as any number. Its latent value is the standardised label."""

    name = "normal"

    @property
    def description(self) -> str:
        return "a number of either sign, with heavy tails"

    def warp(self, y: Array) -> Array:
        return y

    def unwarp(self, warped: Array) -> Array:
        return warped

    def expected(self, mean: Array, variance: Array) -> Array:
        return self.inverse(mean)
