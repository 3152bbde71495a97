"""Keeps the hosts of a `jax.distributed` run in agreement.

Every host runs the whole program, and the first one writes the files.
"""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from metadeconf._engine.speed.devices import device_count, sum_of_shares
from metadeconf.base.learner import Devices


def is_first_host() -> bool:
    """Tells whether this is process 0, which writes the files and shows the progress bar."""
    return jax.process_index() == 0


def from_first_host(tree: Any) -> Any:
    """Returns the first host's value on every host. Every host must call this."""
    if jax.process_count() == 1 or tree is None:
        return tree
    return multihost_utils.broadcast_one_to_all(tree)


def connect_hosts(devices: Devices) -> None:
    """Connects the hosts' devices by a first exchange. Call it just after the hosts have joined.

    CPU devices connect at their first exchange, and wait only 30 s for each other then. Later, one
    host may lag by more: it may have to compile a program, or decode data, that another has cached.
    """
    from_first_host(0)
    # The sum is of an argument, since XLA would compute one of constants without any exchange.
    add_up = jax.jit(lambda values: sum_of_shares(devices, lambda _, share: share, None, values))
    add_up(np.ones(device_count(devices))).block_until_ready()
