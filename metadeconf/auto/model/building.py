"""Builds the model that is stored and served, from the chosen methods and the training rows."""

from typing import Any

import numpy as np

from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.auto.model.extrapolation import Extrapolation
from metadeconf.auto.model.fitted_model import FittedModel
from metadeconf.auto.predictors.base import Predictor
from metadeconf.auto.predictors.cures import of_groupings
from metadeconf.auto.predictors.level_effects import effect_variances
from metadeconf.auto.predictors.preparation import Inputs
from metadeconf.auto.predictors.unseen import Imputed, InPeriod, Period, Spread
from metadeconf.auto.selection.search import Choice
from metadeconf.base.codec import replace_all

# These three values are rules of thumb. An empty cell is imputed with this many quantiles.
_DRAWS = 16
# With this share of a column's training cells empty, a model has learned what an empty one means.
_OFTEN_EMPTY = 0.05
# The quantiles come from at most this many rows.
_SAMPLED_ROWS = 5000


def fitted_model(
    dataset: Dataset, choice: Choice, fallback: Predictor | None, gives_intervals: bool
) -> FittedModel:
    """Builds the model from methods that were trained on all tasks.

    Each predictor is wrapped so that it copes with empty cells and with dates of another period.
    """
    tasks, spreads, periods = dataset.tasks, _spreads(dataset), _periods(dataset)
    numeric, reads_table = not tasks.ways, not dataset.schema.reads_images

    def for_any_inputs(predictor: Predictor) -> Predictor:
        dated = InPeriod(predictor, periods) if periods and dataset.task_column else predictor
        return Imputed(dated, spreads) if spreads else dated

    model = FittedModel(
        dataset.schema,
        tasks.targets,
        dataset.columns,
        tasks.shots,
        for_any_inputs(choice.predictor),
        gives_intervals and numeric,
        choice.parts[0].method.likelihood if numeric else None,
        fallback and for_any_inputs(fallback),
        choice.guard,
        _extrapolation(dataset, choice) if numeric else None,
        tasks.usual_weight,
        _usual_inputs(dataset) if reads_table else None,
    )
    return replace_all(model, Inputs, Inputs.for_new_tasks)


def _usual_inputs(dataset: Dataset) -> np.ndarray:
    """Returns the mean inputs of a sample of episodes, which are the baseline of `explain`."""
    batch = next(dataset.batches(dataset.fold_scoring_sets[0].episodes))
    batches = dataset.batches(dataset.scoring_sets["train"].first(256).episodes)
    width = dataset.schema.row_shape[0]
    inputs = [rows.x[rows.mask][:, :width] for episodes in (batch, *batches) for rows in episodes]
    return np.concatenate(inputs).mean(0)


def _extrapolation(dataset: Dataset, choice: Choice) -> Extrapolation:
    """Records the training range of the numbers in use, and of each time since a task's origin."""
    schema, tasks, unused = dataset.schema, dataset.tasks, choice.unused(dataset)
    # A column that has a logarithm is measured by that.
    inputs = [
        schema.places[column.name][bool(column.logarithm)]
        for column in schema.numbers
        if column.name not in unused and not column.grouping
    ]
    numbers = dataset.stored[tasks.owners >= 0][:, inputs] if inputs else np.zeros((1, 0))
    times = [schema.places[column.name][1] for column in schema.times if column.name not in unused]
    spans = [np.zeros((1, len(times)))]
    if times:
        seen = ScoringSet.joined(list(dataset.scoring_sets.values())).episodes
        spans += [rows.x[rows.mask][:, times] for batch in dataset.batches(seen) for rows in batch]
    lowest, highest = (
        [*end(numbers, axis=0).tolist(), *end(np.concatenate(spans), axis=0).tolist()]
        for end in (np.min, np.max)
    )
    codes = [schema.row_shape[0] + place for place in range(len(dataset.pairs))]
    variances = _level_variances(dataset, choice)
    return Extrapolation([*inputs, *times], lowest, highest, len(times), codes, variances)


def _level_variances(dataset: Dataset, choice: Choice) -> np.ndarray:
    """Returns the variance `[groupings, targets]` to add for a level that training never saw.

    It is the variance of the levels' effects, less what is already allowed for: a task prior models
    unseen levels itself, and other methods were calibrated with the usual share of them.
    """
    tasks, likelihood = dataset.tasks, choice.parts[0].method.likelihood
    variances = of_groupings(effect_variances, dataset, np.ones(len(tasks.names), bool), likelihood)
    known = [(pairs.levels[pairs.of_rows] > 0).mean() for pairs in dataset.pairs]
    others = choice.weights[-1] @ [not part.method.is_prior for part in choice.parts]
    return others * np.c_[known] * np.reshape(variances, (-1, len(tasks.targets)))


def _spreads(dataset: Dataset) -> list[Spread]:
    """Summarises each column of numbers or categories by quantiles, for imputing empty cells."""
    schema, random = dataset.schema, np.random.default_rng(0)
    if not (schema.numbers or schema.categories):
        return []
    rows = random.permutation(np.flatnonzero(dataset.tasks.owners >= 0))[:_SAMPLED_ROWS]
    x, shares, spreads = schema.decode(dataset.stored[rows]), dataset.identity.input_shares, []
    columns: list[Any] = [*schema.numbers, *schema.categories]
    for column in columns:
        places, one_hot = schema.places[column.name], column in schema.categories
        values = x[:, places]
        filled = values.any(1) if one_hot else values[:, -1] * getattr(column, "has_gaps", 0) == 0
        values = values[filled] if filled.any() else values
        ranked = values[np.argsort(values.argmax(1) if one_hot else values[:, 0], kind="stable")]
        draws = random.permutation(
            ranked[((np.arange(_DRAWS) + 0.5) / _DRAWS * len(values)).astype(int)]
        )
        # A grouping's unknown level has an effect and a variance of its own.
        learned = bool(filled.mean() < 1 - _OFTEN_EMPTY or (one_hot and column.grouping))
        share = float(np.take(shares, places).mean()) if shares else 0.0
        spreads.append(Spread(column.name, places.start, draws, share, one_hot, learned))
    return spreads


def _periods(dataset: Dataset) -> list[Period]:
    """Returns the range of each time column in training."""
    schema, periods = dataset.schema, []
    for column, place in zip(schema.times, schema.absolute_times, strict=True):
        times = dataset.stored[dataset.tasks.owners >= 0, place]
        ends = float(np.nanmin(times)), float(np.nanmax(times))
        periods.append(Period(place, *ends, column.origin, column.within))
    return periods
