"""Scores the candidates on the test tasks, once the choice has been made."""

import dataclasses
from typing import Any

import numpy as np

from metadeconf.analysis.evaluation import Estimate
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.splitting import SPLITS
from metadeconf.auto.io.table import counted, listed
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.predictors.references import Reference
from metadeconf.auto.selection.candidates import Candidate
from metadeconf.auto.selection.results import NO_LEARNER, Results, conclusion
from metadeconf.auto.selection.scoring import (
    audit_model,
    coverage,
    estimate,
    objective_of,
    predict_split,
    task_scores,
)
from metadeconf.auto.selection.search import MAML, Search

_SAMPLED_ROWS = 400


def final_test(dataset: Dataset, search: Search, chosen: Candidate) -> Results:
    trial, target, choice = dataset.trials["test"], dataset.tasks.target, chosen.model.method
    objective = objective_of(target)
    predictions = {
        method: predict_split(candidate.model, dataset, "test")
        for method, candidate in search.tried.items()
    }
    scores = {
        method: task_scores(made.values, trial, target) for method, made in predictions.items()
    }

    def lead(one: Method, other: Method) -> Estimate:
        error = np.vectorize(objective.error)
        return estimate(error(scores[other]) - error(scores[one]))

    def record(method: Method, candidate: Candidate) -> dict[str, Any]:
        steps = candidate.history[-1]["step"] if candidate.history else 0
        predictor = candidate.model.predictor
        cut_short = (
            predictor.cut_short if isinstance(predictor, Reference) else steps < search.steps
        )
        return {
            "method": str(method),
            "reference": method.is_reference,
            "validation": candidate.validation._asdict(),
            "test": estimate(scores[method])._asdict(),
            "behind": lead(choice, method)._asdict(),
            "steps": steps,
            "cut_short": cut_short,
            "seconds": candidate.seconds,
            "history": candidate.history,
        }

    words = NO_LEARNER
    if not all(method.is_reference for method in search.tried):
        learner = search.best(lambda method: not method.is_reference)
        reference = search.best(lambda method: method.is_reference)
        pair = learner.model.method, reference.model.method
        words = conclusion(
            str(pair[0]), str(pair[1]), lead(*pair), learner.error >= reference.error
        )
    values, bounds = predictions[choice]
    audited = [method for method in dict.fromkeys([choice, MAML]) if method in search.tried]
    return Results(
        method=str(choice),
        metric=objective.metric_name,
        test=estimate(scores[choice]),
        coverage=None if bounds is None else estimate(coverage(bounds, trial)),
        unit=dataset.tasks.scored_unit,
        conclusion=words,
        candidates=[record(*item) for item in search.tried.items()],
        passed={str(method): reason for method, reason in search.passed.items()},
        data=describe(dataset),
        notes=dataset.notes,
        splits={split: dataset.tasks.names_in(split) for split in SPLITS},
        identifying=[dataclasses.asdict(column) for column in dataset.identity.columns],
        audits={
            str(method): audit_model(search.tried[method].model, dataset).to_dict()
            for method in audited
        },
        sample=[] if target.ways else _sample(dataset, values),
    )


def describe(dataset: Dataset) -> str:
    tasks, target = dataset.tasks, dataset.tasks.target
    sizes = " / ".join(f"{len(tasks.names_in(split)):,}" for split in SPLITS)
    if dataset.task_column is None:
        aim = f"{target.ways}-way tasks, with {counted(tasks.shots, 'support row')} of each class"
    else:
        kind = f"one of {listed(target.classes)}" if target.classes else "a number"
        aim = f"{target.name!r}, {kind}, from {counted(tasks.shots, 'support row')}"
    return (
        f"{np.count_nonzero(tasks.owners >= 0):,} of {len(tasks.owners):,} rows are used, in "
        f"{counted(len(tasks.names), tasks.unit)}: {sizes} for training / validation / the test. "
        f"To predict: {aim}. Inputs: {dataset.schema}."
    )


def _sample(dataset: Dataset, values: np.ndarray) -> list[list[float]]:
    """Some pairs of a test label and its prediction, for the report's plot."""
    query = dataset.trials["test"].episodes.query
    pairs = dataset.tasks.target.in_units(np.concatenate([query.y, values], axis=-1)[query.mask])
    return np.random.default_rng(0).permutation(pairs)[:_SAMPLED_ROWS].tolist()
