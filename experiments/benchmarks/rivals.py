"""What people use on grouped tables today. GPBoost and the mixed model need the `peers` extra.

Each rival learns from the known tasks and from the new tasks' support rows, and returns a number
for each query row. Two classes are regressed on 0 and 1.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import pandas as pd
from scipy import linalg

from experiments.datasets.grouped_tables import GroupedTable

_HELD_OUT_SHARE = 0.25
_DEPTHS, _RATES, _ROUNDS = (2, 5), (0.05, 0.3), (50, 300)


class TableRows(NamedTuple):
    """Standardised inputs and labels, each row's task as a number, and its standardised order."""

    x: np.ndarray
    y: np.ndarray
    tasks: np.ndarray
    order: np.ndarray | None

    def at(self, places: np.ndarray) -> "TableRows":
        return TableRows._make(None if part is None else part[places] for part in self)


# Maps training rows, query rows, a depth and a rate to the predictions after each of `_ROUNDS`.
Booster = Callable[[TableRows, TableRows, int, float], list[np.ndarray]]


def support_mean(table: GroupedTable) -> np.ndarray:
    return _of_support(table, table.support, "mean")


def last_value(table: GroupedTable) -> np.ndarray | None:
    if table.order is None:
        return None
    return _of_support(table, table.support.sort_values(table.order), "last")


def mixed_model(table: GroupedTable) -> np.ndarray:
    """A linear model with a random intercept, and a random slope on the order."""
    known, asked, in_units = _encoded(table)
    design, new = (np.column_stack([np.ones(len(rows.x)), rows.x]) for rows in (known, asked))
    independent = linalg.orth(design.T)
    model = _random_effects(known)
    model.fit(y=known.y, X=design @ independent)
    return in_units(model.predict(X_pred=new @ independent, **_new_groups(asked))["mu"])


def gpboost_trees(table: GroupedTable) -> np.ndarray:
    """Boosted trees with the mixed model's random effects."""
    import gpboost

    def boost(known: TableRows, asked: TableRows, depth: int, rate: float) -> list[np.ndarray]:
        def after(rounds: int) -> np.ndarray:
            data, effects = gpboost.Dataset(known.x, known.y), _random_effects(known)
            trees = gpboost.train(_options(depth, rate), data, rounds, gp_model=effects)
            return trees.predict(asked.x, **_new_groups(asked))["response_mean"]

        return list(map(after, _ROUNDS))

    return _tuned(table, boost)


def lightgbm_trees(table: GroupedTable) -> np.ndarray:
    """Boosted trees that take the task as a category."""

    def boost(known: TableRows, asked: TableRows, depth: int, rate: float) -> list[np.ndarray]:
        x, new = (np.column_stack([rows.tasks, rows.x]) for rows in (known, asked))
        data = lightgbm.Dataset(x, known.y, categorical_feature=[0])
        trees = lightgbm.train(_options(depth, rate), data, max(_ROUNDS))
        return [np.asarray(trees.predict(new, num_iteration=rounds)) for rounds in _ROUNDS]

    return _tuned(table, boost)


RIVALS: dict[str, Callable[[GroupedTable], np.ndarray | None]] = {
    "support mean": support_mean,
    "last value": last_value,
    "mixed model": mixed_model,
    "GPBoost": gpboost_trees,
    "LightGBM": lightgbm_trees,
}


def _of_support(table: GroupedTable, rows: pd.DataFrame, statistic: str) -> np.ndarray:
    by_task = pd.Series(table.labels(rows)).groupby(rows[table.task].to_numpy()).agg(statistic)
    return by_task[table.query[table.task]].to_numpy()


def _encoded(
    table: GroupedTable,
) -> tuple[TableRows, TableRows, Callable[[np.ndarray], np.ndarray]]:
    """The labelled rows, the query rows, and a function that undoes the labels' scaling."""
    rows = pd.concat([table.train, table.support, table.query])
    labelled = np.arange(len(rows)) < len(rows) - len(table.query)
    x = pd.get_dummies(rows.drop(columns=[table.task, table.target])).astype(float)
    x = (x - x[labelled].mean()) / x[labelled].std().replace(0, 1)
    y = np.where(labelled, table.labels(rows), np.nan)
    center, spread = np.nanmean(y), np.nanstd(y)
    order = None if table.order is None else x[table.order].to_numpy()
    whole = TableRows(x.to_numpy(), (y - center) / spread, pd.factorize(rows[table.task])[0], order)
    return whole.at(labelled), whole.at(~labelled), lambda scaled: center + spread * scaled


def _tuned(table: GroupedTable, boost: Booster) -> np.ndarray:
    """Chooses on known tasks that are held out as the new ones are: all but their support rows."""
    known, asked, in_units = _encoded(table)
    random = np.random.default_rng(0)
    lottery = random.random(len(known.y)) if known.order is None else known.order
    ranks = pd.Series(lottery).groupby(known.tasks).rank(method="first").to_numpy()
    chosen = random.random(known.tasks.max() + 1) < _HELD_OUT_SHARE
    held_out = chosen[known.tasks] & (ranks > table.shots)
    training, validation = known.at(~held_out), known.at(held_out)
    errors = {}
    for depth, rate in itertools.product(_DEPTHS, _RATES):
        for place, predicted in enumerate(boost(training, validation, depth, rate)):
            squares = pd.Series(np.square(predicted - validation.y))
            errors[depth, rate, place] = squares.groupby(validation.tasks).mean().mean()
    depth, rate, place = min(errors, key=errors.__getitem__)
    return in_units(boost(known, asked, depth, rate)[place])


def _options(depth: int, rate: float) -> dict[str, Any]:
    return {"max_depth": depth, "learning_rate": rate, "verbose": -1}


def _random_effects(rows: TableRows) -> Any:
    import gpboost

    slope = {"group_rand_coef_data": rows.order, "ind_effect_group_rand_coef": [1]}
    options = {} if rows.order is None else slope
    return gpboost.GPModel(group_data=rows.tasks, matrix_inversion_method="cholesky", **options)


def _new_groups(rows: TableRows) -> dict[str, Any]:
    return {"group_data_pred": rows.tasks, "group_rand_coef_data_pred": rows.order}
