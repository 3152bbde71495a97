"""Under `jax.distributed`, every host runs the whole program. The first one writes the files."""

from typing import Any

import jax
from jax.experimental import multihost_utils


def is_first_host() -> bool:
    return jax.process_index() == 0


def from_first_host(tree: Any) -> Any:
    """Every host must call this."""
    if jax.process_count() == 1 or tree is None:
        return tree
    return multihost_utils.broadcast_one_to_all(tree)
