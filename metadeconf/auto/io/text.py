"""Reads cells as names."""

import numpy as np
import pandas as pd

# Where a word could be a name, as "none" and "-" could, only these mean that there is none.
NO_VALUE = ("", "na", "n/a", "nan", "null", "#n/a")
_EXACT_WHOLE_FLOATS = 2**53


def as_text(cells: pd.Series) -> pd.Series:
    """Stripped text, with "" for an empty cell. A stored 7.0 is "7", as a sheet would show it."""
    text = cells.astype("string[pyarrow]").fillna("").str.strip()
    if pd.api.types.is_float_dtype(cells):
        values = cells.to_numpy(float, na_value=np.nan)
        whole = (values == np.round(values)) & (np.abs(values) < _EXACT_WHOLE_FLOATS)
        digits = np.where(whole, values, 0).astype(np.int64).astype(str)
        return text.mask(whole, digits).mask(np.isnan(values), "")
    return text


def as_names(cells: pd.Series) -> pd.Series:
    """As `as_text`. pandas saves 7 as 7.0 if its column has an empty cell, so they are one name."""
    return as_text(cells).str.replace(r"^(-?\d+)\.0$", r"\1", regex=True).str.normalize("NFC")


def as_codes(text: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each cell's place among the sorted distinct names, or -1 if it is empty; and those names."""
    codes, names = pd.factorize(text.mask(text == ""), sort=True)
    return codes, names.tolist()


def flags(marked: pd.Series) -> np.ndarray:
    return marked.to_numpy(bool, na_value=False)
