"""Measures whether a learner reads its support set or has memorised its training tasks."""

import dataclasses
import functools
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from metadeconf._engine.inference import adapt, predict
from metadeconf._engine.input_checks import checked_key, encode_episodes
from metadeconf._engine.speed.compiling import Effort, program
from metadeconf._engine.state_checks import episodes_for_state
from metadeconf.audit.advice import advice
from metadeconf.audit.constant import best_constant, constant_scores
from metadeconf.audit.evaluation import Estimate, metric_and_error, scorable_tasks, task_metrics
from metadeconf.audit.verdict import Skills, judge, skill
from metadeconf.base.episodes import Episodes, Rows, length
from metadeconf.base.learner import Learner
from metadeconf.base.objectives import Objective
from metadeconf.base.state import State

CONDITIONS = {
    "before": "before adaptation",
    "after": "after adaptation",
    "swapped": "on another task's support",
    "constant": "a constant prediction",
}


class Scores(NamedTuple):
    """The metric on one set of tasks.

    Attributes:
        before: Without adaptation. Batch norm gets no statistics from the task's support set.
        after: After adapting on the task's own support set.
        swapped: After adapting on another task's support set.
        constant: Of always predicting the training tasks' mean label or commonest class, or
            whatever constant has the least loss there.
    """

    before: Estimate
    after: Estimate
    swapped: Estimate
    constant: Estimate


