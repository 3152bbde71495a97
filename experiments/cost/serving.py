"""Measures the latency and memory of `results.predict`, as a service would call it.

Run it as a separate program, so that JAX is not already imported. Its arguments are a fit's folder,
and a CSV file of new tasks' rows with the columns task and y.
"""

import re
import sys
import timeit
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from metadeconf import auto

# These sizes are round numbers, chosen by judgement.
_CALLS = 1000  # The number of one-task calls, enough for a 99th percentile.
_WARM_CALLS = 50  # Memory after this many calls is compared with that at the end, to show leaks.
_MOST_ROWS = 40  # A one-task call has fewer support rows than this, and fewer query rows.
_SMALL_TASKS = 1000  # The number of tasks with one query row each, sent in a single call.
_LARGE_TASK = 5000  # The number of query rows in the one large task.


def resident_megabytes() -> float:
    """Returns this process's current resident memory. It works only on Linux."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) / 1e3


def main(folder: str, file: str) -> None:
    """Prints the latency and memory over many one-task calls, then the times of large calls."""
    warnings.simplefilter("ignore", auto.DataWarning)
    results, rows, random = auto.load(folder), pd.read_csv(file), np.random.default_rng(0)

    def seconds(support: pd.DataFrame, query: pd.DataFrame) -> float:
        return timeit.timeit(lambda: results.predict(support=support, query=query), number=1)

    tasks, times, memory = [task_rows for _, task_rows in rows.groupby("task")], [], []
    for call, sizes in enumerate(random.integers(1, _MOST_ROWS, (_CALLS, 2))):
        task_rows = tasks[call % len(tasks)]
        times.append(1e3 * seconds(task_rows[: sizes[0]], task_rows[-sizes[1] :]))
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
