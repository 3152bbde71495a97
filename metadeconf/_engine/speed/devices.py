"""Places work on several devices, of one host or many. With `devices=None` JAX places it."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from metadeconf.base.errors import require
from metadeconf.base.learner import Devices

OnShare = Callable[[Any, Any], Any]

# The name of the one axis of the mesh that is made from a learner's devices.
_TASKS = "tasks"


def device_count(devices: Devices) -> int:
    """Counts a learner's devices. None counts as one."""
    return len(devices) if devices else 1


def full_precision_matmuls() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which matrix products have full float32 precision.

    Accelerators otherwise round their inputs to fewer bits. A CPU never does.
    """
    on_cpu = jax.default_backend() == "cpu"
    return contextlib.nullcontext() if on_cpu else jax.default_matmul_precision("highest")


def in_shares(devices: Devices, function: OnShare, common: Any, divided: Any) -> Any:
    """Runs `function(common, share)` on each device, and concatenates the results.

    Each device gets an equal share of the leading axis of `divided`. Pass all other arrays in
    `common`, since `shard_map` mistypes those that a closure holds.
    """
    return _sharded(devices, function, divides_results=True)(common, divided)


def sum_of_shares(devices: Devices, function: OnShare, common: Any, divided: Any) -> Any:
    """Works as `in_shares` does, but gives every device the sum of the results."""

    def summed(common: Any, share: Any) -> Any:
        result = function(common, share)
        return jax.lax.psum(result, _mesh(devices).axis_names) if devices else result

    return _sharded(devices, summed, divides_results=False)(common, divided)


def padded_to(length: int, array: jax.Array, axis: int = 0) -> jax.Array:
    """Pads an axis to `length` by repeating its last entry, so that shares come out equal."""
    last = jax.lax.slice_in_dim(array, -1, None, axis=axis)
    return jnp.concatenate([array, *[last] * (length - array.shape[axis])], axis)


def on_every_device(devices: Devices, tree: Any) -> Any:
    """Makes each device hold all of `tree`, so that every host can read it.

    Call it inside `jit`.
    """
    return jax.lax.with_sharding_constraint(tree, _replicated(devices)) if devices else tree


def copied_to(devices: Devices, tree: Any) -> Any:
    """Puts arrays that are the same on every host on all devices. Call it outside `jit`."""

    def copy(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            data = copy(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        if getattr(leaf, "sharding", None) == _replicated(devices):
            return leaf
        # Unlike `device_put`, this does not send a whole pool between hosts to compare it.
        return jax.make_array_from_process_local_data(_replicated(devices), np.asarray(leaf))

    is_placed = not devices or not jax.sharding.get_abstract_mesh().empty
    return tree if is_placed else jax.tree.map(copy, tree)


def _sharded(devices: Devices, function: OnShare, divides_results: bool) -> Any:
    """Wraps `function(common, divided)` in a `shard_map` over the devices, if there are any."""
    if not devices:
        return function
    mesh = _mesh(devices)
    divided = PartitionSpec(mesh.axis_names)
    # With check_vma, every loop in a user's model or method would need annotations.
    return jax.shard_map(
        function,
        mesh=mesh,
        in_specs=(PartitionSpec(), divided),
        out_specs=divided if divides_results else PartitionSpec(),
        check_vma=False,
    )


def _replicated(devices: Devices) -> NamedSharding:
    """Returns the sharding in which every device holds the whole array."""
    return NamedSharding(_mesh(devices), PartitionSpec())


def _mesh(devices: Devices) -> Any:
    """Returns a mesh of the devices, or the caller's if one is set, since JAX allows no other."""
    current = jax.sharding.get_abstract_mesh()
    if current.empty:
        return Mesh(np.array(devices), (_TASKS,))
    require(
        current.size == device_count(devices),
        f"The learner has {device_count(devices)} devices, and the mesh that is set has "
        f"{current.size}; leave out devices=, and shard the episodes on that mesh.",
    )
    return current
