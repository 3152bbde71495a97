"""Audits one trained model, on some of its training tasks and on held-out ones."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from metadeconf._engine.input_checks import (
    BATCH_AXES,
    as_inputs,
    checked_key,
    checked_rows,
    paired,
    require_episodes,
)
from metadeconf._engine.state_checks import episodes_for_state
from metadeconf.audit.advice import advice
from metadeconf.audit.evaluation import scorable_tasks, task_places
from metadeconf.audit.evidence import Evidence
from metadeconf.audit.measuring import Fold, TrainedOn
from metadeconf.audit.report import Report, report_of, with_words
from metadeconf.audit.scorers import LearnerScorer, Predictor, PredictorScorer
from metadeconf.audit.shortcuts import real_rows_of, task_identifying_columns
from metadeconf.base.episodes import Episodes, length
from metadeconf.base.errors import require
from metadeconf.base.learner import Learner
from metadeconf.base.objectives import Objective
from metadeconf.base.state import State

# This is added to the report on a predictor that fails on an empty support set.
NO_EMPTY_SUPPORT = (
    "It cannot predict from an empty support set, so the scores before adaptation are those on "
    "another task's."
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
    `jit`. To learn what memorization costs, use `audit_training`.

    Args:
        learner: The learner, as `md.learner` built it.
        state: Its state, from `init`, `meta_step` or `train`.
        key: Pairs each task with another one's support set.
        train_episodes: Tasks that the state was trained on.
        test_episodes: Held-out tasks.

    Returns:
        A `Report`. It names columns and training tasks by their places.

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
    evidence = learner_evidence(learner, state, key, train_episodes, test_episodes, True)
    return advised_report(evidence, learner.objective, train_episodes.query.x, learner)


def audit_predictor(
    predict: Predictor,
    objective: Objective,
    key: jax.Array,
    train_episodes: Episodes,
    test_episodes: Episodes,
) -> Report:
    """Audits any few-shot predictor, such as a model in PyTorch, as `memorization_report` does.

    If it cannot predict from an empty support set, its scores on another task's stand in for those
    before adaptation.

    Args:
        predict: `predict(support, x)` gets one task's `Rows` and query inputs as NumPy arrays,
            without padded rows. It returns the scores: numbers, or a logit for each class.
        objective: The objective that scores those predictions.
        key, train_episodes, test_episodes: As in `memorization_report`.

    Returns:
        A `Report`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> levels = np.linspace(-1, 1, 20)[:, None, None].repeat(5, axis=1)
        >>> rows = md.Rows(np.zeros((20, 5, 1)), levels)
        >>> tasks = md.Episodes(rows, rows)
        >>> def mean(support, x):
        ...     return np.full((len(x), 1), support.y.mean())
        >>> md.audit_predictor(mean, md.regression(), jax.random.key(0), tasks, tasks).verdict
        'adapts'
    """
    require(
        callable(predict), "predict must be a function; for a learner, use memorization_report."
    )
    checked = [on_host(objective, episodes) for episodes in (train_episodes, test_episodes)]
    sets = list(map(scorable_tasks, checked))
    scorer, keys = (
        PredictorScorer.of(predict, objective, sets[0]),
        jax.random.split(checked_key(key)),
    )
    evidence = _evidence([scorer] * 2, keys, sets, task_places(checked[0]), True)
    report = advised_report(evidence, objective, sets[0].query.x)
    return with_words(report, NO_EMPTY_SUPPORT * (not scorer.takes_empty_support))


def learner_evidence(
    learner: Learner,
    state: State,
    key: jax.Array,
    train_episodes: Episodes,
    test_episodes: Episodes,
    find_shortcuts: bool,
) -> Evidence:
    """Measures a trained state on training tasks and on held-out tasks.

    With `find_shortcuts` it also looks for shortcuts, which takes another pass over the tasks for
    each column that can tell them apart.
    """
    checked = [
        episodes_for_state(learner, state, episodes) for episodes in (train_episodes, test_episodes)
    ]
    swap_keys, score_keys = zip(
        *map(jax.random.split, jax.random.split(checked_key(key))), strict=True
    )
    scorers = [LearnerScorer(learner, state, score_key) for score_key in score_keys]
    sets = list(map(scorable_tasks, checked))
    return _evidence(scorers, swap_keys, sets, task_places(checked[0]), find_shortcuts)


def advised_report(
    evidence: Evidence,
    objective: Objective,
    x: Any,
    learner: Learner | None = None,
    data_cures: Collection[str] = (),
) -> Report:
    """Returns the report, with the cures to try if the model has memorised."""
    report = report_of(evidence, objective.metric_name)
    if report.verdict != "memorized":
        return report
    return with_words(report, advice(objective, x, learner, data_cures))


def on_host(objective: Objective, episodes: Episodes) -> Episodes:
    """Checks the episodes, and returns them as NumPy arrays."""
    require(isinstance(objective, Objective), "Give an objective, such as md.regression().")
    require_episodes(episodes)
    halves = (
        checked_rows(
            objective, rows._replace(x=as_inputs(rows, name, BATCH_AXES)), name, BATCH_AXES
        )
        for name, rows in episodes._asdict().items()
    )
    return jax.device_get(paired(*halves))


def columns_of(episodes: Episodes) -> list[int]:
    """Returns the columns that can tell tasks apart, if each row's inputs are one vector."""
    x = episodes.query.x
    if getattr(x, "ndim", None) != 3 or not getattr(x, "is_fully_addressable", True):
        return []
    x = np.concatenate([rows.x for rows in episodes], axis=1)
    return task_identifying_columns(x, np.hstack(list(map(real_rows_of, episodes))))


def swap_donors(count: int, key: jax.Array) -> np.ndarray:
    """Returns for each task the index of another, whose support set it gets in a swap.

    The tasks form one random cycle, so that none of two or more gets itself.
    """
    order = np.asarray(jax.random.permutation(key, count))
    donors = np.empty_like(order)
    donors[order] = np.roll(order, 1)
    return donors


def _evidence(
    scorers: Any, keys: Any, sets: list[Episodes], names: list[int], find_shortcuts: bool
) -> Evidence:
    """Measures one model as two folds: its training tasks, and held-out tasks.

    `scorers`, `keys` and `sets` each hold an entry for both, in that order. `names` are those of
    the training tasks.
    """
    constant = scorers[0].best_constant(sets[0])

    def fold(place: int, names: Any, **models: Any) -> Fold:
        episodes = sets[place]
        donors = swap_donors(length(episodes.query.x), keys[place])
        reference = scorers[place].constant_metrics(episodes, constant)
        return Fold(episodes, donors, names, reference, **models)

    folds = [
        fold(0, names, seen_by=[TrainedOn(scorers[0])]),
        fold(1, range(length(sets[1].query.x)), held_out_by=scorers[1]),
    ]
    columns = columns_of(sets[0]) if find_shortcuts else []
    return Evidence.of(folds).with_shortcuts({column: column for column in columns})
