"""The library's calls other than the step, each beside hand-written JAX that does the same work."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import metadeconf as md
from experiments.speed import with_stock_jax as stock
from experiments.speed.with_metadeconf import learner_for
from experiments.speed.workloads import Convolutional, Dense, Workload

# Our call, and its peer.
Pair = tuple[Callable[[], Any], Callable[[], Any]]
# Neither is among the workloads that the step was tuned on.
SIZES = {
    "small": Workload(Dense((32, 32, 32), False), (6,), None, 4, 12, 20, inner_steps=3),
    "large": Workload(Convolutional(24, "stride"), (40, 40, 3), 10, 4, 30, 50, inner_steps=3),
}
_SCORED_TASKS = {"small": 300, "large": 40}
_STEPS = {"small": 1000, "large": 10}


def _started(workload: Workload) -> tuple[md.Learner, md.State, md.Episodes]:
    learner, episodes = learner_for(workload), workload.episodes()
    return learner, md.init(learner, jax.random.key(0), episodes), episodes


def adapt_and_predict(size: str) -> Pair:
    learner, state, episodes = _started(workload := SIZES[size])
    support, query = jax.tree.map(lambda leaf: leaf[0], episodes)

    @jax.jit
    def by_hand(weights: Any, support: md.Rows, x: jax.Array) -> jax.Array:
        return stock.scores_of(stock.adapted(weights, workload, support), workload, x)

    return (
        lambda: np.asarray(md.predict(learner, md.adapt(learner, state, support), query.x)),
        lambda: np.asarray(by_hand(state.params["weights"], support, query.x)),
    )


def evaluate(size: str) -> Pair:
    learner, state, episodes = _started(workload := SIZES[size]._replace(tasks=_SCORED_TASKS[size]))
    by_hand = jax.jit(stock.outer_loss, static_argnums=1)
    return (
        lambda: md.evaluate(learner, state, episodes),
        lambda: float(by_hand(state.params["weights"], workload, episodes)),
    )


def audit(size: str) -> Pair:
    """The peer takes the scores before and after adaptation, and on another task's support set."""
    learner, state, episodes = _started(workload := SIZES[size]._replace(tasks=_SCORED_TASKS[size]))
    score = functools.partial(jax.jit(stock.outer_loss, static_argnums=1), state.params["weights"])

    def by_hand(own: md.Episodes) -> list[float]:
        others = jax.tree.map(lambda leaf: np.roll(leaf, 1, axis=0), own.support)
        trials = [(workload._replace(inner_steps=0), own), (workload, own)]
        return [float(score(*pair)) for pair in (*trials, (workload, own._replace(support=others)))]

    return (
        lambda: md.memorization_report(learner, state, jax.random.key(0), episodes, episodes),
        lambda: [by_hand(episodes), by_hand(episodes)],
    )


def train_on_an_iterable(size: str) -> Pair:
    learner, state, episodes = _started(workload := SIZES[size])
    first, update = stock.trainer(workload, state.params["weights"])

    def by_hand() -> Any:
        carried = first
        for _ in range(_STEPS[size]):
            carried, loss = update(carried, episodes)
        return float(loss)

    options: dict[str, Any] = {"key": jax.random.key(0), "state": state, "verbose": False}
    return lambda: md.train(learner, [episodes], steps=_STEPS[size], **options), by_hand
