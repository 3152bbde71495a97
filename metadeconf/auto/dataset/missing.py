"""Finds missing values: those that `--missing` lists, and numeric codes such as -999."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from metadeconf.auto.io.table import Table, header_key
from metadeconf.auto.io.text import as_text, flags

# With more different values than this, a column is taken for a measurement, and not for a rating
# scale or a small count. Like the thresholds below, it is a rule of thumb.
MANY_VALUES = 10
# Surveys, weather services, well logs, 16-bit sensors and netCDF files write these.
_CODE = re.compile(
    r"-[7-9]|-?(?:9+[789]|88+|77+)(?:\.9+|\.25)?|-1111+|-?3276[78]|65535"
    r"|-?(?:1e\+[23]\d|9\.96921e\+36|3\.40282\de\+38)"
)
# Distances from the real values, as multiples of their range. A `_FAR` value may be taken for a
# code or refused, and one that only stands `_APART` is noted.
_FAR, _APART = 3, 0.25
# A doubtful value must occur this many times to be suspected.
_OFTEN = 3


def declared_missing(table: Table, cells: pd.Series) -> np.ndarray:
    """Marks the cells that `--missing` lists, for all columns or as COLUMN=VALUE."""
    listed = []
    for entry in table.missing or ():
        column, equals, value = entry.partition("=")
        if not (equals and table.has(column)):
            listed.append(entry.lower())
        elif header_key(column) == header_key(str(cells.name)):
            listed.append(value.strip().lower())
    if not listed:
        return np.zeros(len(cells), bool)
    codes, distinct = pd.factorize(as_text(cells))
    text = pd.Series(distinct).str.lower().str.replace("−", "-")
    # -999 also stands for -999.0 and -999,00, but not for the id -0999.
    patterns = [
        re.escape(value) + (r"0*" if "." in value else r"(?:[.,]0{1,2}|\.0{4,})?")
        for value in listed
    ]
    pattern = "|".join(patterns).replace(r"\.", "[.,]").replace(r"\ ", " ")
    return flags(text.str.fullmatch(f"(?:{pattern})"))[codes]


def missing_codes(
    table: Table, cells: pd.Series, values: np.ndarray, known_range: Sequence[float] = ()
) -> list[float]:
    """Returns a column's missing-value codes, such as a -999 far from all other values.

    A code that could also be a real value, such as a far 999 or a recurring 99 on a short scale, is
    refused. In a new table, only values outside the `known_range` of training are looked at.
    """
    extremes = (end.reduce(values, initial=np.nan) for end in (np.fmin, np.fmax))
    if not (known_range or any(map(_looks_like_code, extremes))):
        return []
    real = values[~np.isnan(values)]
    while len(real) and (ends := list(filter(_looks_like_code, (real.min(), real.max())))):
        real = real[~np.isin(real, ends)]
    if not (known_range or len(real)):
        return []
    ends = [*known_range, *([real.min(), real.max()] if len(real) else [])]
    low, high = min(ends), max(ends)
    outside, counts = np.unique(values[(values < low) | (values > high)], return_counts=True)
    codes = []
    for code, count in zip(outside.tolist(), counts, strict=True):
        gap = max(low - code, code - high) / (high - low) if high > low else 0
        if not _looks_like_code(code):
            continue
        if gap > _FAR and (code <= -99 or code >= 1e20):
            codes.append(code)
        elif (
            (gap > _FAR and code >= 999)
            or (code <= -999 and low >= 0)
            or (not known_range and count >= _OFTEN and _is_suspect(code, gap, real))
        ):
            flag = f"--missing={cells.name}={code:.10g}"
            advice = f"if this stands for no value, give {flag}; if it is real, give --missing="
            table.refuse(cells, (values == code) & (table.missing is None), advice)
    return codes


def _is_suspect(code: float, gap: float, real: np.ndarray) -> bool:
    """Tells whether a recurring value lies far enough from the `real` ones to be a likely code.

    `gap` is that distance, as a multiple of their range. Distance alone is not enough, since 99 can
    be the tail of a count, and 88 the largest of a few doses.
    """
    distinct = pd.unique(real)
    is_scale = (distinct % 1 == 0).all() and np.ptp(distinct) < len(distinct) + 2
    if code < 0 <= distinct.min():
        return gap > 1 or code < -9
    if code <= -99:
        return gap > 1
    return bool(gap > _FAR and (len(distinct) > MANY_VALUES or is_scale))


def note_doubtful_codes(table: Table, cells: pd.Series, values: np.ndarray) -> None:
    """Notes an extreme value that repeats and stands apart from the rest, as a code would."""
    for sign in (1, -1):
        signed = sign * values
        end = np.fmin.reduce(signed, initial=np.inf)
        marked, others = signed == end, signed[:0]
        # Only whole numbers count, since a real extreme repeats too if it is constant in a task.
        if marked.sum() >= _OFTEN and end % 1 == 0:
            others = signed[signed > end]
        if len(pd.unique(others[:10_000])) > MANY_VALUES:
            is_codelike = sign * end <= 0 or end % 100 == 0 or _looks_like_code(sign * end)
            apart = others.min() - end > (_APART if is_codelike else 1) * np.ptp(others)
            if apart or (sign > 0 and end < 0 <= others.min()):
                flag = f"--missing={cells.name}={sign * end:.10g}"
                what = f"with one value that stands apart, used as it is ({flag} if it means none)"
                table.count(cells, marked, what)


def _looks_like_code(value: float) -> bool:
    """Tells whether a number is one that is commonly written for a missing value."""
    return bool(_CODE.fullmatch(f"{value:.7g}"))
