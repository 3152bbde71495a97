"""Runs the memorization audit on a fitted model, as `memorization_report` does on a learner."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from metadeconf.audit.report import Report, Scores, report_of
from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.auto.predictors.base import Predictor, dense_labels
from metadeconf.auto.predictors.ensembles import first_members
from metadeconf.auto.selection.scoring import mean_scores, metric_name, predicted
from metadeconf.base.objectives import classification, regression


def audit_model(predictor: Predictor, dataset: Dataset) -> Report:
    """Audits the members that were trained on the training split alone. Validation and test tasks
    together are the held-out ones."""
    predictor, tasks = first_members(predictor), dataset.tasks
    known = dataset.scoring_sets["train"].episodes.query
    constant = np.nanmean(dense_labels(known.y[known.mask], tasks.ways), axis=0)
    scoring_sets = list(dataset.scoring_sets.values())
    made = [_conditions(predictor, dataset, scoring_set, constant) for scoring_set in scoring_sets]

    def scored(score: Callable[..., np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        train, *held_out = (
            np.stack([score(values, scoring_set) for values in conditions])
            for conditions, scoring_set in zip(made, scoring_sets, strict=True)
        )
        return train, np.concatenate(held_out, axis=1)

    objective = classification(tasks.ways) if tasks.ways else regression()
    report = report_of(objective, *scored(functools.partial(mean_scores, targets=tasks.targets)))
    judged = report
    if tasks.ways and dataset.task_column:
        # Where one class is rare, no model is much more accurate than a constant, however good.
        judged = report_of(regression(), *scored(brier_scores))
    explanation = judged.explanation + _blind_share(judged.test) * bool(dataset.task_column)
    return dataclasses.replace(
        report, metric=metric_name(tasks.targets), verdict=judged.verdict, explanation=explanation
    )


def brier_scores(chances: np.ndarray, scoring_set: ScoringSet) -> np.ndarray:
    """Returns half the squared distance to the one-hot label: for two classes, the usual score."""
    labels = dense_labels(scoring_set.labels.values, chances.shape[-1])
    return scoring_set.by_unit(np.square(chances - labels).sum(-1) / 2)


def _blind_share(errors: Scores) -> str:
    """Says how much of the score needs no support set, if the model beats a constant at all."""
    blind, whole = (errors.constant.mean - some.mean for some in (errors.before, errors.after))
    if not whole > errors.after.ci95:
        return ""
    share = min(max(blind / whole, 0), 1)
    return f" On held-out tasks, {share:.0%} of its lead over a constant needs no support set."


def _conditions(
    predictor: Predictor, dataset: Dataset, scoring_set: ScoringSet, constant: np.ndarray
) -> list[np.ndarray]:
    support, query = scoring_set.episodes
    draws, tasks = np.divmod(np.arange(len(query.x)), scoring_set.tasks)
    donors = (
        draws * scoring_set.tasks
        + (tasks + 1 + draws % (scoring_set.tasks - 1)) % scoring_set.tasks
    )
    supports = (
        support._replace(mask=np.zeros_like(support.mask)),
        support,
        support.map(lambda field: field[donors]),
    )
    means = [predicted(predictor, dataset, Episodes(rows, query)).mean() for rows in supports]
    return [*means, np.resize(constant, means[0].shape)]
