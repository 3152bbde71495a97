"""Describes a target column, and reads its labels: numbers in their units, or classes by name."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from metadeconf.auto.dataset.names import (
    are_initials,
    as_codes,
    as_names,
    note_lookalikes,
    places_among,
    read_names,
    unnamed,
)
from metadeconf.auto.dataset.notation import Amounts, Notation
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text, flags
from metadeconf.base.codec import Stored
from metadeconf.base.errors import require
from metadeconf.base.phrases import listed

UNLABELLED = "with no label, not used"


@dataclasses.dataclass(frozen=True)
class Target(Stored):
    """Describes a column that is predicted.

    Attributes:
        ways: How many classes a task has, or None for numbers.
        classes: The classes' names, or None for numbers and for tasks that bring new classes.
        center, spread: The mean and standard deviation of the training labels.
        values: Each class's number, if the classes may be ratings or grades. Any entries beyond the
            last class are ratings that only a new task has.
    """

    name: str
    ways: int | None = None
    classes: list[str] | None = None
    center: float = 0.0
    spread: float = 1.0
    values: list[float] | None = None
    notation: Notation = dataclasses.field(default_factory=Notation)

    def read(self, table: Table, owned: np.ndarray) -> tuple[np.ndarray, Any, np.ndarray]:
        """Returns the labels and their sides as `Answers` has them, and which rows have a label.

        `owned` marks the rows that belong to a task. The others, such as a row of units, may hold
        anything.
        """
        cells = table.cells(self.name)
        if self.classes is None:
            amounts = self.numbers(table, owned)
            return amounts.values[:, None], amounts.sides[:, None], ~np.isnan(amounts.values)
        if self.values is not None:
            amounts = self.numbers(table, owned)
            table.refuse(cells, (amounts.sides != 0) & owned, "a class cannot be a bound")
            places = pd.Index(self.values).get_indexer(amounts.values)
            return np.maximum(places, 0), None, places >= 0
        text = as_text(cells) if table.folder else as_names(cells)
        codes, names = as_codes(text)
        places = np.append(places_among(names, self.classes), -1)[codes]
        unlabelled = (places < 0) & unnamed(table, text)
        table.count(cells, unlabelled, UNLABELLED)
        advice = f"the model was fitted on the classes {listed(self.classes)}"
        table.refuse(cells, (places < 0) & ~unlabelled & owned, advice)
        return np.maximum(places, 0), None, places >= 0

    def numbers(self, table: Table, owned: np.ndarray, alone: bool = True) -> Amounts:
        """Parses the column as numbers, and checks them as `checked_labels` does."""
        cells = table.cells(self.name)
        return checked_labels(table, cells, self.notation.read(table, cells), owned, alone)

    def with_values_in(self, table: Table) -> "Target":
        """Returns a copy with any new ratings in `table` that lie near the training scale."""
        if self.values is None:
            return self
        cells = table.cells(self.name)
        numbers = self.notation.read(table, cells).values
        new = ~np.isnan(numbers) & ~np.isin(numbers, self.values)
        # One step beyond the scale is a rating still. 99 is more likely a code for no answer.
        step = np.diff(np.sort(self.values)).max()
        near = new & (numbers >= min(self.values) - step) & (numbers <= max(self.values) + step)
        unknown = f"with a label that is none of {listed(self.classes or [])}"
        table.count(cells, near, f"{unknown}, which counts as a number and is never predicted")
        table.count(cells, new & ~near, f"{unknown} and lies far from them, not used")
        return dataclasses.replace(self, values=[*self.values, *np.unique(numbers[near]).tolist()])

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """Standardises the labels as `[rows, 1]`, with NaN where a row has none."""
        return ((values - self.center) / self.spread)[:, None].astype(np.float32)

    def on_scale(self, labels: np.ndarray) -> np.ndarray:
        """Turns the labels that `read` gives into one number for each row.

        That is a rating's value, a class's index, or a standardised amount.
        """
        if self.values:
            return np.take(self.values, labels).astype(float)
        return (labels if self.ways else self.scaled(labels[:, 0])[:, 0]).astype(float)


def checked_labels(
    table: Table, cells: pd.Series, amounts: Amounts, owned: np.ndarray, alone: bool
) -> Amounts:
    """Refuses numeric labels that are words, and notes those that are bounds or missing.

    `alone` is False for one of several targets, whose row is used if it has another label.
    """
    remedy = "or list it in --missing to leave such rows out"
    table.count(cells, amounts.sides != 0, "whose label is a bound, used as such")
    table.refuse(cells, amounts.words & owned, f"a label must be a number; mend it, {remedy}")
    unlabelled = np.isnan(amounts.values)
    table.count(cells, unlabelled, UNLABELLED if alone else "with no label for this target")
    return amounts


def read_classes(table: Table, cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Returns each row's class index or -1, and the class names.

    A folder's name is always a class, even if it looks like a missing value.
    """
    codes, names = as_codes(as_text(cells) if table.folder else read_names(table, cells))
    if table.missing is None and are_initials(pd.Series(names, dtype=str)):
        advice = "if NA is a class, give --missing=; if it stands for none, give --missing=NA"
        table.refuse(cells, (codes < 0) & flags(as_text(cells) == "NA"), advice)
    table.count(cells, codes < 0, UNLABELLED)
    note_lookalikes(table, str(cells.name), names)
    return codes, names


def read_labels(
    targets: Sequence[Target], table: Table, owned: np.ndarray
) -> tuple[np.ndarray, Any, np.ndarray]:
    """Reads all targets as `Target.read` does.

    Several targets are numbers, and a row needs a label for one of them.
    """
    if len(targets) == 1:
        return targets[0].read(table, owned)
    names = [target.name for target in targets]
    require(any(map(table.has, names)), f"{table.name} has none of the targets {listed(names)}.")
    labels = np.full((len(table), len(targets)), np.nan)
    sides = np.zeros_like(labels)
    for place, target in enumerate(targets):
        if table.has(target.name):
            labels[:, place], _, _, sides[:, place] = target.numbers(table, owned, alone=False)
        else:
            table.notes.append(f"{table.name} has no column {target.name!r}, so no labels for it.")
    return labels, sides, np.isfinite(labels).sum(1) > 0


def class_values(names: list[str], like: pd.Series) -> np.ndarray:
    """Converts class names to the type of the column `like`, if that is numeric or boolean."""
    values: Any = pd.Series(names, dtype=object)
    if pd.api.types.is_bool_dtype(like):
        values = values.str.lower() == "true"
    elif pd.api.types.is_numeric_dtype(like):
        numbers = pd.to_numeric(values, errors="coerce")
        values = numbers if numbers.notna().all() else values
    return values.to_numpy()
