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
    # The model's arrays that no gradient changes, such as a frozen base.
    constants: Any
    optimizer_state: Any
    signature: Signature = struct.field(pytree_node=False)
    # The names of the model's sites, in the order of a pass.
    sites: tuple[str, ...] = struct.field(pytree_node=False)
    # Batch norm's running averages, by layer.
    averages: Any = None


class Adapted(struct.PyTreeNode):
    """Holds a model that has adapted to one task. Its layout is not part of the interface."""

    params: Any
    constants: Any
    # The fast weights, which the inner loop has adapted, by name.
    fast: Any
    signature: Signature = struct.field(pytree_node=False)
    # The number of inner steps that have been taken.
    step: Any = 0
    # Batch norm's running averages, as in `State`.
    averages: Any = None
    # The support set's statistics for each batch norm call. With None, batch norm takes them from
    # the rows that it is given.
    moments: tuple[Moments, ...] | None = None
    # True for the classes that the task has, if its rows say.
    classes: jax.Array | None = None
    # These two serve training passes only; see `Pass`.
    plans: tuple[Any, ...] | None = None
    support_sites: Any = None
