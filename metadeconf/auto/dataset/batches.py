"""Turns episodes of row numbers into inputs, a few at a time so that memory stays small."""

import math
from collections.abc import Iterator

import jax
import numpy as np

from metadeconf.auto.dataset.schema import Schema
from metadeconf.episodes import Episodes

_VALUES_AT_ONCE = 4_000_000
_MOST_TASKS = 128


def in_batches(
    schema: Schema, stored: np.ndarray, episodes: Episodes
) -> Iterator[tuple[Episodes, int]]:
    """Batches of one size, which is compiled once, and how many episodes of each are real."""
    count, shots = episodes.support.x.shape
    rows = shots + episodes.query.x.shape[1]
    # Kernel methods hold a value for each pair of a row and a support row.
    fitting = _VALUES_AT_ONCE // (rows * max(math.prod(schema.row_shape), shots))
    size = max(min(fitting, _MOST_TASKS, count), 1)
    for start in range(0, count, size):
        places = np.arange(start, start + size) % count
        batch = jax.tree.map(lambda leaf, places=places: leaf[places], episodes)
        inputs = (side._replace(x=schema.decode(stored[side.x])) for side in batch)
        yield Episodes._make(inputs), min(size, count - start)
