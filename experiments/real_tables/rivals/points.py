"""The rivals for tables that state no kind of label, and are scored by squared error alone.

Each rival learns from the known tasks and from the new tasks' support rows, and returns a number
for each query row. Two classes are regressed on 0 and 1.
"""

import itertools
from collections.abc import Callable

import lightgbm
import numpy as np
import pandas as pd

from experiments.datasets.grouped_tables import GroupedTable
from experiments.real_tables.rivals.encoding import TableRows, encoded
from experiments.real_tables.rivals.random_effects import boosted, linear, tree_options

# The boosters are tuned on this share of the tasks, over this small grid of depths, learning rates
# and rounds. All are rules of thumb.
_HELD_OUT_SHARE = 0.25
_DEPTHS, _RATES, _ROUNDS = (2, 5), (0.05, 0.3), (50, 300)

# Maps training rows, query rows, a depth and a rate to the predictions after each of `_ROUNDS`.
Booster = Callable[[TableRows, TableRows, int, float], list[np.ndarray]]


def support_mean(table: GroupedTable) -> np.ndarray:
    """Predicts the mean of the task's support labels."""
    return _support_statistic(table, table.support, "mean")


def last_value(table: GroupedTable) -> np.ndarray | None:
    """Predicts the task's latest support label, or returns None if the rows have no order."""
    if table.order is None:
        return None
    return _support_statistic(table, table.support.sort_values(table.order), "last")


def mixed_model(table: GroupedTable) -> np.ndarray:
    """A linear model with a random intercept, and a random slope on the order."""
    known, asked = encoded(table)
    known, center, spread = known.standardised()
    return center + spread * linear(known, asked).mean


def gpboost_trees(table: GroupedTable) -> np.ndarray:
    """Boosted trees with the mixed model's random effects."""

    def boost(known: TableRows, asked: TableRows, depth: int, rate: float) -> list[np.ndarray]:
        return [boosted(known, asked, depth, rate, rounds).mean for rounds in _ROUNDS]

    return _tuned(table, boost)


def lightgbm_trees(table: GroupedTable) -> np.ndarray:
    """Boosted trees that take the task as a category."""

    def boost(known: TableRows, asked: TableRows, depth: int, rate: float) -> list[np.ndarray]:
        x, new = (np.column_stack([rows.tasks, rows.x]) for rows in (known, asked))
        data = lightgbm.Dataset(x, known.y, categorical_feature=[0])
        trees = lightgbm.train(tree_options(depth, rate), data, max(_ROUNDS))
        return [np.asarray(trees.predict(new, num_iteration=rounds)) for rounds in _ROUNDS]

    return _tuned(table, boost)


POINT_RIVALS: dict[str, Callable[[GroupedTable], np.ndarray | None]] = {
    "support mean": support_mean,
    "last value": last_value,
    "mixed model": mixed_model,
    "GPBoost": gpboost_trees,
    "LightGBM": lightgbm_trees,
}


def _support_statistic(table: GroupedTable, rows: pd.DataFrame, statistic: str) -> np.ndarray:
    """Returns for each query row a pandas `statistic` of its task's labels in `rows`."""
    by_task = pd.Series(table.labels(rows)).groupby(rows[table.task].to_numpy()).agg(statistic)
    return by_task[table.query[table.task]].to_numpy()


def _tuned(table: GroupedTable, boost: Booster) -> np.ndarray:
    """Predicts with the depth, rate and rounds that do best on held-out known tasks.

    Like the new tasks, the held-out ones keep only their support rows for training.
    """
    known, asked = encoded(table)
    known, center, spread = known.standardised()
    random = np.random.default_rng(0)
    sort_keys = random.random(len(known.y)) if known.order is None else known.order
    ranks = pd.Series(sort_keys).groupby(known.tasks).rank(method="first").to_numpy()
    chosen = random.random(known.tasks.max() + 1) < _HELD_OUT_SHARE
    held_out = chosen[known.tasks] & (ranks > table.shots)
    training, validation = known.at(~held_out), known.at(held_out)
    errors = {}
    for depth, rate in itertools.product(_DEPTHS, _RATES):
        for place, predicted in enumerate(boost(training, validation, depth, rate)):
            squares = pd.Series(np.square(predicted - validation.y))
            errors[depth, rate, place] = squares.groupby(validation.tasks).mean().mean()
    depth, rate, place = min(errors, key=errors.__getitem__)
    return center + spread * boost(known, asked, depth, rate)[place]
