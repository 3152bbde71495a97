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

# Each size is compiled, so batches are padded to these, or beyond them to a power of two.
_TASKS, _ROWS = (1, 8, 64), (8, 32, 128)


def run(
    architecture: Architecture, signature: list[Any], weights: Any, measure: str, episodes: Episodes
) -> list[np.ndarray]:
    """Takes the fields of a `Network`."""
    settings = (learner_of(architecture), Signature.plain(*signature), measure)
    padded, width = Episodes._make(map(_padded, episodes)), episodes.query.x[0, 0].size
    most, parts = tasks_at_once(padded, width), []
    for piece in in_pieces(padded, width):
        count = len(piece.query.x)
        piece = piece.for_tasks(np.arange(min(_rounded_up(count, _TASKS), most)) % count)
        made = run_compiled(_run, settings, weights, for_library(piece))
        parts.append([np.asarray(own)[:count, : episodes.query.x.shape[1]] for own in made])
    return list(map(np.concatenate, zip(*parts, strict=True)))


def _padded(rows: Rows) -> Rows:
    count = rows.x.shape[1]
    places = np.arange(_rounded_up(count, _ROWS))
    repeated = rows.map(lambda field: field[:, places % count])
    return repeated._replace(mask=repeated.mask & (places < count))


def _rounded_up(count: int, sizes: Sequence[int]) -> int:
    return next((size for size in sizes if size >= count), next_power_of_two(count))


def for_library(episodes: Episodes) -> md.Episodes:
    """Returns prepared episodes in the library's form, whose masks carry the weights."""
    return md.Episodes._make(
        md.Rows(rows.x, rows.y, rows.mask if rows.weights is None else rows.shares)
        for rows in episodes
    )


def for_prediction(state: md.State) -> md.State:
    return state.replace(step=None, optimizer_state=None, averages=None)


def _run(
    learner: md.Learner, signature: Signature, measure: str, weights: Any, episodes: md.Episodes
) -> tuple[jax.Array, ...]:
    def one_task(state: md.State, task: md.Episodes, key: jax.Array) -> tuple[jax.Array, ...]:
        return MEASURES[measure](learner, md.adapt(learner, state, task.support), task.query.x)

    like = for_prediction(abstract_state(learner, signature))
    state = from_named_arrays(weights, like, Path("The stored model"))
    return map_tasks(learner, one_task, state, episodes, jax.random.key(0))


def _probabilities(learner: md.Learner, adapted: md.Adapted, x: jax.Array) -> tuple[jax.Array, ...]:
    return (md.predict_distribution(learner, adapted, x),)


def _moments(learner: md.Learner, adapted: md.Adapted, x: jax.Array) -> tuple[jax.Array, ...]:
    if not isinstance(learner.backbone, Bayesian):
        return (md.predict(learner, adapted, x),)
    return md.predict(learner, adapted, x), predictive_variance(learner, adapted, x)


def _intervals(learner: md.Learner, adapted: md.Adapted, x: jax.Array) -> tuple[jax.Array, ...]:
    return md.predict(learner, adapted, x), md.predict_distribution(learner, adapted, x, level=0.95)


MEASURES = {"probabilities": _probabilities, "moments": _moments, "intervals": _intervals}
