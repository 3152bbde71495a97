"""Scores the chosen model and the candidates on the test tasks, once the choice has been made."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from metadeconf.audit.estimate import Estimate
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.auto.dataset.splitting import SPLITS
from metadeconf.auto.evaluation import diagnostics
from metadeconf.auto.evaluation.findings import BLEND, Findings
from metadeconf.auto.evaluation.held_out import covered, headline
from metadeconf.auto.evaluation.memorization import Auditor, brier_scores
from metadeconf.auto.evaluation.rivalry import Rivalry
from metadeconf.auto.predictors.base import Predictor
from metadeconf.auto.predictors.ensembles import members_at
from metadeconf.auto.predictors.methods import MAML, PAPER, Method
from metadeconf.auto.selection import scoring
from metadeconf.auto.selection.calibrating import base_rates
from metadeconf.auto.selection.search import Choice, Search
from metadeconf.base.phrases import counted, listed
from metadeconf.gp.distributions import Categorical, Distribution, Predictive
from metadeconf.gp.likelihoods.several import parts_of

# The training record of the blend, which is not trained itself.
_UNTRAINED = {"chosen_step": 0, "steps": 0, "cut_short": False, "seconds": 0.0, "history": []}


def final_test(
    search: Search, rivalry: Rivalry, named: Method | None, log_scores: dict[str, float]
) -> Findings:
    """Scores and audits the chosen model as it is before training on all tasks."""
    dataset, workers, name = search.dataset, search.validation.workers, str(named or BLEND)
    tasks, test, rival = dataset.tasks, dataset.scoring_sets["test"], str(rivalry.reference.method)
    choice, chosen, out_of_fold = rivalry.choice, rivalry.on_test, rivalry.out_of_fold
    predictors: dict[str, Predictor] = {
        str(candidate.method): candidate.predictor
        for candidate in search.candidates
        if str(candidate.method) != name
    }
    predict = functools.partial(scoring.predicted, dataset=dataset, episodes=test.episodes)
    on_test = dict(zip(predictors, workers.map(predict, predictors.values()), strict=True))
    on_test[name], predictors[name] = chosen, choice.predictor

    def record(method: str, is_reference: bool, validated: Distribution) -> dict[str, Any]:
        scores = _compared(search, validated, on_test[method], chosen)
        return {"method": method, "reference": is_reference} | scores

    records = [record(BLEND, False, out_of_fold) | _UNTRAINED] if named is None else []
    records += [
        record(str(candidate.method), candidate.method.is_reference, candidate.out_of_fold[-1])
        | candidate.record
        for candidate in search.candidates
    ]
    intervals = not tasks.ways and (named is None or named.gives_intervals)
    hits = covered(chosen, test) if intervals and isinstance(chosen, Predictive) else None
    kinds = parts_of(chosen.likelihood) if isinstance(chosen, Predictive) else ()
    return Findings(
        method=name,
        metric=scoring.metric_name(tasks.targets),
        test=Estimate.of(scoring.metric_scores(chosen, test, tasks.targets)),
        coverage=None if hits is None else Estimate.of(test.by_unit(hits)),
        unit=tasks.scored_unit,
        conclusion=rivalry.conclusion("log loss" if tasks.ways else "squared error"),
        candidates=records,
        passed={str(method): reason for method, reason in search.passed.items()},
        data=_describe(dataset),
        notes=dataset.notes,
        splits={split: tasks.names_in(split) for split in SPLITS},
        identifying=[dataclasses.asdict(column) for column in dataset.identity.columns],
        audits=_audits(search, choice, name, rival),
        sample=[] if tasks.ways else diagnostics.sample(dataset, chosen),
        weights=choice.shares,
        reference=rival,
        scores=_class_scores(dataset, chosen) if tasks.ways else {},
        targets={} if tasks.ways else _target_scores(dataset, chosen.mean(), hits),
        plots=_plots(
            search, {method: predictors[method] for method in (name, rival)}, chosen, intervals
        ),
        likelihood=",".join(kind.name for kind in kinds) or None,
        likelihoods={
            "descriptions": {
                target.name: kind.description
                for target, kind in zip(tasks.targets, kinds, strict=False)
            },
            "log_scores": log_scores,
        },
        held_out=headline(
            search, [(out_of_fold, search.validation.bands[-1]), (chosen, test)], intervals
        )
        | {"lead": rivalry.lead._asdict(), "doubts": dataset.doubts},
        unused=[*dataset.left_out, *choice.unused(dataset)],
    )


def _audits(search: Search, choice: Choice, name: str, rival: str) -> dict[str, dict[str, Any]]:
    """Audits the chosen model and plain MAML, each beside the methods that might cure it."""
    choices = {str(candidate.method): Choice.of(candidate) for candidate in search.candidates} | {
        name: choice
    }
    auditor = Auditor(search)
    cures = {name: [rival], str(MAML): [name, str(PAPER), rival]}
    audited = [method for method in cures if method in choices]

    def report(method: str) -> dict[str, Any]:
        tried = {
            cure: choices[cure] for cure in cures[method] if cure in choices and cure != method
        }
        return auditor.report(choices[method], tried).to_dict()

    return dict(zip(audited, search.validation.workers.map(report, audited), strict=True))


def _compared(
    search: Search, out_of_fold: Distribution, on_test: Distribution, chosen: Distribution
) -> dict[str, Any]:
    """Returns a method's scores, and how far it is behind the `chosen` one on the test tasks."""
    dataset, validation = search.dataset, search.validation.bands[-1]
    test = dataset.scoring_sets["test"]

    def by(score: Callable[..., np.ndarray], sign: int = 1) -> dict[str, Any]:
        scores = score(on_test, test)
        return {
            "validation": Estimate.of(score(out_of_fold, validation))._asdict(),
            "test": Estimate.of(scores)._asdict(),
            "behind": Estimate.of(sign * (scores - score(chosen, test)))._asdict(),
        }

    metric = functools.partial(scoring.metric_scores, targets=dataset.tasks.targets)
    if not dataset.tasks.ways:
        return by(metric)
    return by(metric, -1) | {"log_loss": by(scoring.losses), "auc": area_under_curve(on_test, test)}


