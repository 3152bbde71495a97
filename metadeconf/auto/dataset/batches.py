"""Turns episodes of row numbers into inputs a few at a time, to keep memory small."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.dataset.schema import Schema
from metadeconf.base.machine import cores

# Round limits on a batch: its input values, which take 16 MB in float32, and its episodes.
_VALUES_AT_ONCE = 4_000_000
_MOST_TASKS = 64
# Part of a batch's work holds the GIL, so more than a few threads would only take memory.
_MOST_THREADS = 4


def tasks_at_once(episodes: Episodes, width: int) -> int:
    """Returns how many of these episodes fit in a batch, if each row has `width` inputs."""
    shots = episodes.support.x.shape[1]
    # Kernel methods hold a value for each pair of a row and a support row.
    fitting = _VALUES_AT_ONCE // ((shots + episodes.query.x.shape[1]) * max(width, shots))
    return max(min(fitting, _MOST_TASKS), 1)


def in_pieces(episodes: Episodes, width: int) -> Iterator[Episodes]:
    """Yields the episodes unchanged, in slices of the size that `tasks_at_once` gives."""
    size = tasks_at_once(episodes, width)
    for start in range(0, len(episodes.query.x), size):
        yield episodes.for_tasks(slice(start, start + size))


def in_batches(schema: Schema, stored: np.ndarray, episodes: Episodes) -> Iterator[Episodes]:
    """Yields the episodes in slices, with their row numbers replaced by inputs."""
    pieces = in_pieces(episodes, math.prod(schema.row_shape))
    return (schema.inputs(stored, piece) for piece in pieces)


def on_all_cores(function: Callable[[Any], Any], batches: Sequence[Any]) -> Iterator[Any]:
    """Maps a function over batches, on threads. NumPy and LightGBM release the GIL."""
    if len(batches) == 1:
        yield function(batches[0])
        return
    with ThreadPoolExecutor(min(cores(), _MOST_THREADS)) as pool:
        yield from pool.map(function, batches)


def next_power_of_two(count: int) -> int:
    """Returns the smallest power of two that is at least `count`."""
    return 1 << max(int(count) - 1, 0).bit_length()


def rows_by_task(tasks: np.ndarray) -> dict[int, np.ndarray]:
    """Returns each task's row numbers. Task -1 is left out."""
    order = np.argsort(tasks, kind="stable")
    names, starts = np.unique(tasks[order], return_index=True)
    found = zip(names.tolist(), np.split(order, starts)[1:], strict=True)
    return {task: rows for task, rows in found if task >= 0}
