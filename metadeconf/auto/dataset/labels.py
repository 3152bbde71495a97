"""The target column: numbers in their own units, or classes by name."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from metadeconf.auto.dataset.features import holds_codes, padded_codes
from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.numbers import as_numbers
from metadeconf.auto.io.table import Table, listed
from metadeconf.auto.io.text import NO_VALUE, as_codes, as_names, as_text, flags
from metadeconf.errors import require, require_choice

OBJECTIVES = ("regression", "classification")
MOST_NUMBERED_CLASSES = 10
_UNLABELLED = "with no label, not used"


@dataclasses.dataclass(frozen=True)
class Target:
    """
    Attributes:
        ways: How many classes a task has, or None for numbers.
        classes: Their names, unless each task brings its own.
        center, spread: The mean and standard deviation of the training labels.
        values: Each class's number, if they may be ratings or grades. Any after the last class's
            are numbers that only a new task has.
    """

    name: str
    ways: int | None = None
    classes: list[str] | None = None
    center: float = 0.0
    spread: float = 1.0
    values: list[float] | None = None

    def read(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """The labels as the model takes them, and which rows have one."""
        cells = table.cells(self.name)
        if self.classes is None:
            values = read_numbers(table, cells)
            return self.scaled(values), ~np.isnan(values)
        if self.values is not None:
            places = pd.Index(self.values).get_indexer(read_numbers(table, cells))
            return np.maximum(places, 0), places >= 0
        codes, names = read_classes(table, cells)
        places = np.array([*map(self._place, names), -1])[codes]
        advice = f"the model was fitted on the classes {listed(self.classes)}"
        table.refuse(cells, (places < 0) & (codes >= 0), advice)
        return np.maximum(places, 0), codes >= 0

    def with_values_in(self, table: Table) -> "Target":
        """Adds the ratings that `table` has and training did not."""
        if self.values is None:
            return self
        cells = table.cells(self.name)
        numbers = as_numbers(table, cells).values
        new = ~np.isnan(numbers) & ~np.isin(numbers, self.values)
        # One step beyond the scale is a rating still. 99 is more likely a code for no answer.
        step = np.diff(np.sort(self.values)).max()
        near = new & (numbers >= min(self.values) - step) & (numbers <= max(self.values) + step)
        unknown = f"with a label that is none of {listed(self.classes or [])}"
        table.count(cells, near, f"{unknown}, which counts as a number and is never predicted")
        table.count(cells, new & ~near, f"{unknown} and lies far from them, not used")
        return dataclasses.replace(self, values=[*self.values, *np.unique(numbers[near]).tolist()])

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """`[rows, 1]`, which is NaN where a row has no label."""
        return ((values - self.center) / self.spread)[:, None].astype(np.float32)

    def in_units(self, scaled: np.ndarray) -> np.ndarray:
        return scaled.astype(float) * self.spread + self.center

    def _place(self, name: str) -> int:
        known = self.classes or []
        if name in known:
            return known.index(name)
        alike = [place for place, other in enumerate(known) if other.lower() == name.lower()]
        return alike[0] if len(alike) == 1 else -1


def holds_classes(table: Table, cells: pd.Series, objective: str | None) -> bool:
    if objective is not None:
        require_choice("objective", objective, OBJECTIVES)
        return objective == "classification"
    if holds_codes(cells) or not (parsed := as_numbers(table, cells)).prevail:
        return True
    distinct = np.unique(parsed.values[~np.isnan(parsed.values)])
    if len(distinct) > MOST_NUMBERED_CLASSES:
        advice = "a leading zero suggests a class; give --objective=regression or classification"
        table.refuse(cells, padded_codes(cells), advice)
    numbered = 1 < len(distinct) <= MOST_NUMBERED_CLASSES and (distinct % 1 == 0).all()
    if numbered:
        kind = "classes" if len(distinct) == 2 else "classes that may be in order"
        table.notes.append(
            f"{cells.name!r} has only {len(distinct)} whole numbers, which are taken as {kind}; "
            "--objective=regression would take them as amounts."
        )
    return bool(numbered)


def read_numbers(table: Table, cells: pd.Series, alone: bool = True) -> np.ndarray:
    """`alone` is False for one of several targets, whose row is used if it has another."""
    values, words = as_numbers(table, cells)
    table.refuse(cells, words, "a label must be a number; mend the cell, or empty it")
    table.count(cells, np.isnan(values), _UNLABELLED if alone else "with no label for this target")
    return values


def read_classes(table: Table, cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """As `as_codes`. A folder's name is a class whatever it spells."""
    text = as_text(cells) if table.folder else as_names(cells)
    if table.folder is None:
        text = text.mask(flags(text.str.lower().isin(NO_VALUE)), "")
    codes, names = as_codes(text)
    table.count(cells, codes < 0, _UNLABELLED)
    note_lookalikes(table, cells, names)
    return codes, names


def note_lookalikes(table: Table, cells: pd.Series, names: list[str]) -> None:
    alike = pd.Series(names, dtype=str)[lambda all_: all_.str.lower().duplicated(keep=False)]
    if len(alike):
        table.notes.append(
            f"{table.name}: in {cells.name!r}, names that differ only in letter case are kept "
            f"apart: {listed(sorted(alike, key=str.lower))}."
        )


def number_target(name: str, training: np.ndarray) -> Target:
    training = training[~np.isnan(training)]
    varies = len(training) and np.ptp(training) > 0
    require(varies, f"{name!r} is the same in all training rows; choose another.")
    return Target(name, center=float(training.mean()), spread=float(training.std()))


def class_target(name: str, classes: list[str], training: np.ndarray, may_order: bool) -> Target:
    """`training` has those rows' classes. Three to ten classes that are numbers may be ratings."""
    require(len(classes) > 1, f"{name!r} has one class only; choose another --target.")
    check_limit(f"The column {name!r}", "classes", len(classes), "check --target")
    values = pd.to_numeric(pd.Series(classes), errors="coerce").to_numpy(float)
    distinct = np.isfinite(values).all() and len(set(values)) == len(values)
    if not (may_order and distinct and 2 < len(values) <= MOST_NUMBERED_CLASSES):
        return Target(name, len(classes), classes)
    center, spread = float(values[training].mean()), float(values[training].std() or 1)
    return Target(name, len(classes), classes, center, spread, values.tolist())


def read_labels(targets: Sequence[Target], table: Table) -> tuple[np.ndarray, np.ndarray]:
    """As `Target.read`. Several targets are numbers, and a row needs a label for one of them."""
    if len(targets) == 1:
        return targets[0].read(table)
    names = [target.name for target in targets]
    require(any(map(table.has, names)), f"{table.name} has none of the targets {listed(names)}.")
    labels = np.full((len(table), len(targets)), np.nan, np.float32)
    for place, target in enumerate(targets):
        if table.has(target.name):
            labels[:, [place]] = target.scaled(read_numbers(table, table.cells(target.name), False))
        else:
            table.notes.append(f"{table.name} has no column {target.name!r}, so no labels for it.")
    return labels, np.isfinite(labels).sum(1) > 0


def class_values(names: list[str], like: pd.Series) -> np.ndarray:
    """The names in the type of the column `like`, if that is numbers or True and False."""
    values: Any = pd.Series(names, dtype=object)
    if pd.api.types.is_bool_dtype(like):
        values = values.str.lower() == "true"
    elif pd.api.types.is_numeric_dtype(like):
        numbers = pd.to_numeric(values, errors="coerce")
        values = numbers if numbers.notna().all() else values
    return values.to_numpy()
