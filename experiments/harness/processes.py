"""Runs experiments in processes of their own."""

import importlib
import json
import multiprocessing
import os
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import metadeconf as md
from experiments.harness.machine import job_environments, visible_gpus
from metadeconf.tools import digest

# The file in a run's work directory that holds its scores.
RESULTS = "results.json"

Results = dict[str, Any]
# Maps an experiment's name and its arguments to its results.json, or to None if it diverged.
Runner = Callable[[str, Sequence[str]], Results | None]


class RunFailed(Exception):
    """A run ended with an error other than divergence."""


class Processes:
    """A `Runner` that gives each run its own process, folder and log.

    Attributes:
        stopped: Once set, no further run starts.
    """

    def __init__(self, folder: Path, jobs: int) -> None:
        self._folder, self._machine_flags = folder, ["--devices=1"] * (jobs > 1)
        self._environments: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
        for environment in job_environments(jobs, visible_gpus() if jobs > 1 else []):
            self._environments.put(environment)
        self.stopped = False
        # Short runs would spend a fifth of their time on imports.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["experiments.harness.launch"])

    def folder_of(self, experiment: str, arguments: Sequence[str]) -> Path:
        """Returns a run's work directory, which is named by its arguments."""
        return self._folder / f"{experiment}-{digest(*arguments)[:8]}"

    def __call__(self, experiment: str, arguments: Sequence[str]) -> Results | None:
        """Returns a run's results, or None if it diverged. A finished run is not repeated."""
        if self.stopped:
            raise KeyboardInterrupt
        workdir = self.folder_of(experiment, arguments)
        results = workdir / RESULTS
        whole = [*arguments, *self._machine_flags, "--test_last", f"--workdir={workdir}"]
        self._folder.mkdir(parents=True, exist_ok=True)
        environment, log = self._environments.get(), workdir.with_suffix(".log")
        try:
            if not results.exists():
                with ProcessPoolExecutor(1, self._context) as pool:
                    pool.submit(_run, experiment, whole, log, environment).result()
            return dict(json.loads(results.read_bytes()))
        except md.DivergenceError:
            return None
        except json.JSONDecodeError as error:
            raise RunFailed(f"{results.name} is damaged; delete it in {workdir.name}.") from error
        except Exception as error:  # A killed process, too, must not stop the other cells.
            raise RunFailed(str(error) or repr(error)) from error
        finally:
            self._environments.put(environment)

    def stop(self) -> None:
        """Ends the runs under way, which resume from their checkpoints."""
        self.stopped = True
        for process in self._context.active_children():
            process.terminate()


def _run(experiment: str, arguments: Sequence[str], log: Path, environment: dict[str, str]) -> None:
    """Runs an experiment in this child process, with all of its output appended to `log`."""
    os.environ.update(environment)
    with log.open("a", encoding="utf-8") as file:
        print("python -m", f"experiments.{experiment}", *arguments, file=file, flush=True)
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    try:
        importlib.import_module(f"experiments.{experiment}").main(arguments)
    except SystemExit as stop:  # The command has turned its error into a message.
        print(stop.code, flush=True)
        raise stop.__context__ or stop from None
