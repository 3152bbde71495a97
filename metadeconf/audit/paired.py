"""Audits a training procedure by cross-validation, so that each task is both seen and held out."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from metadeconf._engine.input_checks import checked_key
from metadeconf._engine.state_checks import episodes_for_state
from metadeconf.audit.evaluation import scorable_tasks, task_places
from metadeconf.audit.evidence import LEAST_TASKS, Evidence, HeldOutModels
from metadeconf.audit.measuring import Fold, Scorer, TrainedOn, Trial
from metadeconf.audit.report import Report, cures_in_words, report_of, with_words
from metadeconf.audit.scorers import LearnerScorer, PredictorScorer
from metadeconf.audit.shortcuts import real_rows_of
from metadeconf.audit.single_model import (
    NO_EMPTY_SUPPORT,
    columns_of,
    on_host,
    swap_donors,
)
from metadeconf.base.episodes import Episodes, is_float_array
from metadeconf.base.errors import require, require_count
from metadeconf.base.learner import Learner
from metadeconf.base.objectives import Objective

Train = Callable[[Episodes], Any]
# One in this many query rows of every task is withheld from each fold's training. It is a rule of
# thumb: enough rows to score, and few enough to change the training little.
_WITHHELD_PERIOD = 8


def audit_training(
    train: Train,
    objective: Objective,
    key: jax.Array,
    episodes: Episodes,
    *,
    folds: int = 4,
    cures: Mapping[str, Train] | None = None,
    column_names: Sequence[str] | None = None,
) -> Report:
    """Audits a way to train a few-shot predictor, from any framework, and measures the cost.

    It calls `train` once for each fold of the tasks, without that fold and without an eighth of the
    others' query rows. If the models recognise tasks by some columns, it trains them again with
    each of those columns set to its median. If they have a lead on their training tasks, it also
    trains each of the `cures`.

    Args:
        train: `train(episodes)` gets NumPy arrays, and trains a new model on them alone. It returns
            a function `predict`, as `audit_predictor` takes it, or a pair `(learner, state)`.
        objective: The objective that scores the predictions.
        key: Deals the tasks into folds.
        episodes: At least 20 different tasks, each once, with all of their rows.
        folds: How many folds there are; at least 3.
        cures: Other functions like `train`, by name.
        column_names: A name for each column of the inputs. By default they are numbered from 0.

    Returns:
        A `Report`. It names tasks by their places in `episodes`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> random = np.random.default_rng(0)
        >>> serial, level = random.normal(size=(2, 60, 1, 1)).repeat(8, axis=2)
        >>> rows = md.Rows(serial, level)
        >>> def train(tasks):  # It looks the level up by the serial number, if that varies.
        ...     serials, levels = tasks.query.x[:, 0, 0], tasks.query.y[:, 0]
        ...     if np.ptp(serials):
        ...         return lambda support, x: levels[np.abs(serials - x).argmin(1)]
        ...     return lambda support, x: np.full(x.shape, 0.9 * support.y.mean())
        >>> key, tasks = jax.random.key(0), md.Episodes(rows, rows)
        >>> report = md.audit_training(train, md.regression(), key, tasks, column_names=["serial"])
        >>> report.verdict, report.columns
        ('memorized', ['serial'])
    """
    for function in (train, *(cures or {}).values()):
        require(callable(function), "train and each cure must be a function of the episodes.")
    require_count("folds", folds, least=3)
    checked = on_host(objective, episodes)
    tasks, places = scorable_tasks(checked), task_places(checked)
    require(
        len(places) >= max(2 * LEAST_TASKS, 2 * folds),
        f"{len(places)} tasks are too few to tell; give {max(2 * LEAST_TASKS, 2 * folds)} or more.",
    )
    columns = _columns_by_name(columns_of(tasks), column_names, tasks.query.x)
    plan = _Plan(objective, tasks, folds, checked_key(key))
    models = plan.trained(train)

    def retrain(names: list[Any]) -> HeldOutModels:
        hide = functools.partial(_with_medians, tasks, [columns[name] for name in names])
        return [
            _with_preprocessing(hide, model)
            for model in plan.trained(lambda subset: train(hide(subset)))
        ]

    cure_trainers = {
        name: functools.partial(plan.trained, cure) for name, cure in (cures or {}).items()
    }
    # Whole numbers may be tokens, in which a shortcut has no fixed column.
    is_table = is_float_array(tasks.query.x) and tasks.query.x.ndim == 3
    evidence = Evidence.of(plan.folds(models, places), is_table)
    evidence = evidence.with_shortcuts(columns, retrain)
    report = report_of(
        evidence.with_cures(cure_trainers), objective.metric_name, growth=folds / (folds - 1)
    )
    report = with_words(report, cures_in_words(report) * (report.verdict == "memorized"))
    takes_empty = getattr(models[0], "takes_empty_support", True)
    return with_words(report, NO_EMPTY_SUPPORT * (not takes_empty))


class _Plan:
    """Deals the tasks into folds, and withholds some query rows from each fold's training."""

    def __init__(self, objective: Objective, tasks: Episodes, folds: int, key: jax.Array) -> None:
        fold_key, row_key, self._swap_key, self._score_key = jax.random.split(key, 4)
        real = real_rows_of(tasks.query)
        self._objective, self._tasks, self._count = objective, tasks, folds
        self._folds = np.asarray(jax.random.permutation(fold_key, len(real))) % folds
        self._withheld = _withheld_rows(real, folds, row_key)

    def trained(self, train: Train) -> list[Any]:
        """Returns a scorer for each fold, whose model was trained without it."""
        return [self._scorer(train(self._training(fold))) for fold in range(self._count)]

    def folds(self, models: list[Any], names: list[int]) -> list[Fold]:
        """Builds each `Fold` from the models that `trained` returned, and the tasks' names."""
        constant, folds = models[0].best_constant(self._tasks), []
        for fold, model in enumerate(models):
            members = np.flatnonzero(self._folds == fold)
            episodes = _take(self._tasks, members)
            other_folds = np.arange(fold + 1, fold + self._count) % self._count
            folds.append(
                Fold(
                    episodes,
                    swap_donors(len(members), self._swap_key),
                    [names[place] for place in members],
                    model.constant_metrics(episodes, constant),
                    [
                        TrainedOn(models[other_fold], self._withheld[other_fold][members])
                        for other_fold in other_folds
                    ],
                    model,
                )
            )
        return folds

    def _training(self, fold: int) -> Episodes:
        """Returns a fold's training data: the other folds' tasks, without the withheld rows."""
        outside = np.flatnonzero(self._folds != fold)
        support, query = _take(self._tasks, outside)
        kept = np.nonzero(~self._withheld[fold][outside])[1].reshape(len(outside), -1)
        rows = _take(query._replace(classes=None), (np.arange(len(outside))[:, None], kept))
        return Episodes(support, rows._replace(classes=query.classes))

    def _scorer(self, model: Any) -> LearnerScorer | PredictorScorer:
        """Checks what the user's `train` returned, and wraps it as a scorer."""
        if isinstance(model, tuple) and len(model) == 2 and isinstance(model[0], Learner):
            require(
                model[0].objective == self._objective,
                "train returned a learner with another objective; give the same one to both.",
            )
            episodes_for_state(*model, self._tasks)
            return LearnerScorer(*model, self._score_key)
        require(
            callable(model),
            f"train returned a {type(model).__name__}; return a function predict(support, x), or a "
            "pair (learner, state).",
        )
        return PredictorScorer.of(model, self._objective, self._tasks)


