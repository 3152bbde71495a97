"""Values that stand for none: those that the user lists, and codes such as -999."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from metadeconf.auto.io.table import Table, header_key
from metadeconf.auto.io.text import as_text, flags

# With more different values than this, a column is a measurement and not a scale or a count of few.
MANY_VALUES = 10
# Surveys, weather services, well logs, 16-bit sensors and netCDF files write these.
_CODE = re.compile(
    r"-[1-9]|-?(?:9+[789]|88+|77+)(?:\.9+|\.25)?|-1111+|-?3276[78]|65535"
    r"|-?(?:1e\+[23]\d|9\.96921e\+36|3\.40282\de\+38)"
)
# How far a code lies from the real values, as a multiple of their range.
_FAR, _APART = 3, 0.25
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


def real_range(values: np.ndarray) -> list[float]:
    """Returns the least and the greatest of the values that do not look like codes."""
    real = values[~np.isnan(values)]
    while len(real) and (
        ends := [end for end in (real.min(), real.max()) if _looks_like_code(end)]
    ):
        real = real[~np.isin(real, ends)]
    return [float(real.min()), float(real.max())] if len(real) else []


def plain_codes(values: np.ndarray, known_range: Sequence[float]) -> list[float]:
    """Finds values such as -999 that lie so far outside `known_range` that they mean "missing"."""
    low, high = known_range
    outside = np.unique(values[(values < low) | (values > high)]).tolist()
    return [
        code
        for code in filter(_looks_like_code, outside)
        if (_gap(code, low, high) > _FAR and not -9 <= code <= 100) or (code <= -99 and low >= 0)
    ]


def missing_codes(values: np.ndarray) -> list[float]:
    """Finds the codes for a missing value, including those that it takes a whole column to tell
    from a measurement."""
    low, high = real_range(values) or (0, 0)
    outside, counts = np.unique(values[(values < low) | (values > high)], return_counts=True)
    if low == high or not len(outside):
        return []
    real, codes = (
        pd.unique(values[(values >= low) & (values <= high)]),
        plain_codes(values, (low, high)),
    )
    many, scale = len(real) > MANY_VALUES, (real % 1 == 0).all() and np.ptp(real) < len(real) + 2
    for code, count in zip(outside.tolist(), counts, strict=True):
        gap = _gap(code, low, high)
        # A lone 99 can be the tail of a count, and 88 the largest of a few doses.
        repeats_afar = count > 1 and gap > _FAR and (many or scale)
        below_zero = count >= _OFTEN and code <= -7 and low >= 0 and (code < -9 or gap > 1)
        codes += [code] * bool(code not in codes and (repeats_afar or below_zero))
    return codes


def _gap(value: float, low: float, high: float) -> float:
    """Tells how far outside a range a value lies, as a multiple of it."""
    return max(low - value, value - high) / (high - low) if high > low else 0


def note_doubtful_codes(table: Table, cells: pd.Series, values: np.ndarray) -> None:
    """Names an extreme value that repeats, and stands apart from a measurement's other values."""
    for sign in (1, -1):
        signed = sign * values
        end = np.fmin.reduce(signed, initial=np.inf)
        marked, others = signed == end, signed[:0]
        # A measurement's own extreme also repeats, where it is constant within a task.
        if marked.sum() >= _OFTEN and end % 1 == 0:
            others = signed[signed > end]
        if len(pd.unique(others[:10_000])) > MANY_VALUES:
            chosen = sign * end <= 0 or end % 100 == 0 or _looks_like_code(sign * end)
            apart = others.min() - end > (_APART if chosen else 1) * np.ptp(others)
            if apart or (sign > 0 and end < 0 <= others.min()):
                flag = f"--missing={cells.name}={sign * end:.10g}"
                what = f"with one value that stands apart, used as it is ({flag} if it means none)"
                table.count(cells, marked, what)


def _looks_like_code(value: float) -> bool:
    return bool(_CODE.fullmatch(f"{value:.7g}"))
