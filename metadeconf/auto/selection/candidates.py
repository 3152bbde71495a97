"""Fits one method on a dataset, or takes it from the work directory if that was done before."""

import dataclasses
import functools
import json
import math
import time
from pathlib import Path
from typing import Any

from metadeconf.analysis.evaluation import Estimate
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.predictors.base import Predictor
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.predictors.networks import train_network
from metadeconf.auto.predictors.preparation import Preparation
from metadeconf.auto.predictors.recipes import recipe_for
from metadeconf.auto.predictors.references import REFERENCES
from metadeconf.auto.selection.model import Model
from metadeconf.auto.selection.scoring import (
    estimate,
    objective_of,
    predict_split,
    task_scores,
    widening,
)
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


def check_method(method: Method, dataset: Dataset) -> None:
    """Refuses a method that does not suit the data, before a folder is given to it."""
    Preparation.of(method.cures, dataset.identity, dataset.schema, dataset.tasks.target.ways)
    require(
        dataset.task_column or method.base != "trees",
        "trees cannot name classes that they never saw; choose another.",
    )
    if not method.is_reference:
        recipe_for(method.base, method.regularizers, dataset, steps=1).learner()


def fit_candidate(
    method: Method, dataset: Dataset, folder: Path, steps: int, seconds: float
) -> Candidate:
    workdir = Workdir(folder / str(method), {})
    if workdir.model.exists():
        model, record = Model.load(workdir.model), json.loads(workdir.results.read_bytes())
        return Candidate(model, _validated(model, dataset), **record)
    started = time.monotonic()
    with workdir.claimed(""):
        model, history, step_seconds = _fit(method, dataset, workdir, steps, seconds)
        values, bounds = predict_split(model, dataset, "validation")
        if bounds is not None:
            query = dataset.trials["validation"].episodes.query
            model = dataclasses.replace(model, widening=widening(values, bounds, query))
        taken = time.monotonic() - started
        record = {"seconds": taken, "step_seconds": step_seconds, "history": history}
        write_json(workdir.results, without_non_finite(record))
        model.save(workdir.model)
    return Candidate(model, _validated(model, dataset), **record)


def _fit(
    method: Method, dataset: Dataset, workdir: Workdir, steps: int, seconds: float
) -> tuple[Model, list[dict[str, Any]], float]:
    schema, target, shots = dataset.schema, dataset.tasks.target, dataset.tasks.shots
    preparation = Preparation.of(method.cures, dataset.identity, schema, target.ways)
    model = functools.partial(
        Model, method, schema, target, dataset.task_column, shots, preparation
    )
    if method.is_reference:
        return model(REFERENCES[method.base](dataset, preparation, seconds)), [], 0.0

    def validate(predictor: Predictor) -> Estimate:
        return _validated(model(predictor), dataset)

    recipe = recipe_for(method.base, method.regularizers, dataset, steps)
    network, history, taken = train_network(
        recipe, dataset, preparation, validate, workdir, seconds
    )
    return model(network), history, taken


def _validated(model: Model, dataset: Dataset) -> Estimate:
    values, _ = predict_split(model, dataset, "validation")
    return estimate(task_scores(values, dataset.trials["validation"], model.target))
