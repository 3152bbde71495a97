"""Turns labelled examples into episodes, and molecules into fingerprints."""

import importlib
from typing import TYPE_CHECKING, Any

from metadeconf.data.class_tasks import class_sampler
from metadeconf.data.clusters import cluster_bins
from metadeconf.data.regression_tasks import TaskSampler, task_sampler
from metadeconf.data.samplers import PoolSampler, Sampler
from metadeconf.data.tfds_pools import TaskPool, from_tfds

if TYPE_CHECKING:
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


def __getattr__(name: str) -> Any:
    """Imports the fingerprints on first use, since the core runs with JAX's own packages alone."""
    if name not in ("Fingerprints", "fingerprints"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("metadeconf.sources.molecules"), name)


def __dir__() -> list[str]:
    """Lists the module's names, with those that are not imported yet."""
    return sorted({*__all__, *globals()})
