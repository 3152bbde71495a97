"""Loops over a batch, for operations that are slow or unsafe in their batched form."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec


def map_in_turn(function: Callable[[Any, Any], Any], common: Any, stacks: Any) -> Any:
    """Stacks `function(common, entry)` over the first axis of the `stacks`, one entry at a time.

    The compiler cannot divide a loop among devices, so on a mesh each device loops over a share.
    """

    def in_turn(common: Any, stacks: Any) -> Any:
        return jax.lax.map(lambda entry: function(common, entry), stacks)

    # Use each automatic axis, as long as the entries still divide evenly among the devices.
    mesh, axes = jax.sharding.get_abstract_mesh(), ()
    for axis in mesh.auto_axes:
        wider: tuple[str, ...] = (*axes, axis)
        if len(jax.tree.leaves(stacks)[0]) % math.prod(mesh.shape[name] for name in wider) == 0:
            axes = wider  # type: ignore[assignment]
    if not axes:
        return in_turn(common, stacks)
    divided = PartitionSpec(axes)
    return jax.shard_map(
        in_turn,
        in_specs=(PartitionSpec(), divided),
        out_specs=divided,
        axis_names=frozenset(mesh.auto_axes),
        check_vma=False,
    )(common, stacks)
