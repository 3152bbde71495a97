"""Converts a query's text cells to numbers, for an output format that has column types."""

import contextlib
from collections.abc import Collection

import numpy as np
import pandas as pd

from metadeconf.auto.dataset.schema import Schema
from metadeconf.auto.io.numbers import as_numbers
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text, flags
from metadeconf.base.errors import InputError

_NUMBER = "[-+−]?[0-9.,'’ \u00a0\u202f]*[0-9](?:[eE][-+]?[0-9]+)?"
# Ids that conversion would alter: a leading zero or plus, more digits than a float has, or 12E3.
_LONG_ID = r"-?\d{16,}"
_ID = rf"(?:0\d+|\+.*|{_LONG_ID}|\d+[eE]\d+)"


def with_numbers(table: Table, schema: Schema, tasks: Collection[str]) -> dict[str, pd.Series]:
    """Returns the table's text columns with their numbers converted, by column name.

    Task columns, categories and columns that look like ids are left out, so they stay text.
    """
    categories = [column.name for column in schema.categories]
    name_columns = {table.column(name) for name in (*tasks, *categories) if table.has(name)}
    input_columns = {table.column(name) for name in schema.places if table.has(name)} - name_columns
    typed = {}
    for name, cells in table.frame.items():
        if isinstance(cells.dtype, pd.ArrowDtype) and name not in name_columns:
            text = as_text(cells)
            if not text.str.fullmatch(_LONG_ID if name in input_columns else _ID).any():
                # A column that the model does not read may leave its decimal mark in doubt.
                with contextlib.suppress(InputError):
                    typed[name] = _typed(table, cells, text, name in input_columns)
    return typed


def _typed(table: Table, cells: pd.Series, text: pd.Series, is_input: bool) -> pd.Series:
    """Converts the plain numbers in one column, and keeps cells such as words and 45% as text.

    A column that is not an input is converted only if it holds mostly numbers.
    """
    parsed = as_numbers(table, cells)
    bare = flags(text.str.fullmatch(_NUMBER)) & ~np.isnan(parsed.values)
    if not (bare.any() and (is_input or parsed.mostly_numbers)):
        return cells
    numbers = pd.Series(parsed.values, cells.index).where(bare).convert_dtypes()
    kept = parsed.words | (~bare & ~np.isnan(parsed.values))
    return numbers.astype(object).mask(kept, cells) if kept.any() else numbers
