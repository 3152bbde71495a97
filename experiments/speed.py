"""Times one outer step of metadeconf beside its peers. Keep the machine idle meanwhile.

python -m experiments.speed --workloads=omniglot --out=speed.json
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl.flags import FlagValues

from experiments.harness.flags import Flags
from experiments.timing.contenders import (
    COMPARED,
    CONTENDERS,
    PYTORCH_PEERS,
    Turn,
    drop_out,
    installed,
    take_turn,
)
from experiments.timing.jax_machine import product_rate
from experiments.timing.processes import in_own_process
from experiments.timing.with_metadeconf import initial_weights, learner_for
from experiments.timing.workloads import AT_PAPER_BATCHES, WORKLOADS, Workload
from metadeconf.base.errors import require_choice, short_errors
from metadeconf.base.files import write_json

# A contender whose step takes longer gets one turn.
_SLOW_SECONDS = 8


def compare(workload: Workload, names: Sequence[str], flags: FlagValues) -> dict[str, list[Turn]]:
    """Contenders take turns, each in a process of its own. The first sets the losses to match."""
    weights, expected = in_own_process(initial_weights, workload), None
    turns: dict[str, list[Turn]] = {name: [] for name in names}
    for name in list(names) * flags.rounds:
        if turns[name] and min(turns[name][0].seconds) > _SLOW_SECONDS:
            continue
        contender = CONTENDERS[name]
        try:
            turn = in_own_process(take_turn, contender, workload, weights, expected, flags.seconds)
        except RuntimeError as error:
            drop_out(name, error)
            continue
        turns[name].append(turn)
        if contender.same_step:
            expected = expected or turn.losses
    return {name: own for name, own in turns.items() if own}


def report(label: str, turns: dict[str, list[Turn]], least_seconds: float) -> dict[str, float]:
    """Prints a table, and returns the medians. `least_seconds` is what the products alone take."""
    print(f"\n{label:<20} median ms           middle half  first step s  peak GB  of product rate")
    medians = {}
    for name, own in turns.items():
        seconds = [one for turn in own for one in turn.seconds]
        low, medians[name], high = map(float, np.percentile(seconds, [25, 50, 75]))
        share = f"{least_seconds / medians[name]:.0%}" if CONTENDERS[name].same_step else ""
        print(
            f"{name:<20}{1e3 * medians[name]:10.2f}{f'{1e3 * low:.2f} to {1e3 * high:.2f}':>22}"
            f"{np.median([turn.first_seconds for turn in own]):14.1f}"
            f"{max(turn.peak_bytes for turn in own) / 1e9:9.2f}{share:>17}"
        )
    peer = min(PYTORCH_PEERS.keys() & medians, key=medians.__getitem__, default=None)
    for name in ("metadeconf", "default_settings"):
        if peer and name in medians:
            print(f"{name} is {medians[peer] / medians[name]:.2f} times as fast as {peer}.")
    sys.stdout.flush()
    return medians


def main(arguments: Sequence[str]) -> None:
    define = Flags("speed")
    define.words("workloads", "A comma list.", ",".join(WORKLOADS))
    define.words("contenders", f"A comma list of {', '.join(CONTENDERS)}.", ",".join(COMPARED))
    define.switch("paper_batches", "Take as many tasks in a step as the paper does.")
    define.path("out", "A JSON file for {workload: {contender: seconds per step}}.")
    define.count("rounds", "Turns that each contender takes.", 3)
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
            turns = compare(workload, names, flags)
            results[label] = report(label, turns, workload.operations() / rate)
            if flags.out:
                write_json(Path(flags.out), results)


def _check(flags: FlagValues) -> None:
    for label in flags.workloads:
        require_choice("workload", label, WORKLOADS)
        for name in flags.contenders:
            require_choice("contender", name, CONTENDERS)
            if not CONTENDERS[name].same_step:
                learner_for(WORKLOADS[label], **CONTENDERS[name].options)  # Refuses a misfit.


if __name__ == "__main__":
    main(sys.argv[1:])
