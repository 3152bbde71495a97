"""Reads real tables of many small tasks, each with a fixed split into known and new tasks."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from metadeconf.base.errors import require

_INDEX, _CODE_COLUMNS = "tables.json", 8


@dataclasses.dataclass(frozen=True)
class GroupedTable:
    """`train` holds the known tasks. `support` and `query` hold the rows of the new ones."""

    task: str
    target: str
    order: str | None
    shots: int
    objective: str
    train: pd.DataFrame
    support: pd.DataFrame
    query: pd.DataFrame

    @property
    def roles(self) -> dict[str, Any]:
        """The arguments that `auto.fit` gets."""
        names = ("task", "target", "order", "shots", "objective")
        return {name: getattr(self, name) for name in names}

    @property
    def positive(self) -> str | None:
        """Of two classes, the one whose probability is scored."""
        return None if self.objective == "regression" else max(self.train[self.target])

    def labels(self, rows: pd.DataFrame) -> np.ndarray:
        """The labels as numbers. Two classes are 0 and 1."""
        cells = rows[self.target]
        return (cells if self.positive is None else cells == self.positive).to_numpy(float)

    def mean_over_tasks(self, values: np.ndarray) -> float:
        """Averages a value for each query row, so that every new task weighs the same."""
        return float(pd.Series(values).groupby(self.query[self.task].to_numpy()).mean().mean())

    def error(self, predictions: np.ndarray) -> float:
        """The squared error, which for two classes is the Brier score."""
        return self.mean_over_tasks(np.square(predictions - self.labels(self.query)))

    def for_validation(self) -> "GroupedTable":
        """Splits the known tasks alone in the same way, so that designs can be compared on them."""
        random = np.random.default_rng(0)
        tasks = self.train[self.task]
        new = tasks.isin(random.permutation(tasks.unique())[: tasks.nunique() // 3])
        lottery = random.random(len(tasks)) if self.order is None else self.train[self.order]
        ranks = pd.Series(lottery, tasks.index).groupby(tasks).rank(method="first")
        early = ranks <= self.shots
        return dataclasses.replace(
            self,
            train=self.train[~new],
            support=self.train[new & early],
            query=self.train[new & ~early],
        )

    def with_shortcut(self) -> "GroupedTable":
        """Adds columns of random numbers that are constant within each task, and so name it."""
        parts = {name: getattr(self, name) for name in ("train", "support", "query")}
        tasks = pd.concat(parts.values())[self.task].unique()
        codes = np.random.default_rng(0).normal(size=(len(tasks), _CODE_COLUMNS))
        columns = pd.DataFrame(codes, index=tasks).add_prefix("code")
        joined = {name: rows.join(columns, on=self.task) for name, rows in parts.items()}
        return dataclasses.replace(self, **joined)


def grouped_tables(folder: Path) -> dict[str, GroupedTable]:
    """Reads every table that the folder's index lists. `experiments/README.md` has the layout."""
    index = folder / _INDEX
    require(index.exists(), f"There is no {index}; see experiments/README.md for the tables.")
    tables = {}
    for name, roles in json.loads(index.read_bytes()).items():
        rows = pd.read_csv(folder / f"{name}.csv.gz")
        parts = {str(part): some.drop(columns="part") for part, some in rows.groupby("part")}
        tables[name] = GroupedTable(**roles, **parts)
    return tables
