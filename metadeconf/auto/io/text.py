"""Reads cells as text, and knows the marks that stand for no value."""

import numpy as np
import pandas as pd

# As R, pandas, SQL, SAS, Stata, SPSS and spreadsheets write them, and as people type them.
# Na is sodium.
_NO_VALUE = r"|n/a|n\.a\.?|(?-i:NA|na|NaN|nan|NAN|NaT)|null|<na>|\\n|"
_NO_VALUE += r"\.[a-z]?|\?+|-{1,3}|[–—]|#n/a|#[a-z/0]+!|#name\?"
_EXACT_WHOLE_FLOATS = 2**53
_SEARCHED = 200


def as_text(cells: pd.Series) -> pd.Series:
    """Returns stripped text, with "" for an empty cell.

    A stored 7.0 is "7", as a sheet would show it.
    """
    if pd.api.types.infer_dtype(cells) == "bytes":
        cells = cells.str.decode("utf-8", "backslashreplace")
    text = cells.astype("string[pyarrow]").str.strip()
    text = text.fillna("") if text.hasnans else text
    if pd.api.types.is_float_dtype(cells):
        values = cells.to_numpy(float, na_value=np.nan)
        whole = (values == np.round(values)) & (np.abs(values) < _EXACT_WHOLE_FLOATS)
        digits = np.where(whole, values, 0).astype(np.int64).astype(str)
        return text.mask(whole, digits).mask(np.isnan(values), "")
    return text


def has_no_value(text: pd.Series) -> np.ndarray:
    return matches(text, f"(?i)^(?:{_NO_VALUE})$")


def matches(text: pd.Series, pattern: str) -> np.ndarray:
    """Searches the start of each cell, since some patterns take very long on pages of prose."""
    return flags(text.str.slice(0, _SEARCHED).str.count(pattern) > 0)


def flags(marked: pd.Series) -> np.ndarray:
    return marked.to_numpy(bool, na_value=False)