@dataclasses.dataclass(frozen=True)
class Report:
    """Holds the result of an audit. Print it for a table and the verdict.

    Attributes:
        metric: The name of the metric, such as "mse" or "accuracy".
        train: The scores on training tasks: `before`, `after`, `swapped` and `constant`. Each has a
            `mean`, a `ci95` and its number of `tasks`.
        test: The same scores on held-out tasks.
        verdict: "memorized", "adapts", "no_adaptation_needed", "not_learned" or "inconclusive".
        explanation: The verdict in plain words, with what to try.
    """

    metric: str
    train: Scores
    test: Scores
    verdict: str
    explanation: str

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as plain values, for JSON."""
        splits = {
            split: {name: estimate._asdict() for name, estimate in scores._asdict().items()}
            for split, scores in (("train", self.train), ("test", self.test))
        }
        return vars(self) | splits

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Report":
        """Undoes `to_dict`."""
        splits: dict[str, Any] = {
            split: Scores._make(Estimate.from_dict(stored[split][name]) for name in CONDITIONS)
            for split in ("train", "test")
        }
        return cls(**stored | splits)

    def table(self) -> list[tuple[str, str, str]]:
        """Returns the scores as text, under a header."""
        return [(self.metric, "training tasks", "held-out tasks")] + [
            (label, str(getattr(self.train, name)), str(getattr(self.test, name)))
            for name, label in CONDITIONS.items()
        ]

    def __str__(self) -> str:
        lines = [f"{label:<28}{train:<21} {test}" for label, train, test in self.table()]
        return "\n".join(
            [*lines, textwrap.fill(f"Verdict: {self.verdict}. {self.explanation}", 88)]
        )


def memorization_report(
    learner: Learner,
    state: State,
    key: jax.Array,
    train_episodes: Episodes,
    test_episodes: Episodes,
) -> Report:
    """Tells whether a trained state reads its support set, or has memorised its training tasks.

    A few hundred tasks of each kind give tight intervals. It runs on the host, so call it outside
    `jit`.

    Args:
        learner: The learner, as `md.learner` built it.
        state: Its state, from `init`, `meta_step` or `train`.
        key: Pairs each task with another one's support set.
        train_episodes: Tasks that the state was trained on.
        test_episodes: Held-out tasks.

    Returns:
        A `Report`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((4, 5, 3)), np.ones((4, 5, 1)))
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> learner = md.learner(md.models.mlp(()), md.regression())
        >>> state = md.init(learner, key, episodes)
        >>> md.memorization_report(learner, state, key, episodes, episodes).verdict  # Too few.
        'inconclusive'

    References:
        Yin et al., "Meta-learning without memorization", ICLR 2020, describe the problem.
    """
    measured = audit_metrics(learner, state, key, train_episodes, test_episodes)
    train, test = (some[..., 0] for some in measured)
    report = report_of(learner.objective, train, test, [some[..., 1] for some in measured])
    return with_advice(report, advice(learner.objective, train_episodes.query.x, learner))


def audit_metrics(
    learner: Learner,
    state: State,
    key: jax.Array,
    train_episodes: Episodes,
    test_episodes: Episodes,
) -> tuple[np.ndarray, np.ndarray]:
    """Measures training and held-out tasks.

    Each set gives `[conditions, tasks, 2]`, with the `metric_and_error` last.
    """
    train, test = (
        scorable_tasks(episodes_for_state(learner, state, episodes))
        for episodes in (train_episodes, test_episodes)
    )
    queries = _encoded_queries(learner, train)
    constant = best_constant(learner.objective, queries, _row_of_scores(learner, state, train))
    train_key, test_key = jax.random.split(checked_key(key))
    return (
        _measure(learner, state, train_key, train, constant),
        _measure(learner, state, test_key, test, constant),
    )


def report_of(
    objective: Objective, train: np.ndarray, test: np.ndarray, errors: Sequence[np.ndarray] = ()
) -> Report:
    """Builds the report from each task's metric under the `CONDITIONS`, `[conditions, tasks]`.

    Give the `errors` too if they do not follow from the metric.
    """
    errors = errors or [objective.error(metrics) for metrics in (train, test)]
    # Skill needs an error of 0 to be perfect. Where one can be negative, the least one stands in.
    least = min(np.min(some, initial=0, where=np.isfinite(some)) for some in errors)

    def skills(errors: np.ndarray) -> Skills:
        *conditions, constant = errors - least
        return Skills._make(skill(values, constant) for values in conditions)

    known, held_out = (Scores._make(map(Estimate.of, metrics)) for metrics in (train, test))
    return Report(objective.metric_name, known, held_out, *judge(*map(skills, errors)))


def with_advice(report: Report, words: str) -> Report:
    """Adds the cures to try, if the model has memorised."""
    if report.verdict != "memorized":
        return report
    return dataclasses.replace(report, explanation=f"{report.explanation} {words}")


def _measure(
    learner: Learner, state: State, key: jax.Array, episodes: Episodes, constant: Any
) -> np.ndarray:
    swap_key, score_key = jax.random.split(key)
    donors = swap_donors(length(episodes.query.x), swap_key)
    # Queries go to their donors, so that one adaptation serves two conditions.
    tasks_in_order, received = np.arange(len(donors)), np.argsort(donors)
    (before,) = task_metrics(learner, state, episodes, [received], score_key, 0)
    after, swapped = task_metrics(
        learner, state, episodes, [tasks_in_order, received], score_key, None
    )
    reference = _constant_metrics(learner, state, episodes, constant)
    return np.stack([before[donors], after, swapped[donors], np.asarray(reference, float)])


def swap_donors(count: int, key: jax.Array) -> np.ndarray:
    """Returns each task's neighbour in a random cycle, so that no task gets itself."""
    order = np.asarray(jax.random.permutation(key, count))
    donors = np.empty_like(order)
    donors[order] = np.roll(order, 1)
    return donors


@program(Effort.BRIEF, static_argnums=0)
def _encoded_queries(learner: Learner, episodes: Episodes) -> Rows:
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


@program(Effort.BRIEF, static_argnums=0)
def _constant_metrics(
    learner: Learner, state: State, episodes: Episodes, constant: Any
) -> jax.Array:
    objective, like = learner.objective, _row_of_scores(learner, state, episodes)
    queries = _encoded_queries(learner, episodes)
    scores = constant_scores(objective, queries, like, constant)
    return jax.vmap(functools.partial(metric_and_error, objective))(scores, queries)
