"""The arrays that training and adaptation produce."""

from typing import Any

import jax
from flax import struct

from metadeconf.base.episodes import Moments
from metadeconf.base.signature import Signature


class State(struct.PyTreeNode):
    """Holds all that the next outer step needs. `state.replace(params=...)` makes an altered copy.

    The state of `protonet` or `ridge` also serves a learner with another number of ways.

    Attributes:
        step: The number of outer steps taken.
        params: All that is meta-learned. Its layout is not part of the interface, and
            `md.parameters` gives it by name.
    """

    step: jax.Array
    params: Any
    constants: Any
    optimizer_state: Any
    signature: Signature = struct.field(pytree_node=False)
    sites: tuple[str, ...] = struct.field(pytree_node=False)
    # Batch norm's running averages, by layer.
    averages: Any = None


class Adapted(struct.PyTreeNode):
    """Holds a model that has adapted to one task. Its layout is not part of the interface."""

    params: Any
    constants: Any
    fast: Any
    signature: Signature = struct.field(pytree_node=False)
    # The number of inner steps that have been taken.
    step: Any = 0
    averages: Any = None
    # None makes batch norm measure the rows that it is given.
    moments: tuple[Moments, ...] | None = None
    classes: jax.Array | None = None
    # For training passes only; see `Pass`.
    plans: tuple[Any, ...] | None = None
    support_sites: Any = None
