"""Turns states into named host arrays and back, for `save`, `load` and checkpoints."""

import hashlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from metadeconf._engine.first_state import existing_model_arrays
from metadeconf.base.errors import require
from metadeconf.base.learner import Learner
from metadeconf.base.state import State
from metadeconf.base.weight_names import Named, by_name
from metadeconf.training.migrations import AVERAGES, with_averages, with_constants_moved

Arrays = dict[str, np.ndarray]


def checksum(arrays: Arrays) -> str:
    """Returns the SHA-256 of the arrays' names and values.

    Orbax's own checks do not cover the values of large arrays.
    """
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode() + np.asarray(arrays[name]).tobytes())
    return digest.hexdigest()


def named_arrays(tree: Any) -> Arrays:
    """Names host arrays by their paths, so that any machine can read them whatever its devices.

    If an array is sharded among hosts, all of them must call this.
    """
    return {name: _on_host(leaf) for name, leaf in by_name(tree, ".").items()}


def from_named_arrays(arrays: Arrays, like: Any, source: Path) -> Any:
    """Returns a tree of the stored arrays, with the structure and any mesh shardings of `like`."""
    expected = by_name(like, ".")
    shapes = {
        name: jax.eval_shape(_as_data, leaf) if _is_key(leaf) else leaf
        for name, leaf in expected.items()
    }
    arrays = with_averages(with_constants_moved(arrays, expected), expected)
    for name in filter(AVERAGES.match, expected):
        # A learner with another number of inner steps has another number of rows.
        if name in arrays and arrays[name].shape[1:] == shapes[name].shape[1:]:
            shapes[name] = arrays[name]
    for name in sorted(expected.keys() | arrays.keys()):
        stored, needed = (
            list(side[name].shape) if name in side else "absent" for side in (arrays, shapes)
        )
        require(
            stored == needed,
            f"{source} does not fit this learner: {name} is {stored} there and {needed} here. "
            "Build the learner with the model, regularizers and optimizer that it was saved with.",
        )
    leaves = (_restored(arrays[name], leaf) for name, leaf in expected.items())
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def frozen_base(learner: Learner, state: State, prefix: str = "") -> Named:
    """Returns the frozen base: the constants that come with the model, such as pretrained weights.

    The keys are their names among stored arrays, after `prefix`.
    """
    model_arrays, names = (
        existing_model_arrays(learner, state.signature),
        zip(by_name(state), by_name(state, "."), strict=True),
    )
    return {
        prefix + stored: model_arrays[name]
        for name, stored in names
        if name in model_arrays and name.startswith("constants/")
    }


def without_base(arrays: Arrays, base: Named) -> tuple[Arrays, dict[str, Any] | None]:
    """Leaves out the arrays that equal those of the frozen `base`.

    Returns the other arrays, and the names and checksum of those left out, or None if none were.
    """
    same = {
        name: arrays[name]
        for name in base
        if np.array_equal(arrays[name], _as_stored(base[name]), equal_nan=True)
    }
    kept = {name: array for name, array in arrays.items() if name not in same}
    return kept, {"names": list(same), "sha256": checksum(same)} if same else None


def with_base(arrays: Arrays, record: dict[str, Any] | None, base: Named, source: Path) -> Arrays:
    """Puts back the arrays that `without_base` left out. Refuses a base with another checksum."""
    if record is None:
        return arrays
    same = {name: _as_stored(base[name]) for name in record["names"] if name in base}
    require(
        checksum(same) == record["sha256"],
        f"{source} was stored without the model's frozen weights, and this learner's are not the "
        "same; build it on the same pretrained model, at the same revision.",
    )
    return arrays | same


def _on_host(leaf: Any) -> np.ndarray:
    """Returns a leaf as a NumPy array, gathering it if it is sharded among hosts."""
    leaf = _as_data(leaf)
    if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        leaf = multihost_utils.process_allgather(leaf, tiled=True)
    return np.asarray(leaf)


def _as_stored(leaf: Any) -> np.ndarray:
    """Returns a leaf as a NumPy array of the dtype that it has in a state, as JAX narrows it."""
    array = _on_host(leaf)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _restored(array: Any, like: Any) -> jax.Array:
    """Turns a stored array into a JAX array or PRNG key, with any mesh sharding of `like`."""
    if array.dtype in (jnp.bfloat16, jnp.float16):  # Formats 1 and 2 kept no master weights.
        array = array.astype(jnp.promote_types(array.dtype, like.dtype))
    sharding = None if isinstance(like, jax.core.Tracer) else getattr(like, "sharding", None)
    placed: jax.Array
    if isinstance(sharding, NamedSharding):
        placed = jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])
    else:
        placed = jnp.asarray(array)
    if not _is_key(like):
        return placed
    return jax.random.wrap_key_data(placed, impl=jax.random.key_impl(jnp.zeros((), like.dtype)))


def _is_key(leaf: Any) -> bool:
    """Tells whether a leaf is a typed PRNG key."""
    return jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def _as_data(leaf: Any) -> Any:
    """Returns the raw integers of a PRNG key, and any other leaf as it is."""
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
