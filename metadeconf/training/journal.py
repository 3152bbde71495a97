"""Keeps a run's progress in its work directory, as checkpoints and a TensorBoard log."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tensorboardX import SummaryWriter

from metadeconf.base.weight_names import Named
from metadeconf.training.checkpoints import latest_progress, open_checkpoints, save_progress
from metadeconf.training.hosts import is_first_host
from metadeconf.training.progress import Progress
from metadeconf.training.workdir import Workdir


@contextlib.contextmanager
def journal(
    workdir: Workdir, fresh: Progress, base: Named
) -> Iterator[tuple[Progress, Callable[[Progress], None]]]:
    """Opens the checkpoints and the TensorBoard log of a work directory.

    Yields the latest progress, or `fresh` if there is none, and a function that saves and logs
    further progress. The frozen `base` is left out of the checkpoints.
    """
    with open_checkpoints(workdir.checkpoints) as checkpoints:
        latest = latest_progress(checkpoints, fresh, base)
        # The log is rewritten from the checkpoint, since a kill may have cut it short.
        for stale in workdir.tensorboard.glob("events.out.tfevents.*") if is_first_host() else ():
            stale.unlink()
        with SummaryWriter(str(workdir.tensorboard), write_to_disk=is_first_host()) as writer:

            def keep(progress: Progress) -> None:
                save_progress(checkpoints, progress, base)
                _log(writer, progress.history[-1])

            for record in latest.history:
                _log(writer, record)
            yield latest, keep


def _log(writer: SummaryWriter, record: dict[str, Any]) -> None:
    """Writes one record of the history to TensorBoard."""
    for name, value in record.items():
        if name != "step":
            writer.add_scalar(name, value, record["step"])
    writer.flush()
