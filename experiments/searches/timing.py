"""Times one suggestion among many candidates, beside BayBE's."""

import functools
import importlib.util
import statistics
import timeit
from pathlib import Path

import numpy as np

from experiments.datasets.searches import Searches
from experiments.searches.peers import baybe_step
from experiments.shortcuts.audits import Record
from metadeconf import auto

_MEASURED, _REPEATS = 10, 5
# The sizes of the pool and of the batch. BayBE is timed on the first.
_SIZES = ((1000, 1), (1000, 8), (100_000, 1), (100_000, 8))


def study_speed(table: Searches, folder: Path) -> Record:
    """Returns median milliseconds. The pool has a new task's rows, each moved a little."""
    results = auto.fit(table.known, workdir=folder, task=table.task, target=table.target)
    rows, random, times = next(table.new_tasks())[1], np.random.default_rng(0), {}
    measured, numbers = rows[:_MEASURED], rows[table.inputs].select_dtypes("number")
    for size, count in _SIZES:
        pool = rows.drop(columns=table.target).sample(size, replace=True, ignore_index=True)
        moved = pool[numbers.columns] + random.normal(0, 0.02, (size, numbers.shape[1]))
        pool = pool.assign(**moved.clip(numbers.min(), numbers.max(), axis=1).round(3))
        calls = {
            "suggest": functools.partial(
                results.suggest, support=measured, candidates=pool, count=count
            )
        }
        if (size, count) == _SIZES[0] and importlib.util.find_spec("baybe"):
            calls["BayBE"] = functools.partial(baybe_step, False, table, measured, pool, 0)
            calls["BayBE, transfer"] = functools.partial(baybe_step, True, table, measured, pool, 0)
        for name, call in calls.items():
            seconds = timeit.repeat(call, number=1, repeat=_REPEATS + 1)[1:]
            times[f"{name}, {count} of {size:,}"] = round(1e3 * statistics.median(seconds), 1)
    return times
