"""Audits any few-shot predictor, given as a plain function, whatever it is written in."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from metadeconf._engine.hook_checks import check_absent_classes
from metadeconf._engine.input_checks import (
    BATCH_AXES,
    as_inputs,
    checked_key,
    checked_rows,
    encode_episodes,
    paired,
    require_episodes,
)
from metadeconf.audit.advice import advice
from metadeconf.audit.constant import best_constant, constant_scores
from metadeconf.audit.evaluation import metric_and_error, scorable_tasks
from metadeconf.audit.report import Report, report_of, swap_donors, with_advice
from metadeconf.base.episodes import Episodes, Rows, length, real_rows
from metadeconf.base.errors import ShapeError, require
from metadeconf.base.objectives import Objective, among_classes

Predictor = Callable[[Rows, Any], Any]
_NO_EMPTY_SUPPORT = (
    " It cannot predict from an empty support set, so the scores before adaptation are those on "
    "another task's."
)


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
    require(
        isinstance(objective, Objective) and not objective.calls_model,
        "Give an objective of scores and labels, such as md.regression() or md.objective(loss).",
    )
    sets = [_checked(objective, episodes) for episodes in (train_episodes, test_episodes)]
    takes_none = _takes_empty_support(predict, sets[0])
    measured, constant = [], None
    for episodes, set_key in zip(sets, jax.random.split(checked_key(key)), strict=True):
        own, queries = (
            np.arange(length(episodes.query.x)),
            encode_episodes(objective, episodes).query,
        )
        after, swapped = (
            _scores(predict, episodes, some) for some in (own, swap_donors(len(own), set_key))
        )
        before = _scores(predict, episodes, [None] * len(own)) if takes_none else swapped
        like = jax.ShapeDtypeStruct(after.shape[2:], after.dtype)
        constant = best_constant(objective, queries, like) if constant is None else constant

        def score(scores: Any, rows: Rows) -> Any:
            check_absent_classes(objective, scores, rows)
            return objective.score(among_classes(scores, rows.classes), rows, lambda _: None, None)

        conditions = [jax.vmap(score)(scores, queries) for scores in (before, after, swapped)]
        conditions.append(constant_scores(objective, queries, like, constant))
        measure = jax.vmap(lambda score, rows: metric_and_error(objective, score, rows))
        measured.append(np.array([measure(some, queries) for some in conditions], float))
    train, test = (some[..., 0] for some in measured)
    report = report_of(objective, train, test, [some[..., 1] for some in measured])
    report = with_advice(report, advice(objective, sets[0].query.x))
    return dataclasses.replace(
        report, explanation=report.explanation + _NO_EMPTY_SUPPORT * (not takes_none)
    )


def _checked(objective: Objective, episodes: Episodes) -> Episodes:
    require_episodes(episodes)
    halves = (
        checked_rows(
            objective, rows._replace(x=as_inputs(rows, name, BATCH_AXES)), name, BATCH_AXES
        )
        for name, rows in episodes._asdict().items()
    )
    return jax.device_get(scorable_tasks(paired(*halves)))


def _real_part(rows: Rows, task: int, keep: bool = True) -> tuple[Rows, np.ndarray]:
    """Returns one task's rows without padding, and which rows those are."""
    own = jax.tree.map(lambda leaf: leaf[task], rows)
    real = np.asarray(real_rows(own.x, own.mask)) & keep
    kept = jax.tree.map(lambda leaf: leaf[real], own._replace(classes=None))
    return kept._replace(classes=own.classes), real


def _scores(predict: Predictor, episodes: Episodes, donors: Any) -> np.ndarray:
    """Predicts each task from the support set of its donor, or from none for None."""
    tasks = []
    for task, donor in enumerate(donors):
        support, _ = _real_part(
            episodes.support, task if donor is None else donor, donor is not None
        )
        query, real = _real_part(episodes.query, task)
        made = np.asarray(predict(support, query.x), np.float32)
        if made.shape[:1] != (real.sum(),):
            raise ShapeError(
                f"predict returned shape {list(made.shape)} for {real.sum()} query rows."
            )
        tasks.append(np.zeros((len(real), *made.shape[1:]), made.dtype))
        tasks[-1][real] = made
    return np.stack(tasks)


def _takes_empty_support(predict: Predictor, episodes: Episodes) -> bool:
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            return bool(np.isfinite(_scores(predict, episodes, [None])).all())
        except Exception:  # A real fault shows again with a real support set.
            return False
