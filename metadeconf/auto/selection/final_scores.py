"""Scores the chosen model and the candidates on the test tasks, once the choice has been made."""

import dataclasses
import functools
from typing import Any

import numpy as np

from metadeconf.audit.evaluation import Estimate
from metadeconf.auto.dataset.draws import ScoringSet
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.splitting import SPLITS
from metadeconf.auto.predictors.base import Prediction
from metadeconf.auto.predictors.methods import MAML, Method
from metadeconf.auto.selection import diagnostics, scoring
from metadeconf.auto.selection.calibration import base_rates
from metadeconf.auto.selection.ensembles import Blend
from metadeconf.auto.selection.findings import BLEND, Findings, conclusion
from metadeconf.auto.selection.fitted_model import FittedModel
from metadeconf.auto.selection.memorization import audit_model
from metadeconf.auto.selection.search import Search
from metadeconf.base.episodes import Episodes
from metadeconf.base.phrases import counted, listed

_UNTRAINED = {"chosen_step": 0, "steps": 0, "cut_short": False, "seconds": 0.0, "history": []}


def final_test(search: Search, model: FittedModel, named: Method | None) -> Findings:
    """Scores the `model` that `search` chose, before it is trained on all tasks."""
    dataset, workers = search.validation.dataset, search.validation.workers
    tasks, scoring_set, choice = dataset.tasks, dataset.scoring_sets["test"], str(named or BLEND)
    models = {
        str(some.method): dataclasses.replace(model, blend=Blend([some.ensemble]), undated=None)
        for some in search.candidates
    } | {choice: model}

    def predict(name: str) -> Prediction:
        return models[name].predict(dataset.stored, scoring_set.episodes, bounds=name == choice)

    made = dict(zip(models, workers.map(predict, models), strict=True))
    record = functools.partial(_record, search, made[choice].values)
    records = [
        record(
            str(some.method), some.method.is_reference, some.values, made[str(some.method)].values
        )
        | some.record
        for some in search.candidates
    ]
    if named is None:
        records.insert(0, record(BLEND, False, search.values, made[BLEND].values) | _UNTRAINED)
    rivals = [
        some for some in search.candidates if some.method.is_reference and some.method != named
    ]
    rival = str(min(rivals, key=lambda some: some.loss).method)
    by_name, bounds = {some["method"]: some for some in records}, made[choice].bounds
    audited = [name for name in dict.fromkeys([choice, str(MAML)]) if name in models]
    reports = workers.map(lambda name: audit_model(models[name], dataset).to_dict(), audited)
    return Findings(
        method=choice,
        metric=scoring.metric_name(tasks.targets),
        test=Estimate.of(scoring.metric_scores(made[choice].values, scoring_set, tasks.targets)),
        coverage=None if bounds is None else Estimate.of(scoring.coverage(bounds, scoring_set)),
        unit=tasks.scored_unit,
        conclusion=conclusion(by_name[choice], by_name[rival]),
        candidates=records,
        passed={str(method): reason for method, reason in search.passed.items()},
        data=_describe(dataset),
        notes=dataset.notes,
        splits={split: tasks.names_in(split) for split in SPLITS},
        identifying=[dataclasses.asdict(column) for column in dataset.identity.columns],
        audits=dict(zip(audited, reports, strict=True)),
        sample=[] if tasks.ways else diagnostics.sample(dataset, made[choice].values),
        weights=model.blend.shares,
        reference=rival,
        scores=_class_scores(dataset, made[choice].values) if tasks.ways else {},
        targets={} if tasks.ways else _target_scores(dataset, made[choice]),
        plots=_plots(search, {name: models[name] for name in (choice, rival)}, made[choice]),
    )


def _record(
    search: Search,
    chosen: np.ndarray,
    name: str,
    is_reference: bool,
    out_of_fold: np.ndarray,
    values: np.ndarray,
) -> dict[str, Any]:
    dataset = search.validation.dataset
    targets, scoring_set = dataset.tasks.targets, dataset.scoring_sets["test"]

    def compared(score: Any, sign: int = 1) -> dict[str, Any]:
        own = score(values, scoring_set, targets)
        return {
            "validation": Estimate.of(
                score(out_of_fold, search.validation.scoring_set, targets)
            )._asdict(),
            "test": Estimate.of(own)._asdict(),
            "behind": Estimate.of(sign * (own - score(chosen, scoring_set, targets)))._asdict(),
        }

    record = {"method": name, "reference": is_reference}
    if not dataset.tasks.ways:
        return record | compared(scoring.metric_scores)
    more = {
        "log_loss": compared(scoring.losses),
        "auc": scoring.area_under_curve(values, scoring_set),
    }
    return record | compared(scoring.metric_scores, -1) | more


