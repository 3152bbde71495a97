"""Gives each of a CPU's cores a share of the tasks, where the caller has made no device of each.

XLA runs most of a step's operations on one core, whereas whole tasks keep all cores busy. This
needs Python between two compiled programs, so it serves only steps that are called outside `jit`.
"""

import functools
import math
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from metadeconf._engine.speed.compiling import Program, is_eager
from metadeconf._engine.speed.spread import has_images
from metadeconf.base.episodes import Episodes, length
from metadeconf.base.learner import Learner
from metadeconf.base.machine import cores
from metadeconf.base.state import State

# Rows times weights. A smaller step ends too soon for threads to pay.
_LEAST_WORK = 2e7
# A convolution uses each weight at many places of an image.
_IMAGE_FACTOR = 20
# Each share holds a task's activations, and a gradient of its own.
_MOST_SHARES = 8


def thread_shares(learner: Learner, state: State, episodes: Episodes) -> int:
    """Tells into how many shares to cut a batch. With 1, no threads are used."""
    if learner.devices or learner.tasks_at_once or not _is_large(state, episodes):
        return 1
    arrays = [leaf for leaf in jax.tree.leaves((state, episodes)) if isinstance(leaf, jax.Array)]
    if not (is_eager() and jax.default_backend() == "cpu" and all(map(is_on_one_cpu, arrays))):
        return 1
    tasks = length(episodes.query.x)
    return math.ceil(tasks / math.ceil(tasks / min(cores(), _MOST_SHARES)))


def on_threads(
    function: Program, settings: tuple[Hashable, ...], shares: int, *arguments: Any
) -> list[Any]:
    """Returns `function(*settings, place, *arguments)` for each share's place."""
    # It is traced here, since JAX's options and Flax's interceptors belong to the calling thread.
    traced = function.outermost.trace(*settings, 0, *arguments)
    placed = tuple(getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(arguments))
    slot = _slot(traced.jaxpr, placed)
    if not slot:
        slot.append(traced.lower().compile())
    with ThreadPoolExecutor(shares) as pool:
        return list(
            pool.map(lambda at: jax.block_until_ready(slot[0](at, *arguments)), range(shares))
        )


@functools.lru_cache(maxsize=16)
def _slot(jaxpr: Any, placed: Hashable) -> list[Any]:
    return []


def _is_large(state: State, episodes: Episodes) -> bool:
    rows = sum(math.prod(jax.tree.leaves(side.x)[0].shape[:2]) for side in episodes)
    factor = _IMAGE_FACTOR if has_images(episodes) else 1
    return factor * rows * sum(leaf.size for leaf in jax.tree.leaves(state.params)) >= _LEAST_WORK


def is_on_one_cpu(array: jax.Array) -> bool:
    devices: set[Any] = array.sharding.device_set
    return [device.platform for device in devices] == ["cpu"]
