"""Computes the data of the report's plots, on the test tasks.

The results are stored with the fit, so they hold no input rows, and only a few rounded labels.
"""

import math
from typing import Any

import numpy as np

from metadeconf.audit.estimate import Estimate
from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.auto.predictors.base import END_LEVELS, Predictor, dense_labels
from metadeconf.auto.selection import scoring
from metadeconf.gp.distributions import Distribution, Predictive

# How many episodes the curve by shots and the importances use, and how many an input's effect uses.
_EPISODES, _EFFECT_EPISODES = 192, 48
# How many tasks and labels are plotted, and how many labels the calibration plot rests on.
_SHOWN_TASKS, _SAMPLED_LABELS, _CALIBRATION_LABELS = 6, 200, 2000
# Plotted labels are rounded to this many steps of their range.
_PLOT_STEPS = 100
# The points of the calibration plot, of the curve by shots, and of an input's effect.
_BINS, _SHOT_COUNTS, _EFFECT_POINTS = 8, 6, 9
# How many columns' importance is measured, and how many of their effects are plotted.
_MOST_COLUMNS, _PLOTTED_COLUMNS = 40, 4


def sample(dataset: Dataset, distribution: Distribution) -> list[list[float]]:
    """Picks a few test rows, and gives their labels and predictions for the first target."""
    test, mean = dataset.scoring_sets["test"].of_target(0), distribution.mean()
    pairs = np.stack([test.labels.values, mean[:, :: len(dataset.tasks.targets)]], axis=-1)
    once = np.unique(test.episodes.query.x[test.known], return_index=True)[1]
    picked = np.random.default_rng(0).permutation(pairs[test.known][once])[:_SAMPLED_LABELS]
    return np.column_stack(list(map(_as_plotted, picked.T))).tolist()


def _as_plotted(values: np.ndarray) -> np.ndarray:
    """Rounds values to a hundredth of their range, which is as much as a plot can show."""
    step = np.ptp(values[np.isfinite(values)]) / _PLOT_STEPS if np.isfinite(values).any() else 0
    return np.round(values / step) * step if step else values


def example_tasks(
    predictor: Predictor, dataset: Dataset, distribution: Distribution, intervals: bool
) -> list[dict[str, Any]]:
    """Returns the labels and predictions of a few test tasks, for the first numeric target.

    A row's place on the x axis is its rank in time if there is an order, and otherwise the rank of
    its prediction.
    """
    tasks, test = dataset.tasks, dataset.scoring_sets["test"].first(_EPISODES)
    (support, query), first = test.episodes, np.s_[:, :: len(tasks.targets)]
    shots, distribution, shown = support.x.shape[1], distribution.for_tasks(slice(_SHOWN_TASKS)), []
    means, ends = (
        distribution.mean()[first],
        np.stack([distribution.quantile(level)[first] for level in END_LEVELS], -1),
    )
    if tasks.times is None:  # In the usual shape, for which the programs are already compiled.
        again = support.map(lambda field: field[:, np.arange(max(query.x.shape[1], shots)) % shots])
        fitted = predictor.predict(next(dataset.batches(Episodes(support, again)))).mean()[first]
    for task, real in enumerate(query.mask[: min(_SHOWN_TASKS, test.tasks)]):
        rows, predicted = np.r_[support.x[task], query.x[task][real]], means[task][real]
        if tasks.times is None and task >= len(fitted):
            break
        keys = np.r_[fitted[task, :shots], predicted] if tasks.times is None else tasks.times[rows]
        shown.append(
            {
                "places": keys.argsort(kind="stable").argsort().tolist(),
                "shots": shots,
                "ordered": tasks.times is not None,
                "labels": _as_plotted(tasks.answers.y[rows, 0]).tolist(),
                "predictions": predicted.tolist(),
                "bounds": ends[task][real].tolist() * intervals,
            }
        )
    return shown


def by_shots(predictor: Predictor, dataset: Dataset) -> list[dict[str, Any]]:
    """Returns the test loss for several sizes of support set, each made of the last rows.

    Without `--task`, the size counts the rows of each class.
    """
    test, shots = dataset.scoring_sets["test"].first(_EPISODES), dataset.tasks.shots
    support, query = test.episodes
    from_the_end = shots - 1 - np.arange(support.x.shape[1]) % shots
    counts, points = np.geomspace(1, shots, _SHOT_COUNTS - 1).round().astype(int).tolist(), []
    for count in sorted({*counts, *[0] * bool(dataset.task_column)}):
        fewer = Episodes(support._replace(mask=support.mask & (from_the_end < count)), query)
        distribution = scoring.predicted(predictor, dataset, fewer)
        points.append(
            {"shots": count, **Estimate.of(_losses(distribution, test, dataset))._asdict()}
        )
    return points


def reliability(dataset: Dataset, distribution: Distribution, intervals: bool) -> list[list[float]]:
    """Returns the points of a reliability diagram, in bins of equally many rows.

    For classes, a point is a predicted probability and the observed frequency. For numbers, it is
    an interval's width and its coverage.
    """
    test, tasks = dataset.scoring_sets["test"], dataset.tasks
    if tasks.ways:
        claims, outcomes = (
            distribution.mean()[test.known],
            dense_labels(test.labels.values[test.known], tasks.ways),
        )
    elif intervals:
        sampled, (y, _), shares, _ = scoring.Sample.of(distribution, test, _CALIBRATION_LABELS)
        first = (shares > 0) & (np.arange(len(shares)) % len(tasks.targets) == 0)
        low, high = (sampled.quantile(level)[0, first] for level in END_LEVELS)
        claims, outcomes = high - low, (low <= y[0, first]) & (y[0, first] <= high)
    else:
        return []
    bins = np.array_split(claims.ravel().argsort(), _BINS)
    return [
        [float(side.ravel()[rows].mean()) for side in (claims, outcomes)]
        for rows in bins
        if len(rows)
    ]


