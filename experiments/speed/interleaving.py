"""Times contenders in interleaved rounds, with one lasting process for each.

Starting and compiling take far longer than a turn. So each contender compiles a workload once, and
keeps it through all the rounds.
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
Turns = dict[str, list[Turn]]

_STOPWATCHES: dict[str, Stopwatch] = {}  # Those of a contender's own process, by workload.


def time_workloads(
    workloads: Mapping[str, Workload], names: Sequence[str], rounds: int, seconds: float
) -> Iterator[tuple[str, Turns]]:
    """The first contender sets the losses that the others must match.

    Several workloads compile side by side. With one, its first step and its memory mean something.
    """
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(own_process()) for name in names}
        ready = _prepared(processes, workloads)
        for label in workloads:
            times: Turns = {name: [] for name in names if label in ready[name]}
            expected = None
            for name in times:  # This sets their paces, now that nothing else runs.
                turn = processes[name].submit(_turn, label, expected, 0).result()
                expected = expected or (turn.losses if CONTENDERS[name].same_step else None)
            for name in list(times) * rounds:
                times[name].append(processes[name].submit(_turn, label, expected, seconds).result())
            yield label, times


def rounds_of(turns: Turns) -> Rounds:
    return {name: [statistics.median(one.seconds) for one in own] for name, own in turns.items()}


def medians_of(results: Mapping[str, Rounds]) -> dict[str, dict[str, float]]:
    return {
        label: {name: statistics.median(seconds) for name, seconds in times.items()}
        for label, times in results.items()
    }


def table(results: Mapping[str, Rounds]) -> str:
    """Lists the rounds' medians and ranges, of the times and of the leads over the best peer."""

    def cell(values: Sequence[float]) -> str:
        if not values:
            return ""
        return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"

    def leads(times: Rounds, name: str, rivals: Iterable[str]) -> list[float]:
        peers = [times[peer] for peer in rivals if peer in times]
        best = min(peers, key=statistics.median, default=[])
        return [theirs / ours for theirs, ours in zip(best, times.get(name, []), strict=False)]

    names = dict.fromkeys(name for times in results.values() for name in times)
    lines = [["ms per step", *results]]
    for name in names:
        cells = (cell([1e3 * one for one in times.get(name, [])]) for times in results.values())
        lines.append([name, *cells])
    for words, rivals in {"": PYTORCH_PEERS, f" over {COMPILED_PEER}": [COMPILED_PEER]}.items():
        for name in ("metadeconf", "default_settings") if names.keys() & rivals else ():
            cells = (cell(leads(times, name, rivals)) for times in results.values())
            lines.append([f"lead of {name}{words}", *cells])
    return aligned(lines)


def _prepared(
    processes: Mapping[str, Executor], workloads: Mapping[str, Workload]
) -> dict[str, list[str]]:
    """Returns the workloads that each contender is ready for."""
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
    CONTENDERS[name].imported()


def _prepare(name: str, workloads: Mapping[str, Workload], weights: Mapping[str, Any]) -> list[str]:
    contender = CONTENDERS[name]

    def prepare(label: str) -> None:
        try:
            _STOPWATCHES[label] = Stopwatch(contender, workloads[label], weights[label])
        except RuntimeError as error:
            drop_out(name, error)

    differing = [
        label
        for label, workload in workloads.items()
        if "convolution" not in contender.options or isinstance(workload.network, Convolutional)
    ]
    if "torch" in contender.needs:  # It keeps the kernels that it has picked for each thread.
        list(map(prepare, differing))
    else:
        with ThreadPoolExecutor() as pool:
            list(pool.map(prepare, differing))
    return list(_STOPWATCHES)


def _turn(label: str, expected: list[float] | None, seconds: float) -> Turn:
    return _STOPWATCHES[label].turn(expected, seconds)
