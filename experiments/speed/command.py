"""Times one outer step of metadeconf beside its peers. Keep the machine idle meanwhile.

python -m experiments.speed --workloads=omniglot --out=speed.json
"""

import statistics
from collections.abc import Sequence
from pathlib import Path

from absl.flags import FlagValues

from experiments.harness.flags import Flags
from experiments.harness.isolation import in_own_process
from experiments.speed import interleaving
from experiments.speed.contenders import (
    COMPARED,
    CONTENDERS,
    installed,
)
from experiments.speed.jax_machine import product_rate
from experiments.speed.with_metadeconf import learner_for
from experiments.speed.workloads import AT_PAPER_BATCHES, WORKLOADS
from metadeconf.tools import aligned, require_choice, short_errors, write_json


def report(label: str, turns: interleaving.Turns, least_seconds: float) -> None:
    """Prints one workload's table. `least_seconds` is what the products alone take."""
    lines = [[label, "median ms", "first step s", "peak GB", "of product rate"]]
    for name, seconds in interleaving.rounds_of(turns).items():
        median, last = statistics.median(seconds), turns[name][-1]
        share = f"{least_seconds / median:.0%}" * CONTENDERS[name].same_step
        costs = f"{last.first_seconds:.1f}", f"{last.peak_bytes / 1e9:.2f}"
        lines.append([name, f"{1e3 * median:.2f}", *costs, share])
    print(f"\n{aligned(lines)}", flush=True)


def main(arguments: Sequence[str]) -> None:
    """Times the contenders on each workload, and prints a table for each and one for all."""
    define = Flags("speed")
    define.words("workloads", "A comma list.", ",".join(WORKLOADS))
    define.words("contenders", f"A comma list of {', '.join(CONTENDERS)}.", ",".join(COMPARED))
    define.switch("paper_batches", "Take as many tasks in a step as the paper does.")
    define.path("out", "A JSON file for {workload: {contender: seconds per step}}.")
    define.count("rounds", "Turns that each contender takes.", 5)
    define.number("seconds", "How long a turn is timed.", 2.0)
    with short_errors():
        flags = define.parse(arguments, __doc__)
        _check(flags)
        names = installed(flags.contenders)
        device, rate = in_own_process(product_rate)
        print(f"On this {device}, a large matrix product runs at {rate / 1e9:.0f} GFLOP/s.")
        results = {}
        for label in flags.workloads:
            workload = (AT_PAPER_BATCHES if flags.paper_batches else WORKLOADS)[label]
            timed = interleaving.time_workloads(
                {label: workload}, names, flags.rounds, flags.seconds
            )
            turns = dict(timed)[label]
            report(label, turns, workload.operations() / rate)
            results[label] = interleaving.rounds_of(turns)
            if flags.out:
                write_json(Path(flags.out), interleaving.medians_of(results))
        print(f"\n{interleaving.table(results)}")


def _check(flags: FlagValues) -> None:
    """Refuses unknown names, and contenders that do not suit a workload, before any timing."""
    for label in flags.workloads:
        require_choice("workload", label, WORKLOADS)
        for name in flags.contenders:
            require_choice("contender", name, CONTENDERS)
            if not CONTENDERS[name].same_step:
                learner_for(WORKLOADS[label], **CONTENDERS[name].options)  # Refuses a misfit.
