"""Reads real tables of many small tasks, each with a fixed split into known and new tasks."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from metadeconf.tools import require, require_choice

# The share of labels that a 95% interval may miss, and the quantiles at which it ends.
_MISS_RATE = 0.05
END_LEVELS = (_MISS_RATE / 2, 1 - _MISS_RATE / 2)

# Random numbers that are constant within a task, the same with noise in each row, and a category.
SHORTCUTS = ("code", "noisy_id", "id")
# A code has this many standard normal columns, and a noisy one adds noise of this standard
# deviation. Both are rules of thumb that leave the tasks easy to tell apart.
_CODE_COLUMNS, _CODE_NOISE = 8, 0.3
_INDEX = "tables.json"
# A deviance is infinite at a mean of 0, so means are raised to this share of the known rows' mean.
# The share is a rule of thumb.
_LEAST_MEAN_SHARE = 0.01
# Twice the log-likelihood ratio of a perfect mean to the predicted one, for each kind of label.
_DEVIANCES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "number": lambda y, mean: np.square(y - mean),
    "count": lambda y, mean: 2 * special.kl_div(y, mean),
    "positive": lambda y, mean: 2 * (y / mean - np.log(y / mean) - 1),
    "nonnegative": lambda y, mean: 4 * np.square(np.sqrt(y) - np.sqrt(mean)) / np.sqrt(mean),
}


class Forecast(NamedTuple):
    """The predicted mean of each query row, and the ends of its 95% interval."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        return self.low, self.high


@dataclasses.dataclass(frozen=True, eq=False)
class GroupedTable:
    """A table of many tasks, with the roles of its columns and the scores of predictions.

    Attributes:
        objective: What `auto.fit` is told about the target, or None to let it decide.
        train: The rows of the known tasks.
        support: The labelled rows of the new tasks.
        query: The rows of the new tasks that are scored.
        kind: The kind of label, which only the scores and the rivals are told: "number", "count",
            "positive" or "nonnegative". A table that states none is scored as numbers are.
        groupings: The columns that group the rows besides the task. Only the rivals are told them.
    """

    task: str
    target: str
    order: str | None
    shots: int
    objective: str | None
    train: pd.DataFrame
    support: pd.DataFrame
    query: pd.DataFrame
    kind: str | None = None
    groupings: Sequence[str] = ()

    @property
    def roles(self) -> dict[str, Any]:
        """The arguments that `auto.fit` gets."""
        names = ("task", "target", "order", "shots", "objective")
        return {name: getattr(self, name) for name in names}

    @property
    def positive(self) -> str | None:
        """The class whose probability is scored, or None unless the labels are two classes."""
        return max(self.train[self.target]) if self.objective == "classification" else None

    @property
    def never_negative(self) -> bool:
        """Whether the labels are counts or amounts."""
        return self.kind not in (None, "number")

    def labels(self, rows: pd.DataFrame) -> np.ndarray:
        """The labels as numbers. Two classes are 0 and 1."""
        cells = rows[self.target]
        return (cells if self.positive is None else cells == self.positive).to_numpy(float)

    def mean_over_tasks(self, values: np.ndarray) -> float:
        """Averages a value for each query row, so that every new task weighs the same."""
        return float(pd.Series(values).groupby(self.query[self.task].to_numpy()).mean().mean())

    def error(self, means: np.ndarray) -> float:
        """The squared error, or for counts and amounts the Poisson, gamma or Tweedie 1.5 deviance.

        For two classes, the squared error is the Brier score.
        """
        if self.never_negative:
            means = np.maximum(means, _LEAST_MEAN_SHARE * self.labels(self.train).mean())
        deviance = _DEVIANCES[self.kind or "number"]
        return self.mean_over_tasks(deviance(self.labels(self.query), means))

    def interval_score(self, low: np.ndarray, high: np.ndarray) -> float:
        """Winkler's score of 95% intervals: the width, plus 40 times a label's distance outside.

        For counts and amounts it is taken on log(1 + y), with negative ends moved to 0.
        """
        y = self.labels(self.query)
        if self.never_negative:
            y, low, high = np.log1p(np.maximum([y, low, high], 0))
        outside = np.maximum(low - y, 0) + np.maximum(y - high, 0)
        return self.mean_over_tasks(high - low + 2 / _MISS_RATE * outside)

    def interval_shares(self, low: np.ndarray, high: np.ndarray) -> dict[str, float]:
        """The shares of the labels that lie within their intervals, below them and above them."""
        y = self.labels(self.query)
        places = {"coverage": (low <= y) & (y <= high), "below": y < low, "above": y > high}
        return {name: self.mean_over_tasks(rows) for name, rows in places.items()}

    def impossible(self, *predictions: np.ndarray) -> int:
        """Counts the values that are not finite, or are negative where no label can be."""
        values = np.concatenate(predictions)
        return int(np.sum(~np.isfinite(values) | (self.never_negative & (values < 0))))

    def without_support(self) -> "GroupedTable":
        """The same table, in which the new tasks have no labelled rows."""
        return dataclasses.replace(self, support=self.support.iloc[:0], shots=0)

    def early_rows(self, random: np.random.Generator) -> pd.Series:
        """Marks the `shots` earliest rows of each known task, or random ones without an order."""
        tasks = self.train[self.task]
        sort_keys = random.random(len(tasks)) if self.order is None else self.train[self.order]
        return pd.Series(sort_keys, tasks.index).groupby(tasks).rank(method="first") <= self.shots

    def for_validation(self) -> "GroupedTable":
        """Returns a table in which a third of the known tasks play the part of the new ones.

        Designs can be compared on it without touching the real new tasks.
        """
        random = np.random.default_rng(0)
        tasks = self.train[self.task]
        new = tasks.isin(random.permutation(tasks.unique())[: tasks.nunique() // 3])
        early = self.early_rows(random)
        return dataclasses.replace(
            self,
            train=self.train[~new],
            support=self.train[new & early],
            query=self.train[new & ~early],
        )

    def with_shortcut(self, kind: str = "code") -> "GroupedTable":
        """Adds one of the `SHORTCUTS`, whose columns name each task and say nothing else."""
        parts = {name: getattr(self, name) for name in ("train", "support", "query")}
        tasks, random = pd.concat(parts.values())[self.task].unique(), np.random.default_rng(0)
        codes = pd.DataFrame(random.normal(size=(len(tasks), _CODE_COLUMNS)), index=tasks)
        if kind == "id":
            codes = pd.DataFrame([f"site {at}" for at in random.permutation(len(tasks))], tasks)
        for name, rows in parts.items():
            columns = codes.loc[rows[self.task]].set_axis(rows.index).add_prefix("code")
            if kind == "noisy_id":
                columns += _CODE_NOISE * random.normal(size=columns.shape)
            parts[name] = rows.join(columns)
        return dataclasses.replace(self, **parts)


def grouped_tables(folder: Path) -> dict[str, GroupedTable]:
    """Reads every table that the folder's index lists. `experiments/README.md` has the layout."""
    index = folder / _INDEX
    require(index.exists(), f"There is no {index}; see experiments/README.md for the tables.")
    tables = {}
    for name, roles in json.loads(index.read_bytes()).items():
        rows = pd.read_csv(folder / f"{name}.csv.gz")
        parts = {str(part): group.drop(columns="part") for part, group in rows.groupby("part")}
        kind = roles.get("kind", "number")
        require_choice("kind of label", kind, _DEVIANCES)
        objective = "regression" if kind == "number" else None
        tables[name] = GroupedTable(**({"objective": objective} | roles), **parts)
    return tables
