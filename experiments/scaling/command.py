"""Measures a step's time and memory as tasks and inner steps grow. Keep the machine idle meanwhile.

python -m experiments.scaling --workloads=omniglot
"""

import statistics
from collections.abc import Sequence

from experiments.harness.flags import Flags
from experiments.harness.isolation import in_own_process
from experiments.speed.contenders import Contender, take_turn
from experiments.speed.workloads import WORKLOADS, Workload
from metadeconf.tools import require_choice, short_errors

# The tasks, and then the inner steps, are multiplied by this.
_GROWTH = 10


def measure(name: str, workload: Workload, at_once: int, remat: bool, seconds: float) -> None:
    """Times a workload's step in a new process, and prints its row of the table."""
    contender = Contender(options={"tasks_at_once": at_once, "remat": remat}, same_step=False)
    turn = in_own_process(take_turn, contender, workload, None, None, seconds)
    print(
        f"{name:<19}{workload.tasks:6}{workload.inner_steps:13}{'yes' if remat else 'no':>7}"
        f"{1e3 * statistics.median(turn.seconds):11.1f}{turn.peak_bytes / 1e9:9.2f}",
        flush=True,
    )


def main(arguments: Sequence[str]) -> None:
    """Measures each workload as it is, with more tasks, with more inner steps, and with `remat`."""
    define = Flags("scaling")
    define.words("workloads", f"A comma list of {', '.join(WORKLOADS)}.", "miniimagenet")
    define.count("tasks_at_once", "The most tasks that a device runs together.", 1)
    define.number("seconds", "How long each row is timed.", 3.0)
    with short_errors():
        flags = define.parse(arguments, __doc__)
        for name in flags.workloads:
            require_choice("workload", name, WORKLOADS)
        print(f"{'workload':<19} tasks  inner steps  remat  median ms  peak GB")
        for name in flags.workloads:
            base = WORKLOADS[name]
            wider = base._replace(tasks=_GROWTH * base.tasks)
            longer = base._replace(inner_steps=_GROWTH * base.inner_steps)
            rows = [(base, False), (wider, False), (longer, False), (base, True), (longer, True)]
            for workload, remat in rows:
                measure(name, workload, flags.tasks_at_once, remat, flags.seconds)
