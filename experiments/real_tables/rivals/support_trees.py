"""LightGBM on a row's inputs and on summaries of its task's support rows."""

from typing import Any

import lightgbm
import numpy as np
import pandas as pd

from experiments.datasets.grouped_tables import END_LEVELS, Forecast, GroupedTable
from experiments.real_tables.rivals.encoding import all_rows, numeric_inputs
from experiments.real_tables.rivals.random_effects import tree_options

_LOSSES = {"number": "l2", "count": "poisson", "positive": "gamma", "nonnegative": "tweedie"}
_SUMMARIES = ["mean", "median", "std", "min", "max", "last"]
_MEAN = "support_mean"
_RATE = 0.1  # This is LightGBM's default learning rate.


def forecast(
    table: GroupedTable, depth: int, rounds: int, leaf_rows: int, categories: bool, relative: bool
) -> Forecast:
    """Trains a model of the mean, and one of each end, on the known tasks' later rows.

    Args:
        leaf_rows: The fewest rows in a leaf.
        categories: Whether the trees see the categories and groupings, which they can overfit.
        relative: Whether the trees predict a change from the support labels' mean.
    """
    x, y, new = examples(table)
    scaled = np.log1p if table.never_negative else np.asarray
    start, new_start = (scaled(rows[_MEAN]) if relative else 0 for rows in (x, new))
    if not categories and len(numbers := x.select_dtypes("number").columns):
        x, new = x[numbers], new[numbers]

    def predict(data: lightgbm.Dataset, **loss: Any) -> np.ndarray:
        options = tree_options(depth, _RATE) | {"min_data_in_leaf": leaf_rows} | loss
        trees = lightgbm.train(options, data, rounds)
        return new_start + np.asarray(trees.predict(new, raw_score=True))

    data = lightgbm.Dataset(x, y, init_score=start if relative else None)
    mean = predict(data, objective=_LOSSES[str(table.kind)])
    data = lightgbm.Dataset(x, scaled(y) - start)
    ends = np.sort([predict(data, objective="quantile", alpha=end) for end in END_LEVELS], axis=0)
    if table.never_negative:
        return Forecast(np.exp(mean), *np.expm1(np.maximum(ends, 0)))
    return Forecast(mean, *ends)


def examples(table: GroupedTable) -> tuple[pd.DataFrame, np.ndarray, pd.DataFrame]:
    """The features and labels of the known tasks' later rows, and the query rows' features.

    The features are a row's inputs, their distances from the support rows' mean, and summaries of
    the support labels.
    """
    rows = all_rows(table)
    tasks = rows[table.task]
    early = table.early_rows(np.random.default_rng(0)).to_numpy()
    in_support = np.r_[early, np.ones(len(table.support), bool), np.zeros(len(table.query), bool)]
    x = rows.drop(columns=[table.task, table.target])
    numbers = [*numeric_inputs(table), *([table.order] if table.order else [])]
    x = x.astype({name: "category" for name in x if name not in numbers})
    summaries = None
    if table.shots:
        support = rows[in_support]
        by_task = (support.sort_values(table.order) if table.order else support).groupby(table.task)
        x = pd.concat([x, x[numbers] - by_task[numbers].mean().reindex(tasks).to_numpy()], axis=1)
        by_row = by_task[table.target].agg(_SUMMARIES).reindex(tasks).set_axis(rows.index)
        summaries = by_row.add_prefix("support_")
    # LightGBM refuses punctuation in a column's name, so the inputs' columns are numbered.
    x = pd.concat(
        [x.set_axis([f"x{place}" for place in range(x.shape[1])], axis=1), summaries], axis=1
    )
    later = np.flatnonzero(~early)
    return x.iloc[later], rows[table.target].to_numpy()[later], x.tail(len(table.query))
