"""Orbax checkpoints of a run in progress."""

from pathlib import Path

import orbax.checkpoint as ocp

from metadeconf.base.errors import DamageError
from metadeconf.base.weight_names import Named
from metadeconf.training.arrays import (
    checksum,
    from_named_arrays,
    named_arrays,
    with_base,
    without_base,
)
from metadeconf.training.progress import Progress


def open_checkpoints(folder: Path) -> ocp.CheckpointManager:
    """Opens a manager that writes synchronously, and keeps the last two checkpoints."""
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    return ocp.CheckpointManager(folder, options=options)


def save_progress(manager: ocp.CheckpointManager, progress: Progress, base: Named) -> None:
    """Writes a checkpoint, without the arrays that are still those of the model's frozen `base`."""
    arrays, left_out = without_base(named_arrays(progress.arrays), base)
    record = {
        "history": progress.history,
        "seconds": progress.seconds,
        "position": progress.position,
    }
    record |= {"left_out": left_out, "sha256": checksum(arrays)}
    items = ocp.args.Composite(
        arrays=ocp.args.StandardSave(arrays), record=ocp.args.JsonSave(record)
    )
    manager.save(int(progress.state.step), args=items)


def latest_progress(manager: ocp.CheckpointManager, fresh: Progress, base: Named) -> Progress:
    """Returns the last checkpoint, or `fresh` if there is none."""
    step = manager.latest_step()
    if step is None:
        return fresh
    folder = Path(manager.directory) / str(step)
    items = ocp.args.Composite(arrays=ocp.args.StandardRestore(), record=ocp.args.JsonRestore())
    damage = DamageError(
        f"The checkpoint {folder} is damaged; delete it to resume from the one before."
    )
    try:
        stored = manager.restore(step, args=items)
    except Exception as error:  # Orbax and TensorStore raise many types, bare Exception included.
        raise damage from error
    if stored["record"].pop("sha256", None) not in (None, checksum(stored["arrays"])):
        raise damage
    arrays = with_base(stored["arrays"], stored["record"].pop("left_out", None), base, folder)
    return Progress(**from_named_arrays(arrays, fresh.arrays, folder), **stored["record"])
