"""Turns labelled examples into episodes."""

from metadeconf.data.clusters import cluster_bins
from metadeconf.data.samplers import class_sampler

__all__ = ["class_sampler", "cluster_bins"]
