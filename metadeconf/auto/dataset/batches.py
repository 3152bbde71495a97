"""Packs rows into episodes, and turns those into inputs a few at a time, to keep memory small."""

import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
import pandas as pd

from metadeconf.auto.dataset.schema import Schema
from metadeconf.base.episodes import Episodes, Rows

_VALUES_AT_ONCE = 4_000_000
_MOST_TASKS = 64


def in_batches(
    schema: Schema, stored: np.ndarray, episodes: Episodes
) -> Iterator[tuple[Episodes, int]]:
    """Batches of one size, which is compiled once, and how many episodes of each are real."""
    count, shots = episodes.support.x.shape
    rows = shots + episodes.query.x.shape[1]
    # Kernel methods hold a value for each pair of a row and a support row.
    fitting = _VALUES_AT_ONCE // (rows * max(math.prod(schema.row_shape), shots))
    size = max(min(fitting, _MOST_TASKS, next_power_of_two(count)), 1)
    for start in range(0, count, size):
        places = np.arange(start, start + size) % count
        batch = jax.tree.map(lambda leaf, places=places: leaf[places], episodes)
        yield schema.inputs(stored, batch), min(size, count - start)


def next_power_of_two(count: int) -> int:
    return 1 << max(int(count) - 1, 0).bit_length()


def rows_by_task(tasks: np.ndarray) -> dict[int, np.ndarray]:
    """Returns each task's row numbers. Task -1 is left out."""
    found = pd.Series(tasks).groupby(tasks).indices
    return {task: rows for task, rows in found.items() if task >= 0}


def padded(sets: Sequence[np.ndarray], size: int, labels: np.ndarray) -> Rows:
    """Sets of row numbers as one half of a batch of episodes."""
    mask = np.arange(size) < np.array([len(rows) for rows in sets])[:, None]
    rows = np.zeros(mask.shape, int)
    rows[mask] = np.concatenate(sets)
    return Rows(rows, labels[rows], mask)


def joined(parts: Sequence[Episodes]) -> Episodes:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
