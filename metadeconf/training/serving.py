"""Predicts a batch of tasks from the stored weights of a trained learner."""

from pathlib import Path
from typing import Any

import jax

from metadeconf._engine.first_state import abstract_state
from metadeconf._engine.inference import adapt, predict, predict_distribution, predictive_variance
from metadeconf._engine.speed.spread import map_tasks
from metadeconf.backbones.bayesian import Bayesian
from metadeconf.base.episodes import Episodes
from metadeconf.base.learner import Learner
from metadeconf.base.signature import Signature
from metadeconf.base.state import Adapted, State
from metadeconf.training.arrays import from_named_arrays


def for_prediction(state: State) -> State:
    """Returns the state without the fields that only training needs."""
    return state.replace(step=None, optimizer_state=None, averages=None)


def measure_queries(
    learner: Learner, signature: Signature, measure: str, weights: Any, episodes: Episodes
) -> tuple[jax.Array, ...]:
    """Restores a state from its named `weights`, adapts it to each task, and measures the queries.

    The `measure` is "probabilities", "moments" or "intervals". This function can be compiled.
    """

    def one_task(state: State, task: Episodes, key: jax.Array) -> tuple[jax.Array, ...]:
        return _MEASURES[measure](learner, adapt(learner, state, task.support), task.query.x)

    template = for_prediction(abstract_state(learner, signature))
    state = from_named_arrays(weights, template, Path("The stored model"))
    return map_tasks(learner, one_task, state, episodes, jax.random.key(0))


def _probabilities(learner: Learner, adapted: Adapted, x: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the class probabilities of the query rows."""
    return (predict_distribution(learner, adapted, x),)


def _moments(learner: Learner, adapted: Adapted, x: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the queries' predictions, and for a Bayesian backbone their variances too."""
    if not isinstance(learner.backbone, Bayesian):
        return (predict(learner, adapted, x),)
    return predict(learner, adapted, x), predictive_variance(learner, adapted, x)


def _intervals(learner: Learner, adapted: Adapted, x: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the queries' predictions, and their 95% intervals."""
    return predict(learner, adapted, x), predict_distribution(learner, adapted, x, level=0.95)


_MEASURES = {"probabilities": _probabilities, "moments": _moments, "intervals": _intervals}
