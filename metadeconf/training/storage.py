"""Saves and loads a state. It is Orbax arrays and JSON, so loading runs no code."""

import hashlib
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metadeconf.errors import DamageError, require
from metadeconf.files import read_manifest, replacing, write_json
from metadeconf.initialization import abstract_state
from metadeconf.settings import Learner
from metadeconf.state import Signature, State
from metadeconf.training.hosts import is_first_host
from metadeconf.weights import by_name

FORMAT_VERSION = 1
MANIFEST, _CHECKSUM = "state.json", "arrays.sha256"


def save(directory: str | os.PathLike[str], state: State) -> None:
    """Stores `state` in a new or empty folder. Nothing is ever overwritten.

    Of several hosts, the first one writes, and the others return at once.
    """
    import orbax.checkpoint as ocp  # Slow to import.

    if not is_first_host():
        return
    alone = ocp.options.MultiprocessingOptions(active_processes={0}, barrier_sync_key_prefix="save")
    folder = Path(directory).expanduser().absolute()
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} is in use; save to a new folder, or delete that one first.",
    )
    arrays = named_arrays(state)
    with replacing(folder) as draft:
        manifest = {"format_version": FORMAT_VERSION, **state.signature._asdict()}
        write_json(draft / MANIFEST, manifest)
        with ocp.StandardCheckpointer(multiprocessing_options=alone) as checkpointer:
            checkpointer.save(draft / "arrays", arrays)
        (draft / _CHECKSUM).write_bytes(checksum(arrays).encode())


def load(directory: str | os.PathLike[str], learner: Learner) -> State:
    """Reads a state that `save` stored. `learner` must be built as the saved one was."""
    folder = Path(directory).expanduser().absolute()
    signature, arrays = read_state(folder)
    return from_named_arrays(arrays, abstract_state(learner, signature), folder)


def read_state(folder: Path) -> tuple[Signature, dict[str, np.ndarray]]:
    """What `save` stored, without a learner. The first release wrote no checksum."""
    import orbax.checkpoint as ocp  # Slow to import.

    row_shape, *rest = read_manifest(folder / MANIFEST, FORMAT_VERSION, *Signature._fields)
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
    return Signature(tuple(row_shape), *rest), arrays


def checksum(arrays: dict[str, np.ndarray]) -> str:
    """Orbax's own checks do not cover the values of large arrays."""
    state = hashlib.sha256()
    for name in sorted(arrays):
        state.update(name.encode() + np.asarray(arrays[name]).tobytes())
    return state.hexdigest()


def named_arrays(tree: Any) -> dict[str, np.ndarray]:
    """Host arrays named by their paths, which any machine can read whatever its devices."""
    return {name: np.asarray(leaf) for name, leaf in by_name(tree, ".").items()}


def from_named_arrays(arrays: dict[str, np.ndarray], like: Any, source: Path) -> Any:
    expected = by_name(like, ".")
    for name in sorted(expected.keys() | arrays.keys()):
        stored, needed = (
            list(side[name].shape) if name in side else "absent" for side in (arrays, expected)
        )
        require(
            stored == needed,
            f"{source} does not fit this learner: {name} is {stored} there and {needed} here. "
            "Build the learner with the model, regularizers and optimizer that it was saved with.",
        )
    return jax.tree.unflatten(
        jax.tree.structure(like), [jnp.asarray(arrays[name]) for name in expected]
    )
