"""Turns labelled examples into episodes."""

from metadeconf.data.class_tasks import class_sampler
from metadeconf.data.clusters import cluster_bins
from metadeconf.data.regression_tasks import task_sampler
from metadeconf.data.samplers import Sampler
from metadeconf.data.tfds_pools import TaskPool, from_tfds

__all__ = ["Sampler", "TaskPool", "class_sampler", "cluster_bins", "from_tfds", "task_sampler"]
