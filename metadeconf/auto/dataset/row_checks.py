"""Finds rows that are no new measurements: a task's totals, and copies of other rows."""

import numpy as np
import pandas as pd

from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text, flags
from metadeconf.base.phrases import listed

_SUMMARY = (
    r"(?i)(?:.*[ :_-])?(?:(?:sub|grand ?)?tota(?:l|ls|le|al)|sum|summe|somme|gesamt|overall|all"
    r"|mean|average|avg|mittelwert|moyenne|median|ø|итого|合计|合計)(?:[ :._-].*)?"
)
_LEAST_OTHERS, _LEAST_TASKS, _USUAL = 3, 5, 0.8
# What rounding may change: a share of a sum, and of the standard deviation around a mean.
_SUM_ROUNDING, _MEAN_ROUNDING = 0.002, 0.03


def summary_rows(table: Table, owners: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Marks rows whose label is the sum or the mean of the other labels of their task.

    That can be chance, so the row must also say "Total" or the like, or be a sum at the same end
    of nearly every task. `owners` has each row's task, or -1.
    """
    rows = np.flatnonzero((owners >= 0) & ~np.isnan(labels))
    tasks, y = owners[rows], labels[rows].astype(float)
    by_task = pd.Series(y).groupby(tasks)
    count, total, spread = (by_task.transform(name).to_numpy() for name in ("size", "sum", "std"))
    is_sum = np.abs(total - 2 * y) < _SUM_ROUNDING * np.abs(y)
    is_mean = np.abs(total / count - y) < _MEAN_ROUNDING * spread
    fits, found = (is_sum | is_mean) & (count > _LEAST_OTHERS), np.zeros(len(owners), bool)
    ends = [by_task.cumcount(ascending=first).to_numpy() == 0 for first in (True, False)]
    for end in ends:
        eligible = end & (count > _LEAST_OTHERS)
        if (is_sum & eligible).sum() >= max(_LEAST_TASKS, _USUAL * eligible.sum()):
            found[rows[is_sum & eligible]] = True
    first, likeliest = table.frame.iloc[:, 0], rows[fits | ends[0] | ends[1]][:1000]
    for _, cells in table.frame.items():
        if not _could_name_summaries(cells, likeliest):
            continue
        named = flags(as_text(cells.iloc[rows]).str.fullmatch(_SUMMARY))
        if np.bincount(tasks[named]).max() > 2:  # A task has few summaries.
            continue
        if (named & fits).sum() >= named.sum() / 2:
            found[rows[named]], first = True, cells
        else:
            marked = np.isin(np.arange(len(owners)), rows[named]) & ~found
            table.count(cells, marked, "that may sum up others, used all the same")
    table.count(first, found, "with the total or the mean of a task's other rows, not used")
    return found


def _could_name_summaries(cells: pd.Series, rows: np.ndarray) -> bool:
    if pd.api.types.is_numeric_dtype(cells):
        return False
    return bool(
        as_text(cells.iloc[: rows.max(initial=0) + 1].iloc[rows]).str.fullmatch(_SUMMARY).any()
    )


def note_repeats(
    table: Table, stored: np.ndarray, labels: np.ndarray, owners: np.ndarray, names: list[str]
) -> None:
    """Counts the rows and the tasks that copy others. They are kept, since they may be real."""
    rows = np.flatnonzero(owners >= 0)
    hashes = pd.DataFrame({"task": owners, "row": _hashes(stored) + 3 * _hashes(labels)}).iloc[rows]
    repeated = np.zeros(len(owners), bool)
    repeated[rows] = hashes.duplicated()
    table.count(
        table.frame.iloc[:, 0],
        repeated,
        "repeating another row of the same task or class in all inputs and labels; such repeats "
        "are kept, since they may be real, but they flatter the scores",
    )
    sums = hashes.groupby("task").row.sum()
    if copies := [names[task] for task in sums.index[sums.duplicated(keep=False)]]:
        table.notes.append(
            f"{table.name}: some tasks or classes have the very same rows as another, which "
            f"flatters the scores if they are copies: {listed(copies)}."
        )


def _hashes(rows: np.ndarray) -> np.ndarray:
    """Hashes a random projection of the rows, which is far quicker than hashing each whole row."""
    flat = rows.reshape(len(rows), -1)
    direction = np.random.default_rng(0).normal(size=flat.shape[1])
    parts = np.array_split(flat, flat.size // 100_000 + 1)
    # Unlike BLAS, einsum rounds a row in the same way wherever it stands.
    sums = [np.einsum("ij,j", np.where(part == part, part, np.pi), direction) for part in parts]
    return pd.util.hash_array(np.concatenate(sums))
