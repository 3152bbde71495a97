"""Pairs the library's calls, other than the outer step, with plain JAX that does the same work."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import metadeconf as md
from experiments.speed import with_stock_jax as stock
from experiments.speed.with_metadeconf import learner_for
from experiments.speed.workloads import Convolutional, Dense, Workload

# A call of metadeconf, and the peer's call that it is timed against.
Pair = tuple[Callable[[], Any], Callable[[], Any]]
# Neither size is among the workloads that the outer step was tuned on.
SIZES = {
    "small": Workload(Dense((32, 32, 32), False), (6,), None, 4, 12, 20, inner_steps=3),
    "large": Workload(Convolutional(24, "stride"), (40, 40, 3), 10, 4, 30, 50, inner_steps=3),
}
# The tasks that are scored, and the outer steps that are trained, in one call. These are rules of
# thumb, with fewer for the large network to keep its calls short.
_SCORED_TASKS = {"small": 300, "large": 40}
_STEPS = {"small": 1000, "large": 10}


def _initialised(workload: Workload) -> tuple[md.Learner, md.State, md.Episodes]:
    """Returns the workload's learner, its initial state and a batch of tasks."""
    learner, episodes = learner_for(workload), workload.episodes()
    return learner, md.init(learner, jax.random.key(0), episodes), episodes


def adapt_and_predict(size: str) -> Pair:
    """Pairs `md.adapt` and `md.predict` on one task with a single jitted function."""
    learner, state, episodes = _initialised(workload := SIZES[size])
    support, query = jax.tree.map(lambda leaf: leaf[0], episodes)

    @jax.jit
    def by_hand(weights: Any, support: md.Rows, x: jax.Array) -> jax.Array:
        return stock.scores_of(stock.adapted(weights, workload, support), workload, x)

    return (
        lambda: np.asarray(md.predict(learner, md.adapt(learner, state, support), query.x)),
        lambda: np.asarray(by_hand(state.params["weights"], support, query.x)),
    )


def evaluate(size: str) -> Pair:
    """Pairs `md.evaluate` on many tasks with a jitted mean of their query losses."""
    learner, state, episodes = _initialised(
        workload := SIZES[size]._replace(tasks=_SCORED_TASKS[size])
    )
    by_hand = jax.jit(stock.outer_loss, static_argnums=1)
    return (
        lambda: md.evaluate(learner, state, episodes),
        lambda: float(by_hand(state.params["weights"], workload, episodes)),
    )


def audit(size: str) -> Pair:
    """Pairs `md.memorization_report` with three query losses in plain JAX.

    Those are taken before adaptation, after it, and after adapting to another task's support set.
    The peer runs twice, since the report scores both training and test tasks.
    """
    learner, state, episodes = _initialised(
        workload := SIZES[size]._replace(tasks=_SCORED_TASKS[size])
    )
    score = functools.partial(jax.jit(stock.outer_loss, static_argnums=1), state.params["weights"])

    def by_hand(tasks: md.Episodes) -> list[float]:
        swapped = jax.tree.map(lambda leaf: np.roll(leaf, 1, axis=0), tasks.support)
        trials = [(workload._replace(inner_steps=0), tasks), (workload, tasks)]
        return [
            float(score(*pair)) for pair in (*trials, (workload, tasks._replace(support=swapped)))
        ]

    return (
        lambda: md.memorization_report(learner, state, jax.random.key(0), episodes, episodes),
        lambda: [by_hand(episodes), by_hand(episodes)],
    )


def train_on_an_iterable(size: str) -> Pair:
    """Pairs `md.train` on a list of batches with a Python loop over a jitted outer step."""
    learner, state, episodes = _initialised(workload := SIZES[size])
    first, update = stock.trainer(workload, state.params["weights"])

    def by_hand() -> Any:
        carried = first
        for _ in range(_STEPS[size]):
            carried, loss = update(carried, episodes)
        return float(loss)

    options: dict[str, Any] = {"key": jax.random.key(0), "state": state, "verbose": False}
    return lambda: md.train(learner, [episodes], steps=_STEPS[size], **options), by_hand
