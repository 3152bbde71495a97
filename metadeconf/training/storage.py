"""Saves and loads a state. It is Orbax arrays and JSON, so loading runs no code."""

import hashlib
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metadeconf._engine.first_state import abstract_state
from metadeconf._engine.state_checks import checked_episodes
from metadeconf.base.episodes import Episodes
from metadeconf.base.errors import DamageError, require
from metadeconf.base.files import (
    format_version,
    local_path,
    read_manifest,
    replacing,
    require_free,
    write_json,
)
from metadeconf.base.learner import Learner
from metadeconf.base.signature import Signature
from metadeconf.base.state import State
from metadeconf.base.weight_names import by_name
from metadeconf.training.hosts import is_first_host

# Format 1 has one array of inputs and one label for each row, and is still written for those.
FORMAT_VERSION = 2
MANIFEST, _CHECKSUM = "state.json", "arrays.sha256"
_MOMENTS = "constants.moments."


def save(directory: str | os.PathLike[str], state: State) -> None:
    """Stores a state in a new or empty local folder. Nothing is ever overwritten.

    The folder holds `state.json`, with the format version and the shapes of the data, and the
    arrays as an Orbax checkpoint with a checksum. It holds no code, and can move between machines.
    Format 1 describes one array of inputs and one label for each row, and format 2 any other data.

    Of several hosts, the first one writes, and the others return at once.

    Args:
        directory: The folder.
        state: The `State` to store.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((4, 5, 3)), np.ones((4, 5, 1)))
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> learner = md.learner(md.models.mlp(()), md.regression())
        >>> state = md.init(learner, key, episodes)
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     md.save(folder, state)
        ...     int(md.load(folder, learner).step)
        0
    """
    import orbax.checkpoint as ocp  # Slow to import.

    if not is_first_host():
        return
    alone = ocp.options.MultiprocessingOptions(active_processes={0}, barrier_sync_key_prefix="save")
    folder = local_path(directory).absolute()
    require_free(folder)
    arrays = named_arrays(state)
    with replacing(folder) as draft:
        plain = state.signature.as_plain()
        version = {"format_version": 1 if plain else FORMAT_VERSION}
        write_json(draft / MANIFEST, version | (plain or state.signature.to_dict()))
        with ocp.StandardCheckpointer(multiprocessing_options=alone) as checkpointer:
            checkpointer.save(draft / "arrays", arrays)
        (draft / _CHECKSUM).write_bytes(checksum(arrays).encode())


def load(
    directory: str | os.PathLike[str], learner: Learner, *, episodes: Episodes | None = None
) -> State:
    """Reads a state that `save` stored. It runs no code from the files.

    Args:
        directory: The folder that `save` wrote.
        learner: A learner with the same model, methods and optimizer as the saved one.
        episodes: An example batch. It is needed only if the data's pytree has classes of your own.

    Returns:
        The `State`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((4, 5, 3)), np.ones((4, 5, 1)))
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> learner = md.learner(md.models.mlp(()), md.regression())
        >>> state = md.init(learner, key, episodes)
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     md.save(folder, state)
        ...     int(md.load(folder, learner).step)
        0
    """
    folder = local_path(directory).absolute()
    if episodes is None:
        signature = read_signature(folder)
    else:
        format_version(folder / MANIFEST, FORMAT_VERSION)
        signature = Signature.of(learner.objective, checked_episodes(learner, episodes, None).query)
    return from_named_arrays(read_arrays(folder), abstract_state(learner, signature), folder)


def read_signature(folder: Path) -> Signature:
    path = folder / MANIFEST
    if format_version(path, FORMAT_VERSION) == 1:
        return Signature.plain(*read_manifest(path, 1, "row_shape", "dtype", "outputs"))
    stored = read_manifest(path, FORMAT_VERSION, *Signature._fields)
    return Signature.from_dict(dict(zip(Signature._fields, stored, strict=True)))


def read_arrays(folder: Path) -> dict[str, np.ndarray]:
    """Reads the arrays, and checks their checksum. States of the first release have none."""
    import orbax.checkpoint as ocp  # Slow to import.

    damage = DamageError(f"The arrays in {folder} are damaged; restore them from a copy.")
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            arrays = checkpointer.restore(folder.absolute() / "arrays")
    except Exception as error:  # Orbax and TensorStore raise many types, bare Exception included.
        raise damage from error
    if (folder / _CHECKSUM).exists() and (folder / _CHECKSUM).read_bytes() != checksum(
        arrays
    ).encode():
        raise damage
    return arrays


def checksum(arrays: dict[str, np.ndarray]) -> str:
    """Orbax's own checks do not cover the values of large arrays."""
    state = hashlib.sha256()
    for name in sorted(arrays):
        state.update(name.encode() + np.asarray(arrays[name]).tobytes())
    return state.hexdigest()


def named_arrays(tree: Any) -> dict[str, np.ndarray]:
    """Names host arrays by their paths, so that any machine can read them whatever its devices."""
    return {name: np.asarray(_as_data(leaf)) for name, leaf in by_name(tree, ".").items()}


def from_named_arrays(arrays: dict[str, np.ndarray], like: Any, source: Path) -> Any:
    expected = by_name(like, ".")
    shapes = {
        name: jax.eval_shape(_as_data, leaf) if _is_key(leaf) else leaf
        for name, leaf in expected.items()
    }
    arrays = _with_constants_moved(arrays, expected)
    for name in sorted(expected.keys() | arrays.keys()):
        stored, needed = (
            list(side[name].shape) if name in side else "absent" for side in (arrays, shapes)
        )
        require(
            stored == needed,
            f"{source} does not fit this learner: {name} is {stored} there and {needed} here. "
            "Build the learner with the model, regularizers and optimizer that it was saved with.",
        )
    leaves = (
        jax.random.wrap_key_data(jnp.asarray(arrays[name]), impl=_generator_of(leaf))
        if _is_key(leaf)
        else jnp.asarray(arrays[name])
        for name, leaf in expected.items()
    )
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _with_constants_moved(
    arrays: dict[str, np.ndarray], expected: dict[str, Any]
) -> dict[str, np.ndarray]:
    """The first release kept a function pair's running averages among its weights, with their
    optimizer state and rates. It also kept moments for a frozen module that has its own."""
    arrays = dict(arrays)
    for name in expected.keys() - arrays.keys():
        path = name.replace("constants.", "model.", 1)
        if (moved := arrays.get(f"params.weights.{path}")) is not None:
            spellings = (path, path.replace(".", "/"))
            arrays = {key: some for key, some in arrays.items() if not key.endswith(spellings)}
            arrays[name] = moved
    if not any(name.startswith(_MOMENTS) for name in expected):
        arrays = {name: some for name, some in arrays.items() if not name.startswith(_MOMENTS)}
    return arrays


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def _generator_of(key: Any) -> Any:
    return jax.random.key_impl(jnp.zeros((), key.dtype))


def _as_data(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
