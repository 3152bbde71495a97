"""Reads tables of past searches, in which every candidate of every task has been measured."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from metadeconf.tools import require

_INDEX, _FOLD = "tables.json", "fold"
# A scarce table has this many known tasks, each with this share of the candidates. Both are round
# choices.
_SCARCE_TASKS, _SCARCE_SHARE = 6, 0.5


@dataclasses.dataclass(frozen=True, eq=False)
class Searches:
    """Holds the rows of the `known` tasks and of the `new` ones. A higher `target` is better."""

    task: str
    target: str
    known: pd.DataFrame
    new: pd.DataFrame

    @property
    def inputs(self) -> list[str]:
        return [name for name in self.known if name not in (self.task, self.target)]

    def new_tasks(self) -> Iterator[tuple[str, pd.DataFrame]]:
        """Yields each new task's name and rows."""
        yield from ((str(name), rows) for name, rows in self.new.groupby(self.task))

    def encoded(self, rows: pd.DataFrame) -> np.ndarray:
        """Returns the rows' inputs, with numbers scaled from 0 to 1 and categories one-hot."""
        x = pd.get_dummies(rows[self.inputs]).astype(float)
        return ((x - x.min()) / (x.max() - x.min())).fillna(0).to_numpy()

    def reversed(self) -> Self:
        """Turns each new task upside down within its range, so that the known ones mislead."""
        labels = self.new.groupby(self.task)[self.target]
        turned = labels.transform("min") + labels.transform("max") - self.new[self.target]
        return dataclasses.replace(self, new=self.new.assign(**{self.target: turned}))

    def scarce(self) -> Self:
        """Keeps a few known tasks, and gives every task a random part of the candidates."""
        kept = self.known[self.task].isin(self.known[self.task].unique()[:_SCARCE_TASKS])
        known, new = (
            rows.groupby(self.task).sample(frac=_SCARCE_SHARE, random_state=0)
            for rows in (self.known[kept], self.new)
        )
        return dataclasses.replace(self, known=known, new=new)


def regrets(labels: pd.Series, tried: list[int]) -> list[float]:
    """Returns the best label less the best found after each trial, in percent of the range."""
    found = np.maximum.accumulate(labels.to_numpy()[tried])
    return (100 * (labels.max() - found) / (np.ptp(labels) or 1)).tolist()


def search_tables(folder: Path, split: str) -> dict[str, list[Searches]]:
    """Returns each table's cross-validation folds, in each of which other tasks are new.

    The "validation" split leaves out the first fold's new tasks, and deals the rest into five
    folds.
    """
    index = folder / _INDEX
    require(index.exists(), f"There is no {index}; see experiments/README.md for the tables.")
    tables = {}
    for name, roles in json.loads(index.read_bytes()).items():
        rows = pd.read_csv(folder / f"{name}.csv.gz")
        folds = rows.pop(_FOLD)
        if split == "validation":
            rows = rows[folds > 0]
            folds = pd.Series(pd.factorize(rows[roles["task"]])[0] % 5, rows.index)
        tables[name] = [
            Searches(**roles, known=rows[folds != fold], new=rows[folds == fold])
            for fold in sorted(set(folds))
        ]
    return tables
