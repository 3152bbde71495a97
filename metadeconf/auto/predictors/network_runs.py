"""Runs a trained learner with JAX, on episodes that are padded to a few sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import metadeconf as md
from metadeconf.auto.dataset.batches import in_pieces, next_power_of_two, tasks_at_once
from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.auto.predictors.architecture import Architecture
from metadeconf.auto.predictors.learners import learner_of
from metadeconf.base.signature import Signature
from metadeconf.training.programs import run_compiled
from metadeconf.training.serving import measure_queries

# Each shape is compiled, so tasks and rows are padded to these counts, or beyond them to a power of
# two. The steps are a rule of thumb, which trades compilations against wasted work.
_TASKS, _ROWS = (1, 8, 64), (8, 32, 128)


def run(
    architecture: Architecture, signature: list[Any], weights: Any, measure: str, episodes: Episodes
) -> list[np.ndarray]:
    """Adapts a stored network to each task, and returns a `measure` of its queries.

    The first three arguments are the fields of a `Network`, and `measure_queries` names the
    measures. Each result starts with the axes `[tasks, query rows]`, without padding.
    """
    settings = (learner_of(architecture), Signature.plain(*signature), measure)
    padded, width = Episodes._make(map(_padded, episodes)), episodes.query.x[0, 0].size
    most_tasks, parts = tasks_at_once(padded, width), []
    for piece in in_pieces(padded, width):
        count = len(piece.query.x)
        piece = piece.for_tasks(np.arange(min(_rounded_up(count, _TASKS), most_tasks)) % count)
        outputs = run_compiled(measure_queries, settings, weights, for_library(piece))
        parts.append(
            [np.asarray(output)[:count, : episodes.query.x.shape[1]] for output in outputs]
        )
    return list(map(np.concatenate, zip(*parts, strict=True)))


def _padded(rows: Rows) -> Rows:
    """Pads the rows to one of the compiled sizes, with copies that are masked out."""
    count = rows.x.shape[1]
    places = np.arange(_rounded_up(count, _ROWS))
    repeated = rows.map(lambda field: field[:, places % count])
    return repeated._replace(mask=repeated.mask & (places < count))


def _rounded_up(count: int, sizes: Sequence[int]) -> int:
    """Returns the first of the `sizes` that holds `count`, or else the next power of two."""
    return next((size for size in sizes if size >= count), next_power_of_two(count))


def for_library(episodes: Episodes) -> md.Episodes:
    """Converts prepared episodes to `md.Episodes`, whose masks carry the rows' weights."""
    return md.Episodes._make(
        md.Rows(rows.x, rows.y, rows.mask if rows.weights is None else rows.shares)
        for rows in episodes
    )
