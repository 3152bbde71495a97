"""Scores a model on a dataset's fixed episodes, task by task."""

import numpy as np
from scipy import special

from metadeconf.analysis.audit import Report, report_of
from metadeconf.analysis.evaluation import Estimate
from metadeconf.auto.dataset.draws import Trial
from metadeconf.auto.dataset.labels import Target
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.predictors.base import LEVEL, Prediction
from metadeconf.auto.selection.model import Model
from metadeconf.episodes import Episodes, Rows
from metadeconf.objectives import Objective, classification, regression

# A few rows far outside a narrow interval should not widen all others without end.
_MOST_WIDENING = 100


def objective_of(target: Target) -> Objective:
    return classification(target.ways) if target.ways else regression()


def predict_split(model: Model, dataset: Dataset, split: str) -> Prediction:
    return model.predict(dataset.stored, dataset.trials[split].episodes)


def task_scores(values: np.ndarray, trial: Trial, target: Target) -> np.ndarray:
    """Each unit's accuracy, or its mean squared error in the labels' own units."""
    query = trial.episodes.query
    if target.ways:
        rows = np.where(np.isfinite(values).all(-1), values.argmax(-1) == query.y, np.nan)
    else:
        rows = np.square((values - query.y)[..., 0].astype(float) * target.spread)
    return trial.by_unit(rows)


def estimate(scores: np.ndarray) -> Estimate:
    """With Student's interval, since a table may leave only a handful of test tasks."""
    count = len(scores)
    with np.errstate(invalid="ignore", over="ignore"):
        error = scores.std() / np.sqrt(count - 1) if count > 1 else np.nan
        return Estimate(
            float(scores.mean()), float(special.stdtrit(count - 1, 0.975) * error), count
        )


def coverage(bounds: np.ndarray, trial: Trial) -> np.ndarray:
    y = trial.episodes.query.y[..., 0]
    return trial.by_unit((bounds[..., 0] <= y) & (y <= bounds[..., 1]))


def widening(values: np.ndarray, bounds: np.ndarray, query: Rows) -> float:
    """The least factor on the intervals' sides with which they cover `LEVEL` of a task's labels."""
    misses = (query.y - values)[..., 0]
    sides = np.where(misses < 0, bounds[..., 0], bounds[..., 1]) - values[..., 0]
    needed = np.abs(misses) / np.maximum(np.abs(sides), np.finfo(np.float32).tiny ** 0.5)
    shares = query.mask / query.mask.sum(1, keepdims=True)
    factor = np.quantile(needed, LEVEL, weights=shares, method="inverted_cdf")
    return float(np.fmin(factor, _MOST_WIDENING))


def audit_model(model: Model, dataset: Dataset) -> Report:
    """As `memorization_report`. Validation and test tasks together are the held-out ones."""
    target, known = dataset.tasks.target, dataset.trials["train"].episodes.query
    labels = known.y[known.mask]
    constant = (np.eye(target.ways)[labels] if target.ways else labels).mean(0)
    train, *held_out = (
        _conditions(model, dataset, trial, constant) for trial in dataset.trials.values()
    )
    return report_of(objective_of(target), train, np.concatenate(held_out, axis=1))


def _conditions(model: Model, dataset: Dataset, trial: Trial, constant: np.ndarray) -> np.ndarray:
    support, query = trial.episodes
    draws, tasks = np.divmod(np.arange(len(query.x)), trial.tasks)
    donors = draws * trial.tasks + (tasks + 1 + draws % (trial.tasks - 1)) % trial.tasks
    supports = (
        support._replace(mask=np.zeros_like(support.mask)),
        support,
        Rows(support.x[donors], support.y[donors], support.mask[donors]),
    )
    values = [model.predict(dataset.stored, Episodes(rows, query)).values for rows in supports]
    values.append(np.broadcast_to(constant, values[0].shape))
    return np.stack([task_scores(some, trial, dataset.tasks.target) for some in values])
