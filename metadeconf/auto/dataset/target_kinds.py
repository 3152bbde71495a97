"""Infers from a target column's cells whether it holds numbers, ratings or classes."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from metadeconf.auto.dataset.features import holds_codes, padded_codes
from metadeconf.auto.dataset.labels import UNLABELLED, Target, checked_labels, read_classes
from metadeconf.auto.dataset.names import as_codes, as_names
from metadeconf.auto.dataset.notation import Amounts, Notation, infer_notation, ordered_notation
from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.table import Table
from metadeconf.base.errors import require, require_choice

OBJECTIVES = ("regression", "classification")
# Up to this many different whole numbers are classes or ratings, which covers a scale of 1 to 10.
MOST_NUMBERED_CLASSES = 10
# Classes seldom repeat if their median size is at most this. It is a rule of thumb.
_SELDOM = 3


class LabelColumn(NamedTuple):
    """Holds a parsed target column, before the tasks are split and its scale is known.

    Attributes:
        values: Each row's number, or NaN; or its index in `classes`, or -1.
        numbers: The number that each class stands for, if they all are numbers.
        sides: For numeric labels, which are bounds, as in `Amounts.sides`.
    """

    name: str
    values: np.ndarray
    notation: Notation
    classes: list[str] | None = None
    numbers: list[float] | None = None
    sides: np.ndarray | None = None

    @property
    def known(self) -> np.ndarray:
        """Marks the rows that have a label."""
        return ~np.isnan(self.values) if self.classes is None else self.values >= 0

    def target(self, training: np.ndarray) -> Target:
        """Builds the `Target`, with its scale taken from the `training` rows.

        Three or more numbered classes keep their numbers, since they may be ratings.
        """
        name, values = self.name, self.values[training & self.known]
        if self.classes is None:
            varies = len(values) and np.ptp(values) > 0
            require(varies, f"{name!r} is the same in all training rows; choose another.")
            scale = float(values.mean()), float(values.std())
            return Target(name, None, None, *scale, notation=self.notation)
        ways = len(self.classes)
        require(ways > 1, f"{name!r} has one class only; choose another --target.")
        check_limit(f"The column {name!r}", "classes", ways, "check --target")
        if not self.numbers or ways == 2:
            return Target(name, ways, self.classes)
        ratings = np.take(self.numbers, values)
        scale = float(ratings.mean()), float(ratings.std() or 1)
        return Target(name, ways, self.classes, *scale, self.numbers, self.notation)


def infer_labels(
    table: Table, name: str, objective: str | None, owned: np.ndarray, alone: bool = True
) -> LabelColumn:
    """Reads a target column as numbers or classes, by the `objective` or else by its cells.

    `owned` is as in `Target.read`. `alone` is False for one of several targets, which are numbers.
    """
    cells, name = table.cells(name), table.column(name)
    if objective is not None:
        require_choice("objective", objective, OBJECTIVES)
    numeric = objective == "regression" or not alone
    if order := ordered_notation(cells):
        return _ordered(table, cells, order, objective, numeric, alone)
    named = objective == "classification" or (holds_codes(cells) and not numeric)
    found = None if named else infer_notation(table, cells)
    if found is None and not named and _holds_bounds(table, cells):
        found = Notation(""), Notation("").read(table, cells)
    if found is None and not numeric:
        codes, classes = read_classes(table, cells)
        return LabelColumn(name, codes, Notation(), classes)
    notation, amounts = found or (Notation(), Notation().read(table, cells))
    distinct = np.unique(amounts.values[~np.isnan(amounts.values) & owned])
    numeric = numeric or amounts.sides[owned].any()
    if not numeric and 1 < len(distinct) <= MOST_NUMBERED_CLASSES and (distinct % 1 == 0).all():
        if len(distinct) == 2:
            table.notes.append(
                f"{name!r} has only 2 whole numbers, which are taken as classes; "
                "--objective=regression would take them as amounts."
            )
        return _numbered_classes(table, cells, notation, amounts, owned)
    if not numeric and len(distinct) > MOST_NUMBERED_CLASSES and not holds_codes(cells):
        advice = "a leading zero suggests a class; give --objective=regression or classification"
        table.refuse(cells, padded_codes(cells), advice)
    values, _, _, sides = checked_labels(table, cells, amounts, owned, alone)
    known = ~np.isnan(values) & owned
    require(
        not (known.any() and sides[known].all()),
        f"Every label of {name!r} is a bound; give exact ones too, or --objective=classification.",
    )
    return LabelColumn(name, values, notation, sides=sides)


def refuse_unread_amounts(table: Table, labels: LabelColumn) -> None:
    """Refuses classes that are probably amounts in a notation that could not be parsed.

    Such classes are many, mostly contain digits, and seldom repeat.
    """
    sizes = np.bincount(labels.values[labels.known])
    digits = pd.Series(labels.classes, dtype=str).str.contains(r"\d").to_numpy()
    if len(sizes) > MOST_NUMBERED_CLASSES and np.median(sizes) <= _SELDOM and digits.mean() > 0.5:
        advice = (
            f"this is not a number, and as classes, the {len(sizes):,} labels seldom repeat; write "
            "plain numbers in one unit, or give --objective=classification"
        )
        table.refuse(table.cells(labels.name), labels.known & digits[labels.values], advice)


def _ordered(
    table: Table,
    cells: pd.Series,
    order: Notation,
    objective: str | None,
    numeric: bool,
    alone: bool,
) -> LabelColumn:
    """Reads an ordered pandas category as ratings in that order, or as numbers if `numeric`."""
    amounts = order.read(table, cells)
    values = checked_labels(table, cells, amounts, np.ones(len(cells), bool), alone).values
    if numeric:
        return LabelColumn(str(cells.name), values, order, sides=amounts.sides)
    used = {name: value for name, value in (order.levels or {}).items() if value in values}
    codes, numbers = pd.Index(used.values()).get_indexer(values), list(used.values())
    return LabelColumn(str(cells.name), codes, order, list(used), None if objective else numbers)


def _holds_bounds(table: Table, cells: pd.Series) -> bool:
    """Tells whether labels are exact numbers mixed with bounds, and not bands like <18, 18-65."""
    amounts = Notation("").read(table.quiet(), cells)
    exact = amounts.values[~np.isnan(amounts.values) & ~amounts.bounded]
    return bool(amounts.sides.any() and not amounts.words.any() and len(np.unique(exact)) > 1)


def _numbered_classes(
    table: Table, cells: pd.Series, notation: Notation, amounts: Amounts, owned: np.ndarray
) -> LabelColumn:
    """Reads a few whole numbers as classes.

    Different spellings of a number are one class, and each word is a further class.
    """
    text, unlabelled = as_names(cells), ~owned | (np.isnan(amounts.values) & ~amounts.words)
    spelled = text.groupby(amounts.values).transform("first").mask(amounts.words, text)
    codes, names = as_codes(spelled.mask(unlabelled, ""))
    table.count(cells, unlabelled & owned, UNLABELLED)
    numbers = pd.Series(amounts.values).groupby(codes).first().drop(-1, errors="ignore")
    ratings = numbers.tolist() if numbers.notna().all() else None
    return LabelColumn(str(cells.name), codes, notation, names, ratings)
