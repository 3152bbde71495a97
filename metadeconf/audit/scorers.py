"""Lets the audit score a learner of this library, or any predictor that is a plain function."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from metadeconf._engine.encoding import encode_episodes, encode_rows
from metadeconf._engine.hook_checks import check_absent_classes
from metadeconf._engine.inference import adapt, predict
from metadeconf._engine.speed.compiling import CompileEffort, program
from metadeconf.audit.constant import best_constant, constant_scores
from metadeconf.audit.evaluation import metric_and_error, task_metrics
from metadeconf.audit.measuring import Trial
from metadeconf.base.episodes import Episodes, Rows, real_rows
from metadeconf.base.errors import ShapeError, require
from metadeconf.base.learner import Learner
from metadeconf.base.objectives import Objective, among_classes
from metadeconf.base.state import State

Predictor = Callable[[Rows, Any], Any]


@dataclasses.dataclass(frozen=True)
class LearnerScorer:
    """The `Scorer` of a learner and its trained state.

    Without adaptation, batch norm still gets the inputs of the support set that the trial gives.
    """

    learner: Learner
    state: State
    key: jax.Array

    def __call__(self, trial: Trial) -> np.ndarray:
        # Each query set is scored by the model that adapted to its donor. Reordering the support
        # sets would copy them, and copies of large images may not fit in memory.
        received, steps = np.argsort(trial.supports), None if trial.adapts else 0

        def score(query: Rows) -> np.ndarray:
            episodes = trial.episodes._replace(query=query)
            scores = task_metrics(self.learner, self.state, episodes, received, self.key, steps)
            return scores[trial.supports]

        return _in_subsets(score, trial)

    def best_constant(self, episodes: Episodes) -> Any:
        """Returns the constant prediction with the least loss on these query sets."""
        queries = _encoded_queries(self.learner, episodes)
        like = _row_of_scores(self.learner, self.state, episodes)
        return best_constant(self.learner.objective, queries, like)

    def constant_metrics(self, episodes: Episodes, constant: Any) -> np.ndarray:
        """Returns each task's metric and error under a constant prediction, `[tasks, 2]`."""
        return np.asarray(_constant_metrics(self.learner, self.state, episodes, constant), float)


@dataclasses.dataclass(frozen=True)
class PredictorScorer:
    """The `Scorer` of a plain function `predict(support, x)`.

    Attributes:
        like: The shape of one row's scores.
        takes_empty_support: If it is false, another task's support set stands in for none.
    """

    predict: Predictor
    objective: Objective
    like: Any
    takes_empty_support: bool

    @classmethod
    def of(cls, predict: Predictor, objective: Objective, episodes: Episodes) -> "PredictorScorer":
        """Builds the scorer, trying `predict` on the first task with and without a support set."""
        require(
            not objective.calls_model,
            "Give an objective of scores and labels, such as md.regression() or md.objective(f).",
        )
        scores = _predictions(predict, episodes, [0])
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            try:
                takes_empty = bool(np.isfinite(_predictions(predict, episodes, [None])).all())
            except Exception:  # A real fault has already shown with a real support set.
                takes_empty = False
        like = jax.ShapeDtypeStruct(scores.shape[2:], scores.dtype)
        return cls(predict, objective, like, takes_empty)

    def __call__(self, trial: Trial) -> np.ndarray:
        objective, empty = self.objective, self.takes_empty_support and not trial.adapts
        supports = [None] * len(trial.supports) if empty else trial.supports
        predictions = _predictions(self.predict, trial.episodes, supports)

        def one_task(scores: Any, rows: Rows) -> jax.Array:
            rows = encode_rows(objective, rows)
            check_absent_classes(objective, scores, rows)
            score = objective.score(among_classes(scores, rows.classes), rows, lambda _: None, None)
            return metric_and_error(objective, score, rows)

        return _in_subsets(functools.partial(jax.vmap(one_task), predictions), trial)

    def best_constant(self, episodes: Episodes) -> Any:
        """Returns the constant prediction with the least loss on these query sets."""
        queries = encode_episodes(self.objective, episodes).query
        return best_constant(self.objective, queries, self.like)

    def constant_metrics(self, episodes: Episodes, constant: Any) -> np.ndarray:
        """Returns each task's metric and error under a constant prediction, `[tasks, 2]`."""
        return np.asarray(_constant_scores(self.objective, episodes, self.like, constant), float)


