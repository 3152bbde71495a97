"""Runs a fitted model on new tasks of any size, by packing their rows into padded episodes.

`NewTasks.collect` is the entry point. It groups tasks of similar size into batches, predicts each
batch, and puts the results back in the order of the table's rows.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from metadeconf.auto.dataset.batches import in_pieces, next_power_of_two, on_all_cores, rows_by_task
from metadeconf.auto.dataset.episodes import Answers, Episodes
from metadeconf.auto.model.fitted_model import FittedModel
from metadeconf.auto.predictors.base import Predictor
from metadeconf.auto.predictors.ensembles import MANY_SUPPORT_ROWS
from metadeconf.base.errors import require
from metadeconf.gp.distributions import Distribution, Predictive
from metadeconf.gp.likelihoods import Positive
from metadeconf.gp.likelihoods.several import combined, parts_of

# Two rules of thumb bound an episode's memory: its query rows, or with a large support set its
# pairs of a support label and a query label.
_MOST_QUERIES, _MOST_PAIRS = 256, 24_000_000

# Arrays by the name of their column.
Columns = dict[str, np.ndarray]


class Batch(NamedTuple):
    """Holds a batch of episodes, and the prediction for their query rows.

    Attributes:
        rows: The episodes, with row numbers in place of inputs.
        inputs: The same episodes, with the inputs that the predictor saw.
        predictor: The model's main predictor, or its fallback.
        mean: The predicted means `[tasks, rows, targets]`, or probabilities of the classes.
        distribution: The predictive distribution. Beyond the training range, its latent variances
            were increased after `mean` was taken.
    """

    rows: Episodes
    inputs: Episodes
    predictor: Predictor
    mean: np.ndarray
    distribution: Distribution


class Task(NamedTuple):
    """Holds a task's number and predictor, and the row numbers of its support set and queries.

    The support rows are in order of time, if the fit had an `order` column.
    """

    number: int
    predictor: Predictor
    support: np.ndarray
    query: np.ndarray


@dataclasses.dataclass(frozen=True)
class NewTasks:
    """Holds a request's rows as arrays: the query rows first, and then the support rows.

    Attributes:
        stored: Each row's inputs in compact form, which `Schema.inputs` expands.
        answers: Each row's labels, with any bounds and weights.
        owners: Each row's task number, or -1 if the row is not used.
        queries: The number of query rows.
    """

    model: FittedModel
    stored: np.ndarray
    answers: Answers
    owners: np.ndarray
    queries: int

    @functools.cached_property
    def out_of_range(self) -> np.ndarray:
        """Marks the support rows whose label lies outside the likelihood's range."""
        y, likelihood = self.answers.y, self.model.likelihood
        if not (likelihood and self.model.fallback):
            return np.zeros(len(y), bool)
        outside = (~np.isnan(y) & ~likelihood.allows(y)).any(1)
        return outside & (self.owners >= 0) & (np.arange(len(y)) >= self.queries)

    @property
    def stored_at_likeliest_times(self) -> np.ndarray:
        """Returns `stored`, with each missing time filled in by its first guess."""
        return self._with_guessed_times[0][0]

    def only_queries(self, rows: np.ndarray) -> "NewTasks":
        """Returns a copy in which all query rows but these are marked as unused."""
        owners = np.r_[np.full(self.queries, -1), self.owners[self.queries :]]
        owners[rows] = self.owners[rows]
        return dataclasses.replace(self, owners=owners)

    def by_task(self) -> Iterator[Task]:
        """Yields each task that has queries. One with an out-of-range label gets the fallback."""
        model, order = self.model, self._with_guessed_times[1]
        queries = rows_by_task(self.owners[: self.queries])
        require(queries, "No query row can be read; check the SMILES.")
        supports = rows_by_task(np.where(np.arange(len(order)) < self.queries, -1, self.owners))
        fallback_tasks = set(self.owners[self.out_of_range].tolist())
        for task, rows in queries.items():
            support = supports.get(task, np.zeros(0, int))
            predictor = (
                model.fallback if task in fallback_tasks and model.fallback else model.predictor
            )
            yield Task(task, predictor, support[np.argsort(order[support], kind="stable")], rows)

    def collect(self, columns_of: Callable[[Batch], tuple[Columns, Columns]]) -> Columns:
        """Predicts all tasks, and returns named columns with a value for each row of `stored`.

        `columns_of` turns a predicted batch into two dicts of arrays `[tasks, rows, ...]`, one for
        its support rows and one for its query rows. A row that gets no value has NaN.
        """
        model, tables = self.model, self._with_guessed_times[0]
        pieces = [
            (predictor, rows)
            for predictor, episodes in self._packed()
            for rows in in_pieces(episodes, math.prod(model.schema.row_shape))
        ]
        outputs = on_all_cores(
            lambda piece: columns_of(self._predict_batch(tables, *piece)), pieces
        )
        results: Columns = {}
        for (_, episodes), halves in zip(pieces, outputs, strict=True):
            for rows, columns in zip(episodes, halves, strict=True):
                for name, values in columns.items():
                    shape = (len(self.owners), *values.shape[2:])
                    column = results[name] if name in results else np.full(shape, np.nan)
                    column[rows.x[rows.mask]], results[name] = values[rows.mask], column
        return results

    def _predict_batch(
        self, tables: list[np.ndarray], predictor: Predictor, rows: Episodes
    ) -> Batch:
        """Calls the predictor on a batch of episodes, and widens the result for extrapolation.

        `tables` has a copy of `stored` for each guess at missing times. Their predictions are
        pooled.
        """
        model = self.model
        inputs = [model.schema.inputs(stored, rows) for stored in tables]
        parts = list(map(predictor.predict, inputs))
        distribution = parts[0].pooled(parts)
        if predictor is model.fallback and not (rows.support.y[rows.support.mask] < 0).any():
            distribution = _not_negative(distribution, model)
        mean = distribution.mean().reshape(*rows.query.x.shape, -1)
        if model.extrapolation and isinstance(distribution, Predictive):
            distribution = model.extrapolation.widened(distribution, inputs[0])
        return Batch(rows, inputs[0], predictor, mean, distribution)

    @functools.cached_property
    def _with_guessed_times(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Returns a copy of `stored` for each guess at missing times, and each row's sort key.

        The nearest guess comes first. If no time is missing, `stored` is the only table.
        """
        schema, tables, order = self.model.schema, [self.stored], np.zeros(len(self.owners))
        query, support = slice(self.queries), slice(self.queries, None)
        for column, place in zip(schema.times, schema.absolute_times, strict=True):
            times, tasks = self.stored[:, place], self.owners
            if np.isnan(times).any() and column.horizons:
                filled, guesses = column.guesses(
                    times[support], tasks[support], times[query], tasks[query]
                )
                count = max(len(tables), len(guesses))
                tables = [tables[at % len(tables)].copy() for at in range(count)]
                for at, stored in enumerate(tables):
                    stored[:, place] = np.r_[guesses[at % len(guesses)], filled]
            if column.orders:
                order = tables[0][:, place : place + 2].sum(1, dtype=float)
        return tables, order

    def _packed(self) -> Iterator[tuple[Predictor, Episodes]]:
        """Yields padded episodes with their predictor, grouped by size so that padding is small.

        A task with many query rows is split into several episodes with the same support set.
        """
        model = self.model
        groups: dict[tuple[Any, ...], list[Task]] = defaultdict(list)
        for task in self.by_task():
            rows, length = task.query, _MOST_QUERIES
            size = next_power_of_two(max(len(task.support), model.shots))
            if many := len(task.support) > MANY_SUPPORT_ROWS:
                # Each piece of a task's queries adapts anew, which a large support set makes slow.
                length = max(_MOST_PAIRS // (size * len(model.targets) ** 2), 1)
            is_fallback = task.predictor is not model.predictor
            is_negative = is_fallback and bool((self.answers.y[task.support] < 0).any())
            key = is_fallback, is_negative, many, size, next_power_of_two(min(len(rows), length))
            starts = range(0, len(rows), length)
            groups[key] += [task._replace(query=rows[at : at + length]) for at in starts]
        for pieces in groups.values():
            _, predictors, *halves = zip(*pieces, strict=True)
            padded = (self.answers.padded(sets, max(1, *map(len, sets))) for sets in halves)
            yield predictors[0], Episodes._make(padded)


def _not_negative(distribution: Distribution, model: FittedModel) -> Distribution:
    """Cuts off the fallback's distribution at 0, for targets whose likelihood is never negative."""
    assert isinstance(distribution, Predictive) and model.likelihood
    parts = [
        Positive(1.0, 0.0, center=part.center, spread=part.spread) if kind.lowest >= 0 else part
        for part, kind in zip(
            parts_of(distribution.likelihood), parts_of(model.likelihood), strict=True
        )
    ]
    return dataclasses.replace(distribution, likelihood=combined(parts))
