"""Times contenders in interleaved rounds, with one long-lived process for each.

In a round, every contender takes one turn. Starting and compiling take far longer than a turn, so
each contender compiles a workload once, and keeps it through all the rounds.
"""

import contextlib
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import Any

from experiments.harness.isolation import own_process
from experiments.speed.contenders import (
    COMPILED_PEER,
    CONTENDERS,
    PYTORCH_PEERS,
    Stopwatch,
    Turn,
    drop_out,
)
from experiments.speed.with_metadeconf import initial_weights
from experiments.speed.workloads import Convolutional, Workload
from metadeconf.tools import aligned

# For each contender, its seconds per step in each round.
Rounds = dict[str, list[float]]
# For each contender, its full measurements in each round.
Turns = dict[str, list[Turn]]

# Each contender's process keeps its stopwatches here, by workload.
_STOPWATCHES: dict[str, Stopwatch] = {}


def time_workloads(
    workloads: Mapping[str, Workload], names: Sequence[str], rounds: int, seconds: float
) -> Iterator[tuple[str, Turns]]:
    """Yields each workload's label and the contenders' turns on it, of `seconds` each.

    The first contender with `same_step` sets the losses that the others must match. Several
    workloads compile concurrently, so the first step's time and the peak memory are meaningful only
    if a single workload is given.
    """
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(own_process()) for name in names}
        ready = _prepare_all(processes, workloads)
        for label in workloads:
            times: Turns = {name: [] for name in names if label in ready[name]}
            expected = None
            for name in times:  # A warm-up turn estimates the step's time on an idle machine.
                turn = processes[name].submit(_turn, label, expected, 0).result()
                expected = expected or (turn.losses if CONTENDERS[name].same_step else None)
            for name in list(times) * rounds:
                times[name].append(processes[name].submit(_turn, label, expected, seconds).result())
            yield label, times


def rounds_of(turns: Turns) -> Rounds:
    """Reduces each turn to its median seconds per step."""
    return {
        name: [statistics.median(turn.seconds) for turn in contender_turns]
        for name, contender_turns in turns.items()
    }


def medians_of(results: Mapping[str, Rounds]) -> dict[str, dict[str, float]]:
    """Returns the median over the rounds, by workload and then by contender."""
    return {
        label: {name: statistics.median(seconds) for name, seconds in times.items()}
        for label, times in results.items()
    }


def table(results: Mapping[str, Rounds]) -> str:
    """Formats the times and metadeconf's leads as a table, with medians and ranges over rounds.

    A lead is the fastest peer's time divided by metadeconf's time in the same round.
    """

    def cell(values: Sequence[float]) -> str:
        if not values:
            return ""
        return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"

    def leads(times: Rounds, name: str, rivals: Iterable[str]) -> list[float]:
        peers = [times[peer] for peer in rivals if peer in times]
        best = min(peers, key=statistics.median, default=[])
        return [
            peer_seconds / seconds
            for peer_seconds, seconds in zip(best, times.get(name, []), strict=False)
        ]

    names = dict.fromkeys(name for times in results.values() for name in times)
    lines = [["ms per step", *results]]
    for name in names:
        cells = (
            cell([1e3 * seconds for seconds in times.get(name, [])]) for times in results.values()
        )
        lines.append([name, *cells])
    for suffix, rivals in {"": PYTORCH_PEERS, f" over {COMPILED_PEER}": [COMPILED_PEER]}.items():
        for name in ("metadeconf", "default_settings") if names.keys() & rivals else ():
            cells = (cell(leads(times, name, rivals)) for times in results.values())
            lines.append([f"lead of {name}{suffix}", *cells])
    return aligned(lines)


def _prepare_all(
    processes: Mapping[str, Executor], workloads: Mapping[str, Workload]
) -> dict[str, list[str]]:
    """Compiles the workloads in every contender's process, and returns the labels ready in each."""
    for name, process in processes.items():
        process.submit(_load, name)
    with ThreadPoolExecutor() as pool:
        weights = dict(zip(workloads, pool.map(initial_weights, workloads.values()), strict=True))
    started: dict[str, Future[list[str]]] = {}
    for name in sorted(processes, key=PYTORCH_PEERS.__contains__):
        # PyTorch picks its kernels by timing them, so it gets an idle device.
        if name in PYTORCH_PEERS or len(workloads) == 1:
            wait(started.values())
        started[name] = processes[name].submit(_prepare, name, workloads, weights)
    return {name: future.result() for name, future in started.items()}


def _load(name: str) -> None:
    """Imports a contender's module in its process, without sending the module back."""
    CONTENDERS[name].imported()


def _prepare(name: str, workloads: Mapping[str, Workload], weights: Mapping[str, Any]) -> list[str]:
    """Builds a `Stopwatch` for each workload in this process, and returns the labels that worked.

    A contender that only replaces the convolution skips the networks that have none.
    """
    contender = CONTENDERS[name]

    def prepare(label: str) -> None:
        try:
            _STOPWATCHES[label] = Stopwatch(contender, workloads[label], weights[label])
        except RuntimeError as error:
            drop_out(name, error)

    applicable = [
        label
        for label, workload in workloads.items()
        if "convolution" not in contender.options or isinstance(workload.network, Convolutional)
    ]
    if "torch" in contender.needs:  # PyTorch caches its choice of kernels per thread.
        list(map(prepare, applicable))
    else:
        with ThreadPoolExecutor() as pool:
            list(pool.map(prepare, applicable))
    return list(_STOPWATCHES)


def _turn(label: str, expected: list[float] | None, seconds: float) -> Turn:
    """Times one turn on a workload that `_prepare` has compiled in this process."""
    return _STOPWATCHES[label].turn(expected, seconds)
