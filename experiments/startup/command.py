"""Times an experiment from its start to the end of its first outer step, twice over.

python -m experiments.startup EXPERIMENT [its flags]

The first run fills the caches, if they are empty, and the second reads them.
"""

import contextlib
import tempfile
import time
from collections.abc import Sequence
from unittest import mock

from experiments.harness.flags import experiment_named
from experiments.harness.isolation import in_own_process
from metadeconf.tools import short_errors


class _Stepped(Exception):
    """Raised from the progress bar, to stop a run after its first outer step."""


def _end_of_first_step(name: str, arguments: Sequence[str]) -> float:
    """Runs an experiment for one outer step, and returns the wall-clock time at which it ended."""
    with (
        tempfile.TemporaryDirectory() as workdir,
        mock.patch("metadeconf.training.loop.tqdm") as progress_bar,
        contextlib.suppress(_Stepped),
    ):
        progress_bar().__enter__().update.side_effect = _Stepped
        experiment_named(name).main([*arguments, f"--workdir={workdir}"])
    return time.time()


def main(arguments: Sequence[str]) -> None:
    """Prints the time to the first step in two new processes, one after the other."""
    name, *experiment_arguments = arguments or [""]
    with short_errors():
        for run in ("First", "Second"):
            started = time.time()
            seconds = in_own_process(_end_of_first_step, name, experiment_arguments) - started
            print(f"{run} run: {seconds:.1f} s", flush=True)
