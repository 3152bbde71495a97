"""Reads the `--bound` and `--weight` columns, which mark censored labels and weigh the rows."""

import numpy as np
import pandas as pd

from metadeconf.auto.dataset.notation import Notation
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text, has_no_value
from metadeconf.base.errors import require

# Each mark, with the side on which the true label lies. ChEMBL writes all of these.
_SIDES = dict.fromkeys((">", ">=", "≥", ">>"), 1) | dict.fromkeys(("<", "<=", "≤", "<<"), -1)
_SIDES |= dict.fromkeys(("=", "==", "~", "≈", ""), 0)


def with_marks(
    table: Table, name: str | None, sides: np.ndarray | None, used: np.ndarray
) -> np.ndarray | None:
    """Merges the `--bound` column of =, < and > into the `sides` that the label cells gave.

    `name` is that column, or None. It returns None if none of the `used` rows has a bound.
    """
    if name:
        require(sides is not None and sides.shape[1] == 1, "--bound needs one numeric target.")
        cells = table.cells(name)
        marks = _sides(cells)
        advice = "--bound needs =, <, <=, > or >= in each row, or an empty cell for an exact label"
        table.refuse(cells, np.isnan(marks) & used, advice)
        marks = np.nan_to_num(marks)[:, None]
        table.refuse(cells, (marks * sides < 0)[:, 0] & used, "the label has the opposite mark")
        table.count(cells, (marks != 0)[:, 0] & used, "whose label is a bound, used as such")
        sides = np.sign(marks + sides)
    return sides if sides is not None and sides[used].any() else None


def holds_sides(cells: pd.Series, owned: np.ndarray) -> bool:
    """Tells whether a column holds only marks such as =, < and >, with at least one bound."""
    is_number = (
        pd.api.types.is_numeric_dtype(cells) or str(cells.iloc[owned.argmax()])[-1:].isdigit()
    )
    if is_number or np.isnan(_sides(cells[owned].head(100))).any():
        return False
    sides = _sides(cells)[owned]
    return bool(not np.isnan(sides).any() and sides.any())


def read_weights(table: Table, name: str, labelled: np.ndarray) -> np.ndarray:
    """Reads a column of weights. Each `labelled` row needs one, and 0 leaves the row out."""
    cells = table.cells(name)
    weights = Notation().read(table, cells).values
    advice = "a weight must be a number of at least 0"
    table.refuse(cells, labelled & ~(np.isfinite(weights) & (weights >= 0)), advice)
    table.count(cells, labelled & (weights == 0), "with a weight of 0, not used")
    return np.where(labelled, weights, 0)


def _sides(cells: pd.Series) -> np.ndarray:
    """Returns 1 for each mark like >, -1 for <, 0 for = or an empty cell, and NaN for the rest."""
    # A spreadsheet would run = as a formula, so exports put quotes around it.
    marks = as_text(cells).str.strip("'\" ")
    return marks.mask(has_no_value(marks), "").map(_SIDES).to_numpy(float, na_value=np.nan)