def _class_scores(dataset: Dataset, chances: np.ndarray) -> dict[str, Any]:
    tasks, scoring_set = dataset.tasks, dataset.scoring_sets["test"]
    rates = [1 / chances.shape[-1]] * chances.shape[-1]
    if dataset.task_column:
        rates = base_rates(tasks.labels[tasks.rows_in(tasks.folds >= 0)], chances.shape[-1])
    rows = {
        "log_loss": scoring.losses(chances, scoring_set, tasks.targets),
        "base_rate_log_loss": scoring.losses(
            np.broadcast_to(rates, chances.shape), scoring_set, tasks.targets
        ),
        "brier": scoring.brier_scores(chances, scoring_set),
    }
    if ratings := tasks.targets[0].values:
        misses = chances @ ratings - np.take(ratings, scoring_set.episodes.query.y)
        rows["expected_value_mse"] = scoring_set.by_unit(np.square(misses))
    scores = {name: Estimate.of(some)._asdict() for name, some in rows.items()}
    return scores | {"auc": scoring.area_under_curve(chances, scoring_set)}


def _target_scores(dataset: Dataset, made: Prediction) -> dict[str, Any]:
    (support, query), tasks, units = dataset.scoring_sets["test"]
    found = {}
    for place, target in enumerate(dataset.tasks.targets):
        own = np.s_[:, :, place : place + 1]
        labelled = query._replace(y=query.y[own], mask=query.mask & ~np.isnan(query.y[..., place]))
        scoring_set = ScoringSet(Episodes(support, labelled), tasks, units)
        covered = None if made.bounds is None else scoring.coverage(made.bounds[own], scoring_set)
        found[target.name] = {
            "test": Estimate.of(
                scoring.metric_scores(made.values[own], scoring_set, [target])
            )._asdict(),
            "coverage": None if covered is None else Estimate.of(covered)._asdict(),
        }
    return found


def _plots(search: Search, models: dict[str, FittedModel], made: Prediction) -> dict[str, Any]:
    """`models` has the chosen one, and then the best reference."""
    dataset, chosen = search.validation.dataset, next(iter(models.values()))
    first_members = chosen.with_members(lambda ensemble: ensemble.members[:1])
    measures = {
        "shots": lambda: {
            name: diagnostics.by_shots(some, dataset) for name, some in models.items()
        },
        "importance": lambda: (
            diagnostics.importance(first_members, dataset) if dataset.task_column else {}
        ),
        "tasks": lambda: (
            [] if dataset.tasks.ways else diagnostics.example_tasks(first_members, dataset, made)
        ),
        "reliability": lambda: diagnostics.reliability(dataset, made),
    }
    measured = search.validation.workers.map(lambda measure: measure(), measures.values())
    return dict(zip(measures, measured, strict=True))


def _describe(dataset: Dataset) -> str:
    tasks, target = dataset.tasks, dataset.tasks.targets[0]
    sizes = " / ".join(f"{len(tasks.names_in(split)):,}" for split in SPLITS)
    shots = counted(tasks.shots, "support row")
    if dataset.task_column is None:
        aim = f"{target.ways}-way tasks, with {shots} of each class"
    else:
        numbers = "a number" if len(tasks.targets) == 1 else "numbers"
        kind = f"one of {listed(target.classes)}" if target.classes else numbers
        aim = f"{listed([some.name for some in tasks.targets])}, {kind}, from {shots}"
    return (
        f"{np.count_nonzero(tasks.owners >= 0):,} of {len(tasks.owners):,} rows are used, in "
        f"{counted(len(tasks.names), tasks.unit)}: {sizes} for training / validation / the test. "
        f"To predict: {aim}. Inputs: {dataset.schema}."
    )
