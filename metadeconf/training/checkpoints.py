"""Orbax checkpoints of a run in progress."""

import dataclasses
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from metadeconf.errors import DamageError
from metadeconf.state import State
from metadeconf.training.storage import checksum, from_named_arrays, named_arrays


@dataclasses.dataclass(frozen=True)
class Progress:
    """All that a run needs to go on. The step decides the keys, and so the episodes to come.

    Attributes:
        best: The state that did best on validation tasks.
        bins: The training pool's bin labels, if it has any, since another machine may cluster
            the same images differently.
        history: One record for each validation.
        seconds: The time spent in outer steps.
    """

    state: State
    best: State
    bins: Any
    history: list[dict[str, Any]]
    seconds: float

    @property
    def arrays(self) -> dict[str, Any]:
        return {"state": self.state, "best": self.best, "bins": self.bins}


def open_checkpoints(folder: Path) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    return ocp.CheckpointManager(folder, options=options)


def save_progress(manager: ocp.CheckpointManager, progress: Progress) -> None:
    arrays = named_arrays(progress.arrays)
    record = {"history": progress.history, "seconds": progress.seconds, "sha256": checksum(arrays)}
    items = ocp.args.Composite(
        arrays=ocp.args.StandardSave(arrays), record=ocp.args.JsonSave(record)
    )
    manager.save(int(progress.state.step), args=items)


def latest_progress(manager: ocp.CheckpointManager, fresh: Progress) -> Progress:
    """The last checkpoint, or `fresh` if there is none."""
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
    return Progress(**from_named_arrays(stored["arrays"], fresh.arrays, folder), **stored["record"])
