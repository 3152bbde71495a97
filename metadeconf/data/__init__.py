"""Turns labelled examples into episodes, and molecules into fingerprints."""

from metadeconf.data.class_tasks import class_sampler
from metadeconf.data.clusters import cluster_bins
from metadeconf.data.regression_tasks import TaskSampler, task_sampler
from metadeconf.data.samplers import PoolSampler, Sampler
from metadeconf.data.tfds_pools import TaskPool, from_tfds
from metadeconf.sources.molecules import Fingerprints, fingerprints

__all__ = [
    "Fingerprints",
    "PoolSampler",
    "Sampler",
    "TaskPool",
    "TaskSampler",
    "class_sampler",
    "cluster_bins",
    "fingerprints",
    "from_tfds",
    "task_sampler",
]
