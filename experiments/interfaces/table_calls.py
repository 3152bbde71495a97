"""Pairs the calls on users' tables, other than `fit`, with scikit-learn or LightGBM."""

import functools
import tempfile
import warnings
from typing import Any

import lightgbm
import pandas as pd
from sklearn import compose, inspection, pipeline, preprocessing

from experiments.datasets.planted import ROWS, planted
from experiments.interfaces.library_calls import Pair
from metadeconf import auto
from metadeconf.auto.dataset.loading import load_dataset, open_data
from metadeconf.auto.dataset.settings import Settings

# These sizes are round numbers, chosen by judgement.
_KNOWN_TASKS = 100  # The number of tasks that the models are fitted on.
_SHOTS = 10  # The number of support rows in each task.
_NEW_TASKS = {"small": 1, "large": 500}  # The number of tasks that one call predicts.
_LOADED_TASKS = {"small": 40, "large": 10_000}  # The number of tasks in the CSV file.


def _table(tasks: int, seed: int) -> pd.DataFrame:
    """Generates a table of tasks with eleven numeric inputs and one categorical input."""
    table = planted("linear", "code", tasks, seed=seed).round(5)
    return table.assign(
        kind=[f"kind {row % 7}" for row in table.index], task=table.task.astype(str)
    )


def _encoder() -> Any:
    """Returns a scikit-learn transformer that one-hot encodes text and standardises numbers."""
    names = compose.make_column_selector(dtype_exclude="number")
    one_hot = preprocessing.OneHotEncoder(sparse_output=False, handle_unknown="ignore")
    return compose.make_column_transformer(
        (one_hot, names), remainder=preprocessing.StandardScaler()
    )


@functools.cache
def _models() -> tuple[Any, Any]:
    """Fits `FewShotRegressor`, and a LightGBM pipeline that ignores the support set."""
    warnings.simplefilter("ignore")
    known = _table(_KNOWN_TASKS, 0)
    regressor = auto.FewShotRegressor(_SHOTS).fit(_inputs(known), known.y, known.task)
    trees = pipeline.make_pipeline(_encoder(), lightgbm.LGBMRegressor(verbosity=-1))
    return regressor, trees.fit(_inputs(known), known.y)


def _fitted(size: str) -> tuple[Any, Any, pd.DataFrame, pd.DataFrame]:
    """Returns both fitted models, then the support rows and the query rows of new tasks."""
    new = _table(_NEW_TASKS[size], 1)
    new, is_support = new.assign(task="new " + new.task), new.index % ROWS < _SHOTS
    return *_models(), new[is_support], new[~is_support]


def _inputs(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns the input columns, without the task and the label."""
    return rows.drop(columns=["task", "y"])


def estimator(size: str) -> Pair:
    """Pairs `FewShotRegressor.predict` with the LightGBM pipeline's `predict`."""
    regressor, trees, support, query = _fitted(size)
    x, labelled = _inputs(query), (_inputs(support), support.y, support.task)
    return lambda: regressor.predict(x, query.task, labelled), lambda: trees.predict(x)


def explain(size: str) -> Pair:
    """Pairs `predict(explain=True)` with the permutation importance of the LightGBM pipeline.

    Both take two predictions for each column.
    """
    regressor, trees, support, query = _fitted(size)
    names = {"task": "<groups>", "y": "<y>"}
    tables = {"support": support.rename(columns=names), "query": query.rename(columns=names)}
    return (
        lambda: regressor.results_.predict(**tables, explain=True),
        lambda: inspection.permutation_importance(trees, _inputs(query), query.y, n_repeats=2),
    )


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    """Returns a temporary folder, which the cache keeps alive until the process ends."""
    return tempfile.TemporaryDirectory()


def load_a_table(size: str) -> Pair:
    """Pairs loading a CSV file as a dataset with `pd.read_csv` and scikit-learn's encoding."""
    file, settings = f"{_folder().name}/{size}.csv", Settings(task="task", target="y")
    _table(_LOADED_TASKS[size], 0).to_csv(file, index=False)
    return (
        lambda: load_dataset(open_data(file, settings), settings),
        lambda: _encoder().fit_transform(_inputs(pd.read_csv(file))),
    )
