"""Times contenders in interleaved rounds, with one lasting process for each.

On an accelerator, starting and compiling take far longer than a turn. So each contender compiles a
workload once, and keeps it through all the rounds.
"""

import contextlib
import statistics
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, wait
from typing import Any

from experiments.timing.contenders import CONTENDERS, PYTORCH_PEERS, Stopwatch, Turn, drop_out
from experiments.timing.processes import own_process
from experiments.timing.with_metadeconf import initial_weights
from experiments.timing.workloads import Workload
from metadeconf.base.phrases import aligned

# For each contender, its seconds per step in each round.
Rounds = dict[str, list[float]]

_stopwatch: Stopwatch  # That of a contender's own process.


def time_workloads(
    workloads: Mapping[str, Workload], names: Sequence[str], rounds: int, seconds: float
) -> Iterator[tuple[str, Rounds]]:
    """The first contender sets the losses that the others must match."""
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(own_process()) for name in names}
        for process in processes.values():
            process.submit(int)  # They all start and import meanwhile.
        for label, workload in workloads.items():
            ready = _prepared(processes, workload)
            times: Rounds = {name: [] for name in ready}
            expected = None
            for name in ready * rounds:
                turn = processes[name].submit(_turn, expected, seconds).result()
                times[name].append(statistics.median(turn.seconds))
                expected = expected or turn.losses
            yield label, times


def table(results: Mapping[str, Rounds]) -> str:
    """Lists the rounds' medians and ranges, of the times and of the leads over the best peer."""

    def cell(values: Sequence[float]) -> str:
        if not values:
            return ""
        return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"

    def leads(times: Rounds, name: str) -> list[float]:
        peers = [times[peer] for peer in PYTORCH_PEERS if peer in times]
        best = min(peers, key=statistics.median, default=[])
        return [theirs / ours for theirs, ours in zip(best, times.get(name, []), strict=False)]

    names = dict.fromkeys(name for times in results.values() for name in times)
    lines = [["ms per step", *results]]
    for name in names:
        cells = (cell([1e3 * one for one in times.get(name, [])]) for times in results.values())
        lines.append([name, *cells])
    if names.keys() & PYTORCH_PEERS:
        for name in ("metadeconf", "default_settings"):
            cells = (cell(leads(times, name)) for times in results.values())
            lines.append([f"lead of {name}", *cells])
    return aligned(lines)


def _prepared(processes: Mapping[str, Executor], workload: Workload) -> list[str]:
    """Returns the contenders that are ready for their turns."""
    weights = initial_weights(workload)
    started: dict[str, Future[None]] = {}
    for name in sorted(processes, key=PYTORCH_PEERS.__contains__):
        if name in PYTORCH_PEERS:  # It picks its kernels by timing them, so it gets an idle device.
            wait(started.values())
        started[name] = processes[name].submit(_prepare, name, workload, weights)
    ready = []
    for name in processes:
        try:
            started[name].result()
            ready.append(name)
        except RuntimeError as error:
            drop_out(name, error)
    return ready


def _prepare(name: str, workload: Workload, weights: Any) -> None:
    global _stopwatch
    _stopwatch = Stopwatch(CONTENDERS[name], workload, weights)


def _turn(expected: list[float] | None, seconds: float) -> Turn:
    return _stopwatch.turn(expected, seconds)
