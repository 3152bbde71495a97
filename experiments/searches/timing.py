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

# These sizes are round numbers, chosen by judgement.
_MEASURED = 10  # The number of rows that the search has already measured.
_REPEATS = 5  # The number of timed calls, after one to warm up.
# Pairs of the numbers of candidates and of suggestions. BayBE is timed only on the first pair.
_SIZES = ((1000, 1), (1000, 8), (100_000, 1), (100_000, 8))


def study_speed(table: Searches, folder: Path) -> Record:
    """Returns the median milliseconds of a suggestion, for each size of pool and of batch.

    The candidates are resampled from a new task's rows, with a little noise on the numeric inputs.
    """
    results = auto.fit(table.known, workdir=folder, task=table.task, target=table.target)
    rows, random, times = next(table.new_tasks())[1], np.random.default_rng(0), {}
    measured, numbers = rows[:_MEASURED], rows[table.inputs].select_dtypes("number")
    for size, count in _SIZES:
        pool = rows.drop(columns=table.target).sample(size, replace=True, ignore_index=True)
        jittered = pool[numbers.columns] + random.normal(0, 0.02, (size, numbers.shape[1]))
        pool = pool.assign(**jittered.clip(numbers.min(), numbers.max(), axis=1).round(3))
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
