"""Finds summary rows, such as a task's total or mean, which are not new measurements."""

import re

import numpy as np
import pandas as pd

from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text, distinct_text, flags

_SUMMARY = re.compile(
    r"(?i)(?:.*[ :_-])?(?:(?:sub|grand ?)?tota(?:l|ls|le|al)|sum|summe|somme|gesamt|overall|all"
    r"|mean|average|avg|mittelwert|moyenne|median|ø|σ|∑|итого|合计|合計)(?:[ :._-].*)?"
)
# These limits are rules of thumb. A summary must sum up at least this many rows.
_LEAST_OTHERS = 3
# The first, quick search for a word like "Total" reads only this many characters of a cell.
_LONGEST = 200
# Tolerances for rounding: a share of a sum, and a share of the standard deviation for a mean.
_SUM_ROUNDING, _MEAN_ROUNDING = 0.002, 0.03


def summary_rows(table: Table, owners: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Marks rows whose label is the sum or the mean of the other labels of their task.

    That can be chance, so the row must also say "Total" or the like. `owners` has
    each row's task, or -1.
    """
    rows = np.flatnonzero((owners >= 0) & ~np.isnan(labels))
    tasks, y = owners[rows], labels[rows].astype(float)
    found, first = np.zeros(len(owners), bool), None
    count = np.bincount(tasks)[tasks]
    total = np.bincount(tasks, y)[tasks]
    spread = np.sqrt(np.bincount(tasks, (y - total / count) ** 2)[tasks] / np.maximum(count - 1, 1))
    is_sum = np.abs(total - 2 * y) < _SUM_ROUNDING * np.abs(y)
    is_mean = np.abs(total / count - y) < _MEAN_ROUNDING * spread
    fits = (is_sum | is_mean) & (count > _LEAST_OTHERS)
    ends = [
        ordered[np.unique(owners[ordered], return_index=True)[1]] for ordered in (rows, rows[::-1])
    ]
    likeliest = np.unique(np.concatenate([rows[fits], *ends]))[:1000]
    for name, kind in table.frame.dtypes.items():
        if pd.api.types.is_numeric_dtype(kind):
            continue
        cells = table.frame[name]
        _, texts = distinct_text(as_text(cells.iloc[likeliest]))
        if not any(_SUMMARY.fullmatch(text[:_LONGEST]) for text in texts):
            continue
        named = flags(as_text(cells.iloc[rows]).str.fullmatch(_SUMMARY.pattern))
        if np.bincount(tasks[named]).max() > 2:  # A task has few summaries.
            continue
        if (named & fits).sum() >= named.sum() / 2:
            found[rows[named]], first = True, cells
        else:
            marked = np.isin(np.arange(len(owners)), rows[named]) & ~found
            table.count(cells, marked, "that may sum up others, used all the same")
    table.count(first, found, "with the total or the mean of a task's other rows, not used")
    return found
