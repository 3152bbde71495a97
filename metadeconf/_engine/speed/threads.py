"""Divides an outer step's tasks among threads, so that it uses all of a CPU's cores.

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

# These three limits are rules of thumb.
# The least work, in rows times weights, for threads. A smaller step ends too soon for them to pay.
_LEAST_WORK = 2e7
# Work on images counts this many times, since a convolution uses each weight at many positions.
_IMAGE_FACTOR = 20
# The most threads. Each needs memory for its activations and its copy of the gradient.
_MOST_SHARES = 8


def thread_shares(learner: Learner, state: State, episodes: Episodes) -> int:
    """Returns the number of threads among which to divide a batch. With 1, none are started."""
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
    """Returns `function(*settings, place, *arguments)` for each `place` in `range(shares)`.

    Each call runs on a separate thread, and all use one compiled program.
    """
    # It is traced here, since JAX's options and Flax's interceptors belong to the calling thread.
    traced = function.outermost.trace(*settings, 0, *arguments)
    shardings = tuple(getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(arguments))
    slot = _executable_slot(traced.jaxpr, shardings)
    if not slot:
        slot.append(traced.lower().compile())
    with ThreadPoolExecutor(shares) as pool:
        return list(
            pool.map(lambda place: jax.block_until_ready(slot[0](place, *arguments)), range(shares))
        )


@functools.lru_cache(maxsize=16)
def _executable_slot(jaxpr: Any, shardings: Hashable) -> list[Any]:
    """Returns a cached list in which to keep the executable of this jaxpr and these shardings."""
    return []


def _is_large(state: State, episodes: Episodes) -> bool:
    """Tells whether a step has enough work for threads to pay."""
    rows = sum(math.prod(jax.tree.leaves(side.x)[0].shape[:2]) for side in episodes)
    factor = _IMAGE_FACTOR if has_images(episodes) else 1
    return factor * rows * sum(leaf.size for leaf in jax.tree.leaves(state.params)) >= _LEAST_WORK


def is_on_one_cpu(array: jax.Array) -> bool:
    """Tells whether an array lies on a single device, which is a CPU."""
    devices: set[Any] = array.sharding.device_set
    return [device.platform for device in devices] == ["cpu"]
