"""Packs new tasks of any size into episodes, and measures their query rows."""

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

_MOST_QUERIES, _MOST_PAIRS = 256, 24_000_000

Columns = dict[str, np.ndarray]


class Batch(NamedTuple):
    """Holds some tasks, and what is predicted for them.

    Attributes:
        rows, inputs: The episodes, as row numbers and as inputs.
        mean: The predicted means `[tasks, rows, targets]`, or probabilities of the classes.
        made: The whole distribution. Beyond the training range it is wider, around the same median.
    """

    rows: Episodes
    inputs: Episodes
    predictor: Predictor
    mean: np.ndarray
    distribution: Distribution


class Task(NamedTuple):
    """Holds a task's number, what predicts it, its support rows in order, and its query rows."""

    number: int
    predictor: Predictor
    support: np.ndarray
    query: np.ndarray


@dataclasses.dataclass(frozen=True)
class NewTasks:
    """Holds the rows of a query, and after them those of a support set.

    Attributes:
        stored, answers: Each row's inputs and labels.
        tasks: Each row's task, or -1 if it is not used.
        queries: The number of query rows.
    """

    model: FittedModel
    stored: np.ndarray
    answers: Answers
    tasks: np.ndarray
    queries: int

    @functools.cached_property
    def out_of_range(self) -> np.ndarray:
        """Marks the support rows whose label lies outside the likelihood's range."""
        y, likelihood = self.answers.y, self.model.likelihood
        if not (likelihood and self.model.fallback):
            return np.zeros(len(y), bool)
        outside = (~np.isnan(y) & ~likelihood.allows(y)).any(1)
        return outside & (self.tasks >= 0) & (np.arange(len(y)) >= self.queries)

    @property
    def stored_at_likeliest_times(self) -> np.ndarray:
        return self._with_guessed_times[0][0]

    def only_queries(self, rows: np.ndarray) -> "NewTasks":
        """Returns the same tasks, in which no other query row is used."""
        tasks = np.r_[np.full(self.queries, -1), self.tasks[self.queries :]]
        tasks[rows] = self.tasks[rows]
        return dataclasses.replace(self, tasks=tasks)

    def by_task(self) -> Iterator[Task]:
        """Yields the tasks that have queries."""
        model, order = self.model, self._with_guessed_times[1]
        queries = rows_by_task(self.tasks[: self.queries])
        require(queries, "No query row can be read; check the SMILES.")
        supports = rows_by_task(np.where(np.arange(len(order)) < self.queries, -1, self.tasks))
        strays = set(self.tasks[self.out_of_range].tolist())
        for task, rows in queries.items():
            known = supports.get(task, np.zeros(0, int))
            predictor = model.fallback if task in strays and model.fallback else model.predictor
            yield Task(task, predictor, known[np.argsort(order[known], kind="stable")], rows)

    def collect(self, measure: Callable[[Batch], tuple[Columns, Columns]]) -> Columns:
        """Returns each measure by row, or NaN for a row that is not used.

        `measure` gives arrays `[tasks, rows, ...]` for the support rows, and for the queries.
        """
        model, tables = self.model, self._with_guessed_times[0]
        pieces = [
            (predictor, rows)
            for predictor, episodes in self._packed()
            for rows in in_pieces(episodes, math.prod(model.schema.row_shape))
        ]
        measures = on_all_cores(lambda piece: measure(self._predict_batch(tables, *piece)), pieces)
        results: Columns = {}
        for (_, episodes), halves in zip(pieces, measures, strict=True):
            for rows, columns in zip(episodes, halves, strict=True):
                for name, values in columns.items():
                    empty = (len(self.tasks), *values.shape[2:])
                    column = results[name] if name in results else np.full(empty, np.nan)
                    column[rows.x[rows.mask]], results[name] = values[rows.mask], column
        return results

    def _predict_batch(
        self, tables: list[np.ndarray], predictor: Predictor, rows: Episodes
    ) -> Batch:
        """Where a query's time is unknown, its distribution averages over the times it could be."""
        model = self.model
        inputs = [model.schema.inputs(stored, rows) for stored in tables]
        parts = list(map(predictor.predict, inputs))
        made = parts[0].pooled(parts)
        if predictor is model.fallback and not (rows.support.y[rows.support.mask] < 0).any():
            made = _not_negative(made, model)
        mean = made.mean().reshape(*rows.query.x.shape, -1)
        if model.extrapolation and isinstance(made, Predictive):
            made = model.extrapolation.widened(made, inputs[0])
        return Batch(rows, inputs[0], predictor, mean, made)

    @functools.cached_property
    def _with_guessed_times(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Returns the stored rows under each guess, the nearest first, and each row's order."""
        schema, tables, order = self.model.schema, [self.stored], np.zeros(len(self.tasks))
        query, support = slice(self.queries), slice(self.queries, None)
        for column, place in zip(schema.times, schema.absolute_times, strict=True):
            times, tasks = self.stored[:, place], self.tasks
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
        """Yields the tasks in groups of about one size, so that none waits for a larger one."""
        model = self.model
        groups: dict[tuple[Any, ...], list[Task]] = defaultdict(list)
        for task in self.by_task():
            rows, length = task.query, _MOST_QUERIES
            size = next_power_of_two(max(len(task.support), model.shots))
            if many := len(task.support) > MANY_SUPPORT_ROWS:
                # Each piece of a task's queries adapts anew, which a large support set makes slow.
                length = max(_MOST_PAIRS // (size * len(model.targets) ** 2), 1)
            is_stray = task.predictor is not model.predictor
            is_negative = is_stray and bool((self.answers.y[task.support] < 0).any())
            key = is_stray, is_negative, many, size, next_power_of_two(min(len(rows), length))
            starts = range(0, len(rows), length)
            groups[key] += [task._replace(query=rows[at : at + length]) for at in starts]
        for pieces in groups.values():
            _, predictors, *halves = zip(*pieces, strict=True)
            padded = (self.answers.padded(sets, max(1, *map(len, sets))) for sets in halves)
            yield predictors[0], Episodes._make(padded)


def _not_negative(made: Distribution, model: FittedModel) -> Distribution:
    """Ends the fallback's distribution at 0, if no label of its kind or its task is below."""
    assert isinstance(made, Predictive) and model.likelihood
    parts = [
        Positive(1.0, 0.0, center=own.center, spread=own.spread) if kind.lowest >= 0 else own
        for own, kind in zip(parts_of(made.likelihood), parts_of(model.likelihood), strict=True)
    ]
    return dataclasses.replace(made, likelihood=combined(parts))
