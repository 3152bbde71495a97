"""Times `results.predict` as a service meets it. Run it as a program, which then has no JAX.

Its arguments are a fit's folder, and a CSV file of new tasks' rows with the columns task and y.
"""

import re
import sys
import timeit
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from metadeconf import auto

_CALLS, _WARM_CALLS, _MOST_ROWS = 1000, 50, 40
_SMALL_TASKS, _LARGE_TASK = 1000, 5000


def resident_megabytes() -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) / 1e3


def main(folder: str, file: str) -> None:
    warnings.simplefilter("ignore", auto.DataWarning)
    results, rows, random = auto.load(folder), pd.read_csv(file), np.random.default_rng(0)

    def seconds(support: pd.DataFrame, query: pd.DataFrame) -> float:
        return timeit.timeit(lambda: results.predict(support=support, query=query), number=1)

    tasks, times, memory = [own for _, own in rows.groupby("task")], [], []
    for call, sizes in enumerate(random.integers(1, _MOST_ROWS, (_CALLS, 2))):
        own = tasks[call % len(tasks)]
        times.append(1e3 * seconds(own[: sizes[0]], own[-sizes[1] :]))
        memory.append(resident_megabytes())
    print(
        f"{results.weights}, {'with' if 'jax' in sys.modules else 'without'} JAX\n"
        f"results.predict, one task: {np.median(times):.1f} ms, and {np.quantile(times, 0.99):.1f} "
        f"ms at the 99th percentile; {memory[_WARM_CALLS]:.0f} MB after {_WARM_CALLS} calls, and "
        f"{memory[-1]:.0f} MB after {_CALLS:,}"
    )
    small = rows.sample(_SMALL_TASKS, replace=True, random_state=0).assign(task=range(_SMALL_TASKS))
    large = rows.sample(_LARGE_TASK, replace=True, random_state=0).assign(task=_SMALL_TASKS)
    support = pd.concat(tasks[0][:10].assign(task=task) for task in range(_SMALL_TASKS + 1))
    for label, query in {
        f"{_SMALL_TASKS:,} one-row queries": small,
        f"one query of {_LARGE_TASK:,} rows": large,
        "both together": pd.concat([small, large], ignore_index=True),
    }.items():
        took = seconds(support[support.task.isin(query.task)], query)
        print(f"results.predict, {label}: {took:.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
