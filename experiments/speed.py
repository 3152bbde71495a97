"""Times one outer step of metadeconf beside its peers. Keep the machine idle meanwhile.

python -m experiments.speed --workloads=omniglot --out=speed.json
"""

import concurrent.futures
import importlib
import importlib.util
import math
import multiprocessing
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from experiments.harness.flags import Flags
from experiments.timing.with_metadeconf import (
    HEAD_ONLY_BACKBONES,
    initial_weights,
    learner_for,
    prepare_backbone,
)
from experiments.timing.workloads import WORKLOADS
from metadeconf.errors import require, require_choice, short_errors
from metadeconf.files import write_json

# Each contender has a module `experiments.timing.with_NAME`, and needs these packages.
CONTENDERS = {"metadeconf": (), "higher": ("torch", "higher")}
_WARM_UP_STEPS = 2
_LOSS_TOLERANCE = 1e-3


class Timing(NamedTuple):
    # The second loss follows an update, so it checks the meta-gradient as well.
    first_losses: list[float]
    seconds: list[float]


def time_contender(contender: str, workload: str, weights: Any, repeats: int) -> Timing:
    if contender in HEAD_ONLY_BACKBONES:
        step = prepare_backbone(WORKLOADS[workload], contender)
    else:
        module = importlib.import_module(f"experiments.timing.with_{contender}")
        step = module.prepare(WORKLOADS[workload], weights)
    timing = Timing([step() for _ in range(_WARM_UP_STEPS)], [])
    for _ in range(repeats):
        started = time.perf_counter()
        step()
        timing.seconds.append(time.perf_counter() - started)
    return timing


def compare(
    workload: str, contenders: Sequence[str], rounds: int, repeats: int
) -> dict[str, float]:
    """The median seconds per step. Contenders take turns, each in a process of its own."""
    weights = initial_weights(WORKLOADS[workload])
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    ours: list[float] = []
    spawn = multiprocessing.get_context("spawn")
    for name in list(contenders) * rounds:
        with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
            timing = pool.submit(time_contender, name, workload, weights, repeats).result()
        ours = ours or timing.first_losses
        require(
            name in HEAD_ONLY_BACKBONES
            or all(
                math.isclose(own, other, rel_tol=_LOSS_TOLERANCE)
                for own, other in zip(ours, timing.first_losses, strict=True)
            ),
            f"On {workload}, {name} has losses {timing.first_losses} and metadeconf {ours}. They "
            "do not compute the same step, so their times cannot be compared.",
        )
        seconds[name] += timing.seconds
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, times in seconds.items():
        print(
            f"{workload:<19}{name:<12}{1e3 * medians[name]:9.1f} ms "
            f"({1e3 * min(times):.1f} to {1e3 * max(times):.1f})  "
            f"{medians[name] / medians['metadeconf']:.2f}× the time of metadeconf's MAML",
            flush=True,
        )
    return medians


def main(arguments: Sequence[str]) -> None:
    define = Flags("speed")
    define.words("workloads", f"A comma list of {', '.join(WORKLOADS)}.", "omniglot")
    define.words("backbones", f"Time these beside MAML: {', '.join(HEAD_ONLY_BACKBONES)}.", "")
    define.text("out", "A JSON file for {workload: {contender: seconds per step}}.")
    define.count("rounds", "Turns that each contender takes.", 3)
    define.count("repeats", "Timed steps in each turn.", 10)
    with short_errors():
        flags = define.parse(arguments, __doc__)
        for workload in flags.workloads:
            require_choice("workload", workload, WORKLOADS)
            for name in flags.backbones:
                require_choice("backbone to time", name, HEAD_ONLY_BACKBONES)
                learner_for(WORKLOADS[workload], HEAD_ONLY_BACKBONES[name])  # Refuses a misfit.
        contenders = [
            name for name, needs in CONTENDERS.items() if all(map(importlib.util.find_spec, needs))
        ]
        for name in sorted(CONTENDERS.keys() - contenders):
            print(f'Skipping {name}, which is not installed; add it with pip install ".[peers]".')
        results = {
            workload: compare(workload, contenders + flags.backbones, flags.rounds, flags.repeats)
            for workload in flags.workloads
        }
        if flags.out:
            write_json(Path(flags.out), results)


if __name__ == "__main__":
    main(sys.argv[1:])
