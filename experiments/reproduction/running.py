"""Runs a cell through its ordinary experiment: the search, then the other seeds."""

import importlib
import json
import math
import multiprocessing
import os
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from experiments.harness.machine import job_environments, visible_gpus
from experiments.reproduction.cells import Cell
from experiments.reproduction.comparisons import sign_of
from experiments.reproduction.records import Record
from metadeconf.base.errors import DivergenceError
from metadeconf.data.cache import digest
from metadeconf.training.workdir import RESULTS

Results = dict[str, Any]
# From an experiment's name and its arguments to its results.json, or None if it diverged.
Runner = Callable[[str, Sequence[str]], Results | None]


class RunFailed(Exception):
    pass


def run_cell(cell: Cell, run: Runner) -> Record:
    """A value that diverges under any seed gives way to the next best. Other faults fail the cell,
    since they say nothing about the value."""
    started = time.perf_counter()
    try:
        record = _searched(cell, run)
    except RunFailed as error:
        record = Record(failure=str(error))
    return record._replace(seconds=round(time.perf_counter() - started))


def _searched(cell: Cell, run: Runner) -> Record:
    def under(value: float | None, seed: int) -> Results | None:
        return run(cell.experiment, cell.arguments(value, seed))

    if not cell.values:
        return _record([only]) if (only := under(None, 0)) else Record(failure="It diverged.")
    tried = _climb(cell.values, lambda value: under(value, 0))
    firsts = {value: results for value, results in tried.items() if results}
    search = {value: _validation(tried[value]) for value in sorted(tried)}
    for value in sorted(firsts, key=lambda value: -_merit(firsts[value])):
        runs = [firsts[value]]
        while len(runs) < cell.seeds and (results := under(value, len(runs))):
            runs.append(results)
        if len(runs) == cell.seeds:
            return _record(runs)._replace(search=list(search.items()), chosen=value)
        search[value] = None
    raise RunFailed("Training diverged with every value of the search.")


def _climb(
    values: Sequence[float], run: Callable[[float], Results | None]
) -> dict[float, Results | None]:
    """From the middle value, moves up or down for as long as validation tasks score better.

    A fixed grid would leave some methods at its edge, since their best rates lie far apart.
    """
    tried: dict[float, Results | None] = {}

    def merit_at(place: int) -> float:
        if values[place] not in tried:
            tried[values[place]] = run(values[place])
        return _merit(tried[values[place]])

    place = len(values) // 2
    merit_at(place)
    while place + 1 < len(values) and merit_at(place + 1) > merit_at(place):
        place += 1
    # Equal merits go down too, which leads out of rates that diverge.
    while place > 0 and merit_at(place - 1) >= merit_at(place):
        place -= 1
    return tried


def _merit(results: Results | None) -> float:
    return sign_of(results["metric"]) * results["validation"]["mean"] if results else -math.inf


def _validation(results: Results | None) -> float | None:
    return _rounded(results["validation"]["mean"], 5) if results else None


def _record(runs: Sequence[Results]) -> Record:
    best = _tests(runs, [results.get("best_step") for results in runs])
    last = best
    if "last" in runs[0]:
        steps = [results["history"][-1]["step"] for results in runs]
        last = _tests([results["last"] for results in runs], steps)
    return Record(metric=runs[0]["metric"], **best, last={} if last == best else last)


def _tests(tests: Sequence[Results], steps: Sequence[int | None]) -> dict[str, Any]:
    scores = np.array([results["test_scores"] for results in tests], float).mean(0)
    if not np.isfinite(scores).all():
        return {"failure": "Adaptation diverged on a test task."}
    seeds = [
        {
            "step": step,
            "test": _rounded(results["test"]["mean"], 5),
            "verdict": results.get("verdict"),
            "before": results["audit"]["train"]["before"] if "audit" in results else None,
        }
        for results, step in zip(tests, steps, strict=True)
    ]
    return {"seeds": seeds, "scores": [_rounded(score, 3) for score in scores]}


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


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

    def __call__(self, experiment: str, arguments: Sequence[str]) -> Results | None:
        if self.stopped:
            raise KeyboardInterrupt
        workdir = self._folder / f"{experiment}-{digest(*arguments)[:8]}"
        results = workdir / RESULTS
        whole = [*arguments, *self._machine_flags, "--test_last", f"--workdir={workdir}"]
        self._folder.mkdir(parents=True, exist_ok=True)
        environment, log = self._environments.get(), workdir.with_suffix(".log")
        try:
            if not results.exists():
                with ProcessPoolExecutor(1, self._context) as pool:
                    pool.submit(_run, experiment, whole, log, environment).result()
            return dict(json.loads(results.read_bytes()))
        except DivergenceError:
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
