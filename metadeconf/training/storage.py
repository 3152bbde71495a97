"""Saves and loads a state. It is Orbax arrays and JSON, so loading runs no code."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from metadeconf._engine.first_state import abstract_state, existing_model_arrays, first_state
from metadeconf._engine.meshes import device_mesh, first_specs, shardings_on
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
from metadeconf.base.weight_names import by_name, overlay
from metadeconf.training.arrays import (
    checksum,
    from_named_arrays,
    frozen_base,
    named_arrays,
    with_base,
    without_base,
)
from metadeconf.training.hosts import is_first_host
from metadeconf.training.migrations import has_earlier_layout

# The version of a saved state's folder. `migrations.py` reads the earlier ones.
FORMAT_VERSION = 3
MANIFEST, _CHECKSUM = "state.json", "arrays.sha256"
# The manifest's fields that hold the `Signature` of the data.
_DATA = ("inputs", "labels", "outputs", "label_axes")


def save(
    directory: str | os.PathLike[str], state: State, *, learner: Learner | None = None
) -> None:
    """Stores a state in a new or empty local folder. Nothing is ever overwritten.

    The folder holds `state.json`, with the format version and the shapes of the data, and the
    arrays as an Orbax checkpoint with a checksum. It holds no code, and can move between machines.

    Of several hosts, the first one writes. If the state is sharded among them, all must call this.

    Args:
        directory: The folder.
        state: The `State` to store.
        learner: With it, the frozen weights that its model brings, such as the pretrained base
            under `lora`, are left out. `load` then takes them from its learner, and refuses any
            that are not the same.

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

    require(isinstance(state, State), f"Expected a md.State, not a {type(state).__name__}.")
    arrays, left_out = without_base(
        named_arrays(state), frozen_base(learner, state) if learner else {}
    )
    if not is_first_host():
        return
    first_host_only = ocp.options.MultiprocessingOptions(
        active_processes={0}, barrier_sync_key_prefix="save"
    )
    folder = local_path(directory).absolute()
    require_free(folder)
    manifest = {"format_version": FORMAT_VERSION, **state.signature.to_dict()}
    manifest |= {"earlier_layout": state.signature.earlier_layout}
    with replacing(folder) as draft:
        write_json(draft / MANIFEST, manifest | {"left_out": left_out, "specs": _specs_of(state)})
        with ocp.StandardCheckpointer(multiprocessing_options=first_host_only) as checkpointer:
            checkpointer.save(draft / "arrays", arrays)
        (draft / _CHECKSUM).write_bytes(checksum(arrays).encode())


def load(
    directory: str | os.PathLike[str],
    learner: Learner,
    *,
    episodes: Episodes | None = None,
    like: State | None = None,
) -> State:
    """Reads a state that `save` stored. It runs no code from the files.

    Args:
        directory: The folder that `save` wrote.
        learner: A learner with the same model, methods and optimizer as the saved one.
        episodes: An example batch. It is needed only if the data's pytree has classes of your own.
        like: A state, of arrays or `jax.ShapeDtypeStruct`, whose shardings the arrays are to have.
            Without it, under `jax.set_mesh`, they are sharded as `init` would, or else as they were
            when saved, as far as the mesh has those axes.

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
    version = format_version(folder / MANIFEST, FORMAT_VERSION)
    if episodes is None:
        signature = read_signature(folder)
    else:
        signature = Signature.of(learner.objective, checked_episodes(learner, episodes, None).query)
    if version < FORMAT_VERSION:
        earlier_layout, left_out, specs = has_earlier_layout(learner, signature), None, {}
    else:
        fields = ("earlier_layout", "left_out", "specs")
        earlier_layout, left_out, specs = read_manifest(folder / MANIFEST, version, *fields)
    state = abstract_state(learner, signature._replace(earlier_layout=earlier_layout))
    arrays = with_base(read_arrays(folder), left_out, frozen_base(learner, state), folder)
    state = _with_shardings(learner, state, like, specs)
    if version < FORMAT_VERSION and state.averages:
        rows = signature.example(learner.objective)
        first = first_state(learner, jax.random.key(0), Episodes(rows, rows), earlier_layout)
        state = state.replace(averages=first.averages)
    return from_named_arrays(arrays, state, folder)


def read_signature(folder: Path) -> Signature:
    """Reads the shapes of the data from a saved state's manifest.

    Format 1 allowed only one array of inputs, and one label for each row.
    """
    path = folder / MANIFEST
    if format_version(path, FORMAT_VERSION) == 1:
        return Signature.plain(*read_manifest(path, 1, "row_shape", "dtype", "outputs"))
    stored = read_manifest(path, FORMAT_VERSION, *_DATA)
    return Signature.from_dict(dict(zip(_DATA, stored, strict=True)))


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


def _specs_of(state: State) -> dict[str, list[Any]]:
    """Returns the mesh axes over which each sharded array is divided."""
    shardings = {name: getattr(leaf, "sharding", None) for name, leaf in by_name(state).items()}
    specs = {name: list(getattr(sharding, "spec", ())) for name, sharding in shardings.items()}
    return {name: spec for name, spec in specs.items() if any(spec)}


def _with_shardings(
    learner: Learner, state: State, like: State | None, stored: dict[str, Any]
) -> State:
    """Gives an abstract state the shardings in which it is to be loaded."""
    model_arrays = existing_model_arrays(learner, state.signature)
    if like is not None:
        shardings = {name: getattr(leaf, "sharding", None) for name, leaf in by_name(like).items()}
    else:
        if (mesh := device_mesh(model_arrays)) is None:
            return state
        specs = {
            name: PartitionSpec(*(tuple(axes) if isinstance(axes, list) else axes for axes in spec))
            for name, spec in stored.items()
        }
        shardings = shardings_on(mesh, state, specs | first_specs(state, model_arrays))
    return overlay(
        state,
        {name: leaf.update(sharding=shardings.get(name)) for name, leaf in by_name(state).items()},
    )
