"""Fits one method on a problem, or takes it from the work directory if that was done before."""

import dataclasses
import functools
import json
import math
import time
from pathlib import Path
from typing import Any

from metadeconf.analysis.evaluation import Estimate
from metadeconf.auto.methods import Method
from metadeconf.auto.model import Model
from metadeconf.auto.networks import train_network
from metadeconf.auto.predictors import Predictor
from metadeconf.auto.preparation import Preparation
from metadeconf.auto.problem import Problem
from metadeconf.auto.recipes import recipe_for
from metadeconf.auto.references import REFERENCES
from metadeconf.auto.scoring import estimate, objective_of, predict_split, task_scores, widening
from metadeconf.errors import require
from metadeconf.files import without_non_finite, write_json
from metadeconf.training.workdir import Workdir


@dataclasses.dataclass(frozen=True)
class Candidate:
    """
    Attributes:
        seconds, step_seconds: The time that it took, and the part of that in outer steps.
        history: A record for each validation in meta-training. A reference has none.
    """

    model: Model
    validation: Estimate
    seconds: float
    step_seconds: float
    history: list[dict[str, Any]]

    @property
    def error(self) -> float:
        error = objective_of(self.model.target).error(self.validation.mean)
        return error if math.isfinite(error) else math.inf


def check_method(method: Method, problem: Problem) -> None:
    """Refuses a method that does not suit the data, before a folder is given to it."""
    Preparation.of(method.cures, problem.identity, problem.schema, problem.tasks.target.ways)
    require(
        problem.task_column or method.base != "trees",
        "trees cannot name classes that they never saw; choose another.",
    )
    if not method.is_reference:
        recipe_for(method.base, method.regularizers, problem, steps=1).learner()


def fit_candidate(
    method: Method, problem: Problem, folder: Path, steps: int, seconds: float
) -> Candidate:
    workdir = Workdir(folder / str(method), {})
    if workdir.model.exists():
        model, record = Model.load(workdir.model), json.loads(workdir.results.read_bytes())
        return Candidate(model, _validated(model, problem), **record)
    started = time.monotonic()
    with workdir.claimed(""):
        model, history, step_seconds = _fit(method, problem, workdir, steps, seconds)
        values, bounds = predict_split(model, problem, "validation")
        if bounds is not None:
            query = problem.trials["validation"].episodes.query
            model = dataclasses.replace(model, widening=widening(values, bounds, query))
        taken = time.monotonic() - started
        record = {"seconds": taken, "step_seconds": step_seconds, "history": history}
        write_json(workdir.results, without_non_finite(record))
        model.save(workdir.model)
    return Candidate(model, _validated(model, problem), **record)


def _fit(
    method: Method, problem: Problem, workdir: Workdir, steps: int, seconds: float
) -> tuple[Model, list[dict[str, Any]], float]:
    schema, target, shots = problem.schema, problem.tasks.target, problem.tasks.shots
    preparation = Preparation.of(method.cures, problem.identity, schema, target.ways)
    model = functools.partial(
        Model, method, schema, target, problem.task_column, shots, preparation
    )
    if method.is_reference:
        return model(REFERENCES[method.base](problem, preparation, seconds)), [], 0.0

    def validate(predictor: Predictor) -> Estimate:
        return _validated(model(predictor), problem)

    recipe = recipe_for(method.base, method.regularizers, problem, steps)
    network, history, taken = train_network(
        recipe, problem, preparation, validate, workdir, seconds
    )
    return model(network), history, taken


def _validated(model: Model, problem: Problem) -> Estimate:
    values, _ = predict_split(model, problem, "validation")
    return estimate(task_scores(values, problem.trials["validation"], model.target))