def inputs(predictor: Predictor, dataset: Dataset) -> dict[str, Any]:
    """Returns each column's permutation `importance`, and the `effects` of the leading ones."""
    test, schema = dataset.scoring_sets["test"].first(_EPISODES), dataset.schema
    rows = np.concatenate([side.x for side in test.episodes], axis=1)
    stored, places = dataset.stored[rows.ravel()], np.arange(rows.size).reshape(rows.shape)
    halves = np.split(places, [test.episodes.support.x.shape[1]], 1)
    episodes = Episodes._make(
        side._replace(x=x) for side, x in zip(test.episodes, halves, strict=True)
    )

    def loss(table: np.ndarray) -> float:
        return _losses(scoring.predicted(predictor, dataset, episodes, table), test, dataset).mean()

    # The importance is how much the loss grows when a column comes from other tasks.
    donors, base_loss, growth = _donors(test, places), loss(stored), {}
    for name in _columns_to_measure(dataset, rows.ravel()):
        columns, swapped = schema.stored_places(name), stored.copy()
        swapped[:, columns] = stored[donors][:, columns]
        growth[name] = float(loss(swapped) / (base_loss or math.inf) - 1)
    ranked = dict(sorted(growth.items(), key=lambda item: -item[1]))
    effects = {
        name: _effect(predictor, dataset, name)
        for name in list(ranked)[:_PLOTTED_COLUMNS]
        if ranked[name] > 0
    }
    return {
        "importance": ranked,
        "effects": {name: effect for name, effect in effects.items() if effect},
    }


def _effect(predictor: Predictor, dataset: Dataset, name: str) -> dict[str, Any] | None:
    """Returns a column's partial dependence: the mean prediction with all queries set to a value.

    It is None for a column that is no time, number or category, and for more than two unordered
    classes.
    """
    schema, target = dataset.schema, dataset.tasks.targets[0]
    places = schema.stored_places(name)
    columns: list[Any] = [*schema.times, *schema.numbers, *schema.categories]
    column = next((column for column in columns if column.name == name), None)
    if column is None or ((target.ways or 0) > 2 and not target.values):
        return None
    used = np.flatnonzero((dataset.tasks.owners >= 0) & ~np.isnan(dataset.stored[:, places[0]]))
    ranked = used[np.argsort(dataset.stored[used, places[0]], kind="stable")]
    picks = ranked[((np.arange(_EFFECT_POINTS) + 0.5) / _EFFECT_POINTS * len(ranked)).astype(int)]
    picks = picks[np.unique(dataset.stored[picks, places[0]], return_index=True)[1]]
    episodes, means = dataset.scoring_sets["test"].first(_EFFECT_EPISODES).episodes, []
    support, query = (dataset.stored[side.x.ravel()] for side in episodes)
    numbers = np.arange(len(support) + len(query))
    halves = (
        part.reshape(side.x.shape)
        for part, side in zip(np.split(numbers, [len(support)]), episodes, strict=True)
    )
    episodes = Episodes._make(side._replace(x=x) for side, x in zip(episodes, halves, strict=True))
    for pick in picks:
        query[:, places] = dataset.stored[pick, places]
        mean = scoring.predicted(
            predictor, dataset, episodes, np.concatenate([support, query])
        ).mean()
        mean = (
            mean @ (target.values or [0, 1])
            if target.ways
            else mean[:, :: len(dataset.tasks.targets)]
        )
        means.append(float(mean[episodes.query.mask].mean()))
    return {"values": column.shown(dataset.stored[picks, places[0]]), "predictions": means}


def _losses(distribution: Distribution, scoring_set: ScoringSet, dataset: Dataset) -> np.ndarray:
    """Returns the loss that the report's table shows: the squared error, or the log loss."""
    if isinstance(distribution, Predictive):
        return scoring.metric_scores(distribution, scoring_set, dataset.tasks.targets)
    return scoring.losses(distribution, scoring_set)


def _donors(scoring_set: ScoringSet, places: np.ndarray) -> np.ndarray:
    """Picks for each row a donor: a real row of the previous episode, from the same half of it."""
    shots, others = scoring_set.episodes.support.x.shape[1], np.roll(places, 1, axis=0)
    real = np.roll(scoring_set.episodes.query.mask.sum(1, keepdims=True), 1, axis=0)
    queries = np.take_along_axis(others, shots + np.arange(places.shape[1] - shots) % real, 1)
    return np.hstack(
        [np.random.default_rng(0).permuted(others[:, :shots], axis=1), queries]
    ).ravel()


def _columns_to_measure(dataset: Dataset, rows: np.ndarray) -> list[str]:
    """Returns all columns, or of very many those that are most correlated with the labels."""
    schema, tasks = dataset.schema, dataset.tasks
    if len(schema.places) <= _MOST_COLUMNS:
        return list(schema.places)
    x = np.nan_to_num(schema.decode(dataset.stored[rows]))
    y = np.nan_to_num(dense_labels(tasks.answers.y[rows], tasks.ways))
    strength = np.square((x - x.mean(0)).T @ y).sum(1) / (x.var(0) + 1e-12)
    return sorted(schema.places, key=lambda name: -strength[schema.places[name]].max())[
        :_MOST_COLUMNS
    ]
