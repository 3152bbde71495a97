"""Matches query rows with their support sets, and packs tasks of any size into episodes."""

import numpy as np
import pandas as pd

from metadeconf.auto.io.table import Table, listed
from metadeconf.auto.io.text import as_names
from metadeconf.auto.predictors.base import Prediction
from metadeconf.auto.selection.model import Model
from metadeconf.episodes import Episodes, Rows
from metadeconf.errors import require

_MOST_QUERIES = 256
# Support sets are padded to a power of this, since each size is compiled anew.
_SIZE_RATIO = 4


def match_tasks(
    column: str | None, known: Table, asked: Table
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Each support row's task and each query row's, as places among the names, which come last."""
    named = [table for table in (known, asked) if column and table.has(column)]
    texts = [as_names(table.cells(column or "")) for table in named]
    if len(named) < 2:
        names = texts[0].unique().tolist() if named else []
        other = asked if known in named else known
        require(
            len(names) <= 1,
            f"There are several tasks, {listed(names)}, and {other.name} has no column {column!r} "
            "to say which its rows belong to; add it.",
        )
        return np.zeros(len(known), int), np.zeros(len(asked), int), names or ["the new task"]
    codes, distinct = pd.factorize(pd.concat(texts))
    unnamed = (texts[0] == "").to_numpy(bool)
    known.count(known.cells(column or ""), unnamed, "with no task, not used")
    return np.where(unnamed, -1, codes[: len(known)]), codes[len(known) :], distinct.tolist()


def predict_rows(
    model: Model,
    support: np.ndarray,
    labels: np.ndarray,
    owners: np.ndarray,
    query: np.ndarray,
    askers: np.ndarray,
) -> Prediction:
    """One row for each of `query`, which is NaN where its task, in `askers`, is -1."""
    supports = _rows_by_task(owners)
    queries = _rows_by_task(askers)
    require(queries, "No query row can be read; check the SMILES.")
    length = min(max(map(len, queries.values())), _MOST_QUERIES)
    most = max(len(supports.get(task, ())) for task in queries)
    groups: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
    for task, rows in queries.items():
        known, size = supports.get(task, np.zeros(0, int)), max(most, 1)
        while size // _SIZE_RATIO >= max(len(known), 2 * model.shots):
            size //= _SIZE_RATIO
        pieces = np.split(rows, range(length, len(rows), length))
        groups.setdefault(size, []).extend((known, piece) for piece in pieces)

    stored = np.concatenate([query, support])
    # Query rows get labels of zero, which no predictor reads.
    all_labels = np.concatenate([np.zeros((len(query), *labels.shape[1:]), labels.dtype), labels])
    results: list[np.ndarray] = []
    for size, tasks in groups.items():
        episodes = Episodes(
            _padded([known + len(query) for known, _ in tasks], size, all_labels),
            _padded([piece for _, piece in tasks], length, all_labels),
        )
        made = [part for part in model.predict(stored, episodes) if part is not None]
        results = results or [np.full((len(query), part.shape[-1]), np.nan) for part in made]
        for result, part in zip(results, made, strict=True):
            result[episodes.query.x[episodes.query.mask]] = part[episodes.query.mask]
    return Prediction(*results)


def _rows_by_task(tasks: np.ndarray) -> dict[int, np.ndarray]:
    return {
        task: rows for task, rows in pd.Series(tasks).groupby(tasks).indices.items() if task >= 0
    }


def _padded(sets: list[np.ndarray], size: int, labels: np.ndarray) -> Rows:
    mask = np.arange(size) < np.array([len(rows) for rows in sets])[:, None]
    rows = np.zeros(mask.shape, int)
    rows[mask] = np.concatenate(sets)
    return Rows(rows, labels[rows], mask)
