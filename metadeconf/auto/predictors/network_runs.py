"""Runs a trained learner with JAX, on episodes that are padded to a few sizes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import metadeconf as md
from metadeconf._engine.first_state import abstract_state
from metadeconf._engine.inference import predictive_variance
from metadeconf._engine.speed.spread import map_tasks
from metadeconf.auto.dataset.batches import in_pieces, next_power_of_two, tasks_at_once
from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.auto.predictors.architecture import Architecture
from metadeconf.auto.predictors.learners import learner_of
from metadeconf.backbones.bayesian import Bayesian
from metadeconf.base.signature import Signature
from metadeconf.training.arrays import from_named_arrays
from metadeconf.training.programs import run_compiled

# Each shape is compiled, so tasks and rows are padded to these counts, or beyond them to a power of
# two. The steps are a rule of thumb, which trades compilations against wasted work.
_TASKS, _ROWS = (1, 8, 64), (8, 32, 128)


def run(
    architecture: Architecture, signature: list[Any], weights: Any, measure: str, episodes: Episodes
) -> list[np.ndarray]:
    """Adapts a stored network to each task, and returns one of the `MEASURES` of its queries.

    The first three arguments are the fields of a `Network`. Each result starts with the axes
    `[tasks, query rows]`, without padding.
    """
    settings = (learner_of(architecture), Signature.plain(*signature), measure)
    padded, width = Episodes._make(map(_padded, episodes)), episodes.query.x[0, 0].size
    most_tasks, parts = tasks_at_once(padded, width), []
    for piece in in_pieces(padded, width):
        count = len(piece.query.x)
        piece = piece.for_tasks(np.arange(min(_rounded_up(count, _TASKS), most_tasks)) % count)
        outputs = run_compiled(_run, settings, weights, for_library(piece))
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


def for_prediction(state: md.State) -> md.State:
    """Returns the state without the fields that only training needs."""
    return state.replace(step=None, optimizer_state=None, averages=None)


def _run(
    learner: md.Learner, signature: Signature, measure: str, weights: Any, episodes: md.Episodes
) -> tuple[jax.Array, ...]:
    """The compiled part of `run`: restores the state, then adapts to and measures each task."""

    def one_task(state: md.State, task: md.Episodes, key: jax.Array) -> tuple[jax.Array, ...]:
        return MEASURES[measure](learner, md.adapt(learner, state, task.support), task.query.x)

    template = for_prediction(abstract_state(learner, signature))
    state = from_named_arrays(weights, template, Path("The stored model"))
    return map_tasks(learner, one_task, state, episodes, jax.random.key(0))


def _probabilities(learner: md.Learner, adapted: md.Adapted, x: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the class probabilities of the query rows."""
    return (md.predict_distribution(learner, adapted, x),)


def _moments(learner: md.Learner, adapted: md.Adapted, x: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the queries' predictions, and for a Bayesian backbone their variances too."""
    if not isinstance(learner.backbone, Bayesian):
        return (md.predict(learner, adapted, x),)
    return md.predict(learner, adapted, x), predictive_variance(learner, adapted, x)


def _intervals(learner: md.Learner, adapted: md.Adapted, x: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the queries' predictions, and their 95% intervals."""
    return md.predict(learner, adapted, x), md.predict_distribution(learner, adapted, x, level=0.95)


MEASURES = {"probabilities": _probabilities, "moments": _moments, "intervals": _intervals}
