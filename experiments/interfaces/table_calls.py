"""The calls on users' tables other than `fit`, each beside scikit-learn or LightGBM."""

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

_KNOWN_TASKS, _SHOTS = 100, 10
_NEW_TASKS = {"small": 1, "large": 500}
_LOADED_TASKS = {"small": 40, "large": 10_000}


def _table(tasks: int, seed: int) -> pd.DataFrame:
    """Has eleven columns of numbers, and one of names."""
    table = planted("linear", "code", tasks, seed=seed).round(5)
    return table.assign(kind=[f"kind {at % 7}" for at in table.index], task=table.task.astype(str))


def _encoder() -> Any:
    names = compose.make_column_selector(dtype_exclude="number")
    one_hot = preprocessing.OneHotEncoder(sparse_output=False, handle_unknown="ignore")
    return compose.make_column_transformer(
        (one_hot, names), remainder=preprocessing.StandardScaler()
    )


@functools.cache
def _models() -> tuple[Any, Any]:
    """Returns our estimator, and a pipeline that reads no support set."""
    warnings.simplefilter("ignore")
    known = _table(_KNOWN_TASKS, 0)
    ours = auto.FewShotRegressor(_SHOTS).fit(_inputs(known), known.y, known.task)
    trees = pipeline.make_pipeline(_encoder(), lightgbm.LGBMRegressor(verbosity=-1))
    return ours, trees.fit(_inputs(known), known.y)


def _fitted(size: str) -> tuple[Any, Any, pd.DataFrame, pd.DataFrame]:
    """Returns those models, with the new tasks' support rows and queries."""
    new = _table(_NEW_TASKS[size], 1)
    new, early = new.assign(task="new " + new.task), new.index % ROWS < _SHOTS
    return *_models(), new[early], new[~early]


def _inputs(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.drop(columns=["task", "y"])


def estimator(size: str) -> Pair:
    ours, trees, support, query = _fitted(size)
    x, labelled = _inputs(query), (_inputs(support), support.y, support.task)
    return lambda: ours.predict(x, query.task, labelled), lambda: trees.predict(x)


def explain(size: str) -> Pair:
    """The peer also takes two predictions for each column, of its own trees."""
    ours, trees, support, query = _fitted(size)
    names = {"task": "<groups>", "y": "<y>"}
    tables = {"support": support.rename(columns=names), "query": query.rename(columns=names)}
    return (
        lambda: ours.results_.predict(**tables, explain=True),
        lambda: inspection.permutation_importance(trees, _inputs(query), query.y, n_repeats=2),
    )


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def load_a_table(size: str) -> Pair:
    file, settings = f"{_folder().name}/{size}.csv", Settings(task="task", target="y")
    _table(_LOADED_TASKS[size], 0).to_csv(file, index=False)
    return (
        lambda: load_dataset(open_data(file, settings), settings),
        lambda: _encoder().fit_transform(_inputs(pd.read_csv(file))),
    )