def _withheld_rows(real: np.ndarray, folds: int, key: jax.Array) -> list[np.ndarray]:
    """Returns for each fold a mask `[tasks, rows]` of the query rows to keep out of training.

    The folds withhold different rows. Every task loses equally many, so that `train` gets no
    padding that the user did not give. A task with too few real rows loses only padding.
    """
    rows = real.shape[1]
    per_fold = max(rows // max(_WITHHELD_PERIOD, folds + 1), 1) * (rows > folds)
    has_enough = real.sum(1, keepdims=True) >= folds * per_fold
    noise = np.asarray(jax.random.uniform(key, real.shape))
    ranks = np.argsort(np.argsort(noise + (real != has_enough), axis=1), axis=1)
    return [(ranks - fold * per_fold * has_enough) % rows < per_fold for fold in range(folds)]


def _columns_by_name(columns: list[int], names: Sequence[str] | None, x: Any) -> dict[Any, int]:
    """Maps each column's name to its index. Without `names`, the index serves as the name."""
    if names is None:
        return {column: column for column in columns}
    names = list(map(str, names))
    require(
        getattr(x, "shape", ())[2:] == (len(set(names)),) == (len(names),),
        "column_names must hold a different name for each column of inputs [tasks, rows, columns].",
    )
    return {names[column]: column for column in columns}


def _take(tree: Any, index: Any) -> Any:
    """Indexes every leaf of a pytree."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _with_medians(all_tasks: Episodes, places: list[int], episodes: Episodes) -> Episodes:
    """Sets the columns at `places` to their median over the query rows of `all_tasks`."""
    values = all_tasks.query.x[real_rows_of(all_tasks.query)][:, places].astype(float)
    medians = np.nanquantile(values, 0.5, axis=0, method="lower")
    halves = [rows._replace(x=rows.x.copy()) for rows in episodes]
    for rows in halves:
        rows.x[..., places] = medians
    return Episodes._make(halves)


def _with_preprocessing(change: Callable[[Episodes], Episodes], score: Scorer) -> Scorer:
    """Returns a scorer that applies `change` to a trial's episodes before it scores them."""

    def changed(trial: Trial) -> np.ndarray:
        return score(trial._replace(episodes=change(trial.episodes)))

    return changed