def _in_subsets(score: Callable[[Rows], Any], trial: Trial) -> np.ndarray:
    """Scores the whole query set, and then each of the trial's subsets of it."""
    query = trial.episodes.query
    scores = [np.asarray(score(query), float)]
    for subset in trial.subsets:
        mask = subset if query.mask is None else (np.asarray(query.mask).T * subset.T).T
        has_rows = mask.reshape(len(mask), -1).sum(1) > 0
        scores.append(np.where(has_rows[:, None], score(query._replace(mask=mask)), np.nan))
    return np.stack(scores)


def _real_part(rows: Rows, task: int, keep: bool = True) -> tuple[Rows, np.ndarray]:
    """Returns one task's rows without padding, and their mask. Without `keep`, no row is kept."""
    task_rows = jax.tree.map(lambda leaf: leaf[task], rows)
    real = np.asarray(real_rows(task_rows.x, task_rows.mask)) & keep
    kept = jax.tree.map(lambda leaf: leaf[real], task_rows._replace(classes=None))
    return kept._replace(classes=task_rows.classes), real


def _predictions(predict: Predictor, episodes: Episodes, donors: Any) -> np.ndarray:
    """Predicts each task's query rows from the support set of task `donors[task]`.

    A donor of None gives an empty support set. Padded rows get zeros.
    """
    tasks = []
    for task, donor in enumerate(donors):
        support, _ = _real_part(
            episodes.support, task if donor is None else donor, donor is not None
        )
        query, real = _real_part(episodes.query, task)
        predicted = np.asarray(predict(support, query.x), np.float32)
        if predicted.shape[:1] != (real.sum(),):
            raise ShapeError(
                f"predict returned shape {list(predicted.shape)} for {real.sum()} query rows."
            )
        tasks.append(np.zeros((len(real), *predicted.shape[1:]), predicted.dtype))
        tasks[-1][real] = predicted
    return np.stack(tasks)


@program(CompileEffort.BRIEF, static_argnums=0)
def _encoded_queries(learner: Learner, episodes: Episodes) -> Rows:
    """Returns the query sets as the objective encodes them, such as with one-hot labels."""
    return encode_episodes(learner.objective, episodes).query


def _row_of_scores(learner: Learner, state: State, episodes: Episodes) -> Any:
    """Returns the shapes of one query row's scores."""
    y = episodes.query.y
    if not learner.objective.takes_any_labels:
        return jax.ShapeDtypeStruct((*y.shape[2:], *filter(None, [learner.objective.ways])), float)

    def first_row(state: State, episodes: Episodes) -> Any:
        support, query = jax.tree.map(lambda leaf: leaf[0], episodes)
        scores = predict(learner, adapt(learner, state, support, steps=0), query.x)
        return jax.tree.map(lambda leaf: leaf[0], scores)

    return jax.eval_shape(first_row, state, episodes)


def _constant_scores(objective: Objective, episodes: Episodes, like: Any, constant: Any) -> Any:
    """Returns each task's metric and error under a constant prediction, `[tasks, 2]`."""
    queries = encode_episodes(objective, episodes).query
    scores = constant_scores(objective, queries, like, constant)
    return jax.vmap(functools.partial(metric_and_error, objective))(scores, queries)


@program(CompileEffort.BRIEF, static_argnums=0)
def _constant_metrics(
    learner: Learner, state: State, episodes: Episodes, constant: Any
) -> jax.Array:
    """Computes `_constant_scores` for a learner, in one compiled program."""
    like = _row_of_scores(learner, state, episodes)
    return _constant_scores(learner.objective, episodes, like, constant)
