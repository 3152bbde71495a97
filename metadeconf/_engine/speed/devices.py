"""Places work on several devices, of one host or many. With `devices=None` JAX places it."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from metadeconf.base.learner import Devices

OnShare = Callable[[Any, Any], Any]

_TASKS = "tasks"


def device_count(devices: Devices) -> int:
    return len(devices) if devices else 1


def in_float32() -> contextlib.AbstractContextManager[Any]:
    """Keeps an accelerator from rounding the inputs of products to fewer bits. A CPU never does."""
    on_cpu = jax.default_backend() == "cpu"
    return contextlib.nullcontext() if on_cpu else jax.default_matmul_precision("highest")


def in_shares(devices: Devices, function: OnShare, common: Any, divided: Any) -> Any:
    """Gives each device an equal share of the leading axis, and joins their results along it.

    Pass all other arrays in `common`: `shard_map` mistypes those that a closure holds.
    """
    return _sharded(devices, function, PartitionSpec(_TASKS))(common, divided)


def sum_of_shares(devices: Devices, function: OnShare, common: Any, divided: Any) -> Any:
    """Works as `in_shares` does, but gives every device the sum of the results."""

    def summed(common: Any, share: Any) -> Any:
        result = function(common, share)
        return jax.lax.psum(result, _TASKS) if devices else result

    return _sharded(devices, summed, PartitionSpec())(common, divided)


def padded_to(length: int, tree: Any) -> Any:
    """Repeats the last entry of the leading axis, so that the shares come out equal."""

    def pad(leaf: jax.Array) -> jax.Array:
        missing = length - len(leaf)
        return jnp.concatenate([leaf, *[leaf[-1:]] * missing]) if missing else leaf

    return jax.tree.map(pad, tree)


def on_every_device(devices: Devices, tree: Any) -> Any:
    """Makes each device hold all of `tree`, so that every host can read it.

    Call it inside `jit`.
    """
    return jax.lax.with_sharding_constraint(tree, _whole(devices)) if devices else tree


def copied_to(devices: Devices, tree: Any) -> Any:
    """Puts arrays that are the same on every host on all devices. Call it outside `jit`."""

    def copy(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            data = copy(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        if getattr(leaf, "sharding", None) == _whole(devices):
            return leaf
        # Unlike `device_put`, this does not send a whole pool between hosts to compare it.
        return jax.make_array_from_process_local_data(_whole(devices), np.asarray(leaf))

    return jax.tree.map(copy, tree) if devices else tree


def _sharded(devices: Devices, function: OnShare, results: PartitionSpec) -> Any:
    if not devices:
        return function
    # With check_vma, every loop in a user's model or method would need annotations.
    return jax.shard_map(
        function,
        mesh=_mesh(devices),
        in_specs=(PartitionSpec(), PartitionSpec(_TASKS)),
        out_specs=results,
        check_vma=False,
    )


def _whole(devices: Devices) -> NamedSharding:
    return NamedSharding(_mesh(devices), PartitionSpec())


def _mesh(devices: Devices) -> Mesh:
    return Mesh(np.array(devices), (_TASKS,))
