"""The kinds of numeric label. Each is a subclass of `Likelihood`, in a file of its own."""

from metadeconf.gp.arrays import namespace
from metadeconf.gp.likelihoods.base import Labels, Likelihood
from metadeconf.gp.likelihoods.count import Count
from metadeconf.gp.likelihoods.normal import Normal
from metadeconf.gp.likelihoods.positive import Positive
from metadeconf.gp.likelihoods.proportion import Proportion
from metadeconf.gp.likelihoods.rating import Rating

__all__ = [
    "Count",
    "Labels",
    "Likelihood",
    "Normal",
    "Positive",
    "Proportion",
    "Rating",
    "namespace",
]
