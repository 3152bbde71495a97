"""Reads cells as text, and recognises the marks for a missing value."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

# The marks for a missing value, as R, pandas, SQL, SAS, Stata, SPSS and spreadsheets write them,
# and as people type them. "Na" is not among them, since it is sodium.
_NO_VALUE = r"|n/a|n\.a\.?|(?-i:NA|na|NaN|nan|NAN|NaT)|null|<na>|\\n|"
_NO_VALUE += r"\.[a-z]?|\?+|-{1,3}|[–—]|#n/a|#[a-z/0]+!|#name\?"
# A float64 has 53 bits of precision, so it holds every whole number below this exactly.
_EXACT_WHOLE_FLOATS = 2**53
# The characters of a cell that `matches` searches. It is a round limit, far longer than any date.
_SEARCHED = 200
_TEXT = pd.StringDtype("pyarrow")


def as_text(cells: pd.Series) -> pd.Series:
    """Returns stripped text, with "" for an empty cell.

    A stored 7.0 is "7", as a sheet would show it.
    """
    if cells.dtype == object and pd.api.types.infer_dtype(cells) == "bytes":
        cells = cells.str.decode("utf-8", "backslashreplace")
    text = pc.utf8_trim_whitespace(as_arrow(cells)).fill_null("")
    if pd.api.types.is_float_dtype(cells):
        values = cells.to_numpy(float, na_value=np.nan)
        whole = (values == np.round(values)) & (np.abs(values) < _EXACT_WHOLE_FLOATS)
        digits = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(text.type)
        text = pc.if_else(np.isnan(values), "", pc.if_else(whole, digits, text))
    return series_like(cells, text)


def as_arrow(cells: pd.Series) -> pa.Array:
    """Returns the cells as Arrow strings, whose functions cost less on a few rows than pandas'."""
    return pa.array(cells.array.astype(_TEXT, copy=False))


def series_like(cells: pd.Series, text: pa.Array) -> pd.Series:
    """Wraps Arrow strings as a Series with the index and name of `cells`."""
    return pd.Series(pd.arrays.ArrowStringArray(text), cells.index, name=cells.name, copy=False)


def as_cell(value: Any) -> Any:
    """Turns a list or an array into text with all of its entries, and leaves other values alone."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return str(value) if pd.api.types.is_list_like(value) else value


def has_no_value(text: pd.Series) -> np.ndarray:
    """Marks the cells that are empty or hold a mark for a missing value, such as NA."""
    found = pc.match_substring_regex(as_arrow(text), f"(?i)^(?:{_NO_VALUE})$")
    return np.array(found.fill_null(False), bool)


def matches(text: pd.Series, pattern: str) -> np.ndarray:
    """Marks the cells in which a regular expression is found.

    Only the start of each cell is searched, since some patterns take very long on pages of prose.
    """
    return flags(text.str.slice(0, _SEARCHED).str.count(pattern) > 0)


def flags(marked: pd.Series) -> np.ndarray:
    """Converts a Series of booleans to a NumPy mask, in which a missing value is False."""
    return marked.to_numpy(bool, na_value=False)


def distinct_text(text: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Returns each cell's index among the distinct texts, and those in order of appearance."""
    codes, distinct = text.array.factorize()
    return codes, distinct.tolist()
