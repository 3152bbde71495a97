"""Columns with many levels that recur across tasks, such as films, lecturers or states.

Each level gets an effect, like a crossed random effect in a mixed model.
"""

import dataclasses

import numpy as np
import pandas as pd

from metadeconf.auto.dataset.names import as_names, places_among, unnamed
from metadeconf.auto.io.table import Table
from metadeconf.base.codec import Stored

# A level's effect is stored only if it rests on this many rows and tasks, so that it cannot give
# one row's label away. These limits and the next are rules of thumb.
_LEAST_ROWS, _LEAST_TASKS = 3, 2
# A column is a grouping if it has this many such levels, and they hold this share of its rows.
_LEAST_LEVELS, _LEAST_SHARE = 12, 0.25


@dataclasses.dataclass(frozen=True)
class Grouping(Stored):
    """Describes a column whose levels each have an effect, which is shared among tasks.

    A row stores the code of its level: its index in `levels`, counted from 1. Any other level gets
    a negative code from a hash of its name, so that rows of one unseen level still go together.
    Letter case is ignored, unless the grouping is `cased`.
    """

    name: str
    levels: list[str]
    cased: bool = dataclasses.field(default=False, repr=False)

    @classmethod
    def of(
        cls, table: Table, name: str, owners: np.ndarray, cased: bool = False
    ) -> "Grouping | None":
        """Builds a column's grouping, or returns None if too few levels recur across tasks.

        `owners` has each row's task, or -1.
        """
        levels = _level_names(table, name, cased)
        rows = pd.Series(owners)[(owners >= 0) & (levels != "")]
        by_level = rows.groupby(levels[rows.index]).agg(["size", "nunique"])
        shared = by_level[(by_level["size"] >= _LEAST_ROWS) & (by_level["nunique"] >= _LEAST_TASKS)]
        if len(shared) < _LEAST_LEVELS or shared["size"].sum() < _LEAST_SHARE * len(rows):
            return None
        return cls(name, shared.index.tolist(), cased)

    def read(self, table: Table) -> np.ndarray:
        """Returns each row's level code, as `[rows, 1]`."""
        places, distinct = pd.factorize(_level_names(table, self.name, self.cased))
        codes = places_among(distinct.tolist(), self.levels) + 1
        # Float32 holds whole numbers up to 2²⁴.
        unseen = -1.0 - pd.util.hash_array(distinct.astype(object)) % 2**23
        return np.where(codes > 0, codes, unseen)[places, None].astype(np.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class Pairs:
    """Holds the (task, level) pairs of one grouping that occur in the fitted table.

    While fitting, a row stores its pair's code, which follows the levels' codes. A training row can
    then be given its level's effect as estimated from the other tasks alone.

    Attributes:
        count: The number of levels.
        of_rows: Each row's pair.
        tasks, levels: Each pair's task or -1, and its level's code or 0.
    """

    count: int
    of_rows: np.ndarray
    tasks: np.ndarray
    levels: np.ndarray

    @classmethod
    def of(cls, grouping: Grouping, codes: np.ndarray, owners: np.ndarray) -> "Pairs":
        of_rows, pairs = pd.MultiIndex.from_arrays([owners, codes.astype(int)]).factorize()
        tasks, levels = (pairs.get_level_values(level).to_numpy() for level in (0, 1))
        return cls(len(grouping.levels), of_rows, tasks, np.maximum(levels, 0))

    @property
    def codes(self) -> np.ndarray:
        """Returns each row's pair as a code, numbered on from the last level's code."""
        return 1 + self.count + self.of_rows


def holds_ids(values: np.ndarray, labels: np.ndarray) -> bool:
    """Tells whether whole numbers act as ids, each with an effect unrelated to its neighbours'.

    `labels` are measured from their task's mean. If the mean label is a smooth function of the
    number, the second differences of its estimates are only noise. Ids make them larger.
    """
    by_value = pd.Series(labels).groupby(values).agg(["mean", "size"])
    if len(by_value) < 4 * _LEAST_LEVELS or len(by_value) > len(values) / 2:
        return False
    means, noise = by_value["mean"].to_numpy(), labels.var() / by_value["size"].to_numpy()
    squares = np.diff(means, 2) ** 2 / np.convolve(noise, [1, 4, 1], "valid")
    # By chance the mean of the squares is 1, with a standard error of 2 / √count.
    return bool(np.minimum(squares, 16).mean() > max(1.25, 1 + 8 / np.sqrt(len(squares))))


def _level_names(table: Table, name: str, cased: bool) -> np.ndarray:
    """Returns each row's level name, in lower case unless `cased`, or "" if it is missing."""
    text = as_names(table.cells(name))
    return (
        (text if cased else text.str.lower()).mask(unnamed(table.quiet(), text), "").to_numpy(str)
    )
