"""Measures on the test tasks what the report plots. No input value is kept, only labels."""

import math
from typing import Any

import jax
import numpy as np

from metadeconf.audit.evaluation import Estimate
from metadeconf.auto.dataset.draws import ScoringSet
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.predictors.base import Prediction, dense_labels
from metadeconf.auto.selection.fitted_model import FittedModel
from metadeconf.auto.selection.scoring import losses
from metadeconf.base.episodes import Episodes

_EPISODES, _SHOWN_TASKS, _SAMPLED_ROWS = 256, 6, 400
_BINS, _MOST_COLUMNS, _SHOT_COUNTS = 8, 40, 6


def sample(dataset: Dataset, values: np.ndarray) -> list[list[float]]:
    """Picks some pairs of a test label and its prediction, for the first target."""
    query = dataset.scoring_sets["test"].episodes.query
    pairs = np.stack([query.y[..., 0], values[..., 0]], axis=-1)[query.mask]
    pairs = dataset.tasks.targets[0].in_units(pairs[~np.isnan(pairs[:, 0])])
    return np.random.default_rng(0).permutation(pairs)[:_SAMPLED_ROWS].tolist()


def example_tasks(model: FittedModel, dataset: Dataset, made: Prediction) -> list[dict[str, Any]]:
    """Returns a few test tasks, for the first numeric target.

    Each row has a place: its rank in time if there is an order, and otherwise the rank of what is
    predicted for it.
    """
    scoring_set, target, times = (
        dataset.scoring_sets["test"],
        dataset.tasks.targets[0],
        dataset.tasks.times,
    )
    support, query = _some_episodes(dataset).episodes
    fitted = None
    if times is None:  # In the usual shape, for which the programs are already compiled.
        columns = np.arange(max(query.x.shape[1], support.x.shape[1])) % support.x.shape[1]
        again = jax.tree.map(lambda leaf: leaf[:, columns], support)
        fitted = model.predict(dataset.stored, Episodes(support, again)).values[
            :, : support.x.shape[1]
        ]
    shown = []
    for task, real in enumerate(query.mask[: min(_SHOWN_TASKS, scoring_set.tasks)]):
        rows, predicted = np.r_[support.x[task], query.x[task][real]], made.values[task][real, 0]
        keys = times[rows] if fitted is None else np.r_[fitted[task, :, 0], predicted]  # type: ignore[index]
        places, shots = keys.argsort(kind="stable").argsort(), support.x.shape[1]
        ends = np.zeros((0, 2)) if made.bounds is None else made.bounds[task][real, 0]
        numbers = {
            "labels": dataset.tasks.labels[rows, 0],
            "predictions": predicted,
            "bounds": ends,
        }
        scaled = {name: target.in_units(some).tolist() for name, some in numbers.items()}
        shown.append(
            {"places": places.tolist(), "shots": shots, "ordered": fitted is None, **scaled}
        )
    return shown


def by_shots(model: FittedModel, dataset: Dataset) -> list[dict[str, Any]]:
    """Returns the loss with only the last few support rows; without `--task`, of each class."""
    scoring_set, shots = _some_episodes(dataset), dataset.tasks.shots
    support, query = scoring_set.episodes
    from_the_end = shots - 1 - np.arange(support.x.shape[1]) % shots
    counts = np.geomspace(1, shots, _SHOT_COUNTS - 1).round().astype(int).tolist()
    points = []
    for count in sorted({*counts, *[0] * bool(dataset.task_column)}):
        fewer = Episodes(support._replace(mask=support.mask & (from_the_end < count)), query)
        scores = losses(
            model.predict(dataset.stored, fewer).values, scoring_set, dataset.tasks.targets
        )
        points.append({"shots": count, **Estimate.of(scores)._asdict()})
    return points


def reliability(dataset: Dataset, made: Prediction) -> list[list[float]]:
    """Pairs of what is claimed and what happened, in bins of equally many rows.

    For classes, that is a probability and how often the class came. For numbers, it is an
    interval's width and how often the interval held the label.
    """
    query, tasks = dataset.scoring_sets["test"].episodes.query, dataset.tasks
    if tasks.ways:
        claims, outcomes = made.values[query.mask], dense_labels(query.y[query.mask], tasks.ways)
    elif made.bounds is not None:
        known = query.mask & ~np.isnan(query.y[..., 0])
        (low, high), y = made.bounds[known][:, 0].T, query.y[known][:, 0]
        claims, outcomes = (high - low) * tasks.targets[0].spread, (low <= y) & (y <= high)
    else:
        return []
    bins = np.array_split(claims.ravel().argsort(), _BINS)
    return [
        [float(side.ravel()[some].mean()) for side in (claims, outcomes)]
        for some in bins
        if len(some)
    ]


def importance(model: FittedModel, dataset: Dataset) -> dict[str, float]:
    """Tells how much the loss grows, as a share of itself, when a column comes from other tasks.

    Of many columns, only those are tried that are most correlated with the labels.
    """
    scoring_set, schema = _some_episodes(dataset), dataset.schema
    rows = np.concatenate([side.x for side in scoring_set.episodes], axis=1)
    stored, places = dataset.stored[rows.ravel()], np.arange(rows.size).reshape(rows.shape)
    shots = scoring_set.episodes.support.x.shape[1]
    renumbered = (
        side._replace(x=x)
        for side, x in zip(scoring_set.episodes, np.split(places, [shots], 1), strict=True)
    )
    episodes = Episodes._make(renumbered)

    def loss(table: np.ndarray) -> float:
        return losses(
            model.predict(table, episodes).values, scoring_set, dataset.tasks.targets
        ).mean()

    donors, usual, growth = _donors(scoring_set, places), loss(stored), {}
    for name in _promising(dataset, rows.ravel()):
        columns, swapped = schema.stored_places(name), stored.copy()
        swapped[:, columns] = stored[donors][:, columns]
        growth[name] = float(loss(swapped) / (usual or math.inf) - 1)
    return dict(sorted(growth.items(), key=lambda item: -item[1]))


def _some_episodes(dataset: Dataset) -> ScoringSet:
    scoring_set = dataset.scoring_sets["test"]
    episodes, units = jax.tree.map(
        lambda leaf: leaf[:_EPISODES], (scoring_set.episodes, scoring_set.units)
    )
    return ScoringSet(episodes, min(scoring_set.tasks, _EPISODES), units)


def _donors(scoring_set: ScoringSet, places: np.ndarray) -> np.ndarray:
    """Picks for each row a real row of the next episode, in the same half of it."""
    shots, others = scoring_set.episodes.support.x.shape[1], np.roll(places, 1, axis=0)
    real = np.roll(scoring_set.episodes.query.mask.sum(1, keepdims=True), 1, axis=0)
    queries = np.take_along_axis(others, shots + np.arange(places.shape[1] - shots) % real, 1)
    return np.hstack(
        [np.random.default_rng(0).permuted(others[:, :shots], axis=1), queries]
    ).ravel()


def _promising(dataset: Dataset, rows: np.ndarray) -> list[str]:
    schema, tasks = dataset.schema, dataset.tasks
    if len(schema.places) <= _MOST_COLUMNS:
        return list(schema.places)
    x = np.nan_to_num(schema.decode(dataset.stored[rows]))
    y = np.nan_to_num(dense_labels(tasks.labels[rows], tasks.ways))
    strength = np.square((x - x.mean(0)).T @ y).sum(1) / (x.var(0) + 1e-12)
    return sorted(schema.places, key=lambda name: -strength[schema.places[name]].max())[
        :_MOST_COLUMNS
    ]
