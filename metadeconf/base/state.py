"""The arrays that training and adaptation produce."""

from typing import Any

import jax
from flax import struct

from metadeconf.base.episodes import Moments
from metadeconf.base.signature import Signature


class State(struct.PyTreeNode):
    """All that the next outer step needs. `state.replace(params=...)` makes an altered copy.

    Attributes:
        step: The outer steps taken.
        params: All that is meta-learned. Its layout is not part of the interface.
    """

    step: jax.Array
    params: Any
    constants: Any
    optimizer_state: Any
    signature: Signature = struct.field(pytree_node=False)
    sites: tuple[str, ...] = struct.field(pytree_node=False)


class Adapted(struct.PyTreeNode):
    """A model adapted to one task, for `predict`. Its layout is not part of the interface."""

    params: Any
    constants: Any
    fast: Any
    signature: Signature = struct.field(pytree_node=False)
    # None makes batch norm measure the rows that it is given.
    moments: tuple[Moments, ...] | None = None
    classes: jax.Array | None = None
    # For training passes only; see `Pass`.
    plans: tuple[Any, ...] | None = None
    support_sites: Any = None