def area_under_curve(distribution: Distribution, scoring_set: ScoringSet) -> float:
    """Returns the AUC over all rows.

    With more than two classes, it is the mean of each against the rest. It is NaN if the rows have
    one class only.
    """
    from sklearn.metrics import roc_auc_score  # Slow to import.

    known, shares = scoring_set.known, scoring_set.shares
    y, chances = scoring_set.labels.values[known], np.nan_to_num(distribution.mean()[known])
    if len(present := np.unique(y)) < 2:
        return np.nan
    areas = [
        roc_auc_score(y == label, chances[:, label], sample_weight=shares) for label in present
    ]
    return float(np.mean(areas))


def _class_scores(dataset: Dataset, distribution: Distribution) -> dict[str, Any]:
    """Returns a classifier's test scores beside accuracy, as `Results.scores` has them."""
    test, chances = dataset.scoring_sets["test"], distribution.mean()
    rates = Categorical(
        np.broadcast_to(base_rates(dataset) or 1 / chances.shape[-1], chances.shape)
    )
    rows = {
        "log_loss": scoring.losses(distribution, test),
        "base_rate_log_loss": scoring.losses(rates, test),
        "brier": test.by_unit(brier_scores(chances, test)),
    }
    if ratings := dataset.tasks.targets[0].values:
        misses = chances @ ratings - np.take(ratings, test.labels.values)
        rows["expected_value_mse"] = test.by_unit(np.square(misses))
    scores = {name: Estimate.of(by_task)._asdict() for name, by_task in rows.items()}
    return scores | {"auc": area_under_curve(distribution, test)}


def _target_scores(dataset: Dataset, mean: np.ndarray, hits: np.ndarray | None) -> dict[str, Any]:
    """Returns each numeric target's test error and coverage. `hits` marks the covered labels."""
    targets, scores = dataset.tasks.targets, {}
    for place, target in enumerate(targets):
        test, columns = (
            dataset.scoring_sets["test"].of_target(place),
            np.s_[:, place :: len(targets)],
        )
        scores[target.name] = {
            "test": Estimate.of(
                test.by_unit(scoring.label_scores(mean[columns], test, [target]))
            )._asdict(),
            "coverage": None
            if hits is None
            else Estimate.of(test.by_unit(hits[columns]))._asdict(),
        }
    return scores


def _plots(
    search: Search, predictors: dict[str, Predictor], distribution: Distribution, intervals: bool
) -> dict[str, Any]:
    """Computes the data of the report's plots, with one member of each ensemble for speed.

    `predictors` has the chosen one, and then the best reference.
    """
    dataset, quick = (
        search.dataset,
        {name: members_at(predictor, 0) for name, predictor in predictors.items()},
    )
    chosen = next(iter(quick.values()))
    measures = {
        "inputs": lambda: diagnostics.inputs(chosen, dataset) if dataset.task_column else {},
        "shots": lambda: {
            name: diagnostics.by_shots(predictor, dataset) for name, predictor in quick.items()
        },
        "tasks": lambda: (
            []
            if dataset.tasks.ways
            else diagnostics.example_tasks(chosen, dataset, distribution, intervals)
        ),
        "reliability": lambda: diagnostics.reliability(dataset, distribution, intervals),
    }
    measured = search.validation.workers.side_by_side(*measures.values())
    plots: dict[str, Any] = dict(zip(measures, measured, strict=True))
    return {"importance": {}} | plots.pop("inputs") | plots


def _describe(dataset: Dataset) -> str:
    """Describes the data, its split and what is predicted, for `Results.data`."""
    tasks, target = dataset.tasks, dataset.tasks.targets[0]
    sizes = " / ".join(f"{len(tasks.names_in(split)):,}" for split in SPLITS)
    shots = counted(tasks.shots, "support row")
    if dataset.task_column is None:
        aim = f"{target.ways}-way tasks, with {shots} of each class"
    else:
        numbers = "a number" if len(tasks.targets) == 1 else "numbers"
        kind = f"one of {listed(target.classes)}" if target.classes else numbers
        aim = f"{listed([column.name for column in tasks.targets])}, {kind}, from {shots}"
    weight = dataset.columns.get("weight")
    weighted = f" All scores, and the coverage, are weighted by {weight!r}." if weight else ""
    return (
        f"{np.count_nonzero(tasks.owners >= 0):,} of {len(tasks.owners):,} rows are used, in "
        f"{counted(len(tasks.names), tasks.unit)}: {sizes} for training / validation / the test. "
        f"To predict: {aim}. Inputs: {dataset.schema}.{weighted}"
    )
