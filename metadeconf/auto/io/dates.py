"""Reads cells as dates and times."""

import numpy as np
import pandas as pd

from metadeconf.auto.io.numbers import Numbers
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import NO_VALUE, as_text, flags

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_LAST = r"(\d{1,2})([-/.])(\d{1,2})[-/.](?:\d{4}|\d{2})"
_WEEKDAY = r"(?:[A-Za-z]{3,9},? )?"
_DATE = (
    rf"(?i){_WEEKDAY}(?:\d{{4}}[-/.]\d{{1,2}}[-/.]\d{{1,2}}|\d{{4}}-(?:0\d|1[012])"
    rf"|{_YEAR_LAST}|\d{{1,2}}(?:st|nd|rd|th|\.)?[- ]{_MONTH}[-, ]+\d{{2,4}}"
    rf"|{_MONTH} \d{{1,2}}(?:st|nd|rd|th)?,? \d{{4}})(?:[T, ].*)?"
)
_MONTHS = 12


def holds_dates(cells: pd.Series) -> bool:
    text = as_text(cells)
    return bool(text.str.fullmatch(_DATE).sum() > (text != "").sum() / 2)


def as_days(table: Table, cells: pd.Series) -> Numbers:
    """Days since 1970, in UTC where a zone is given."""
    text = as_text(cells)
    codes, distinct = pd.factorize(text)
    names = pd.Series(distinct)
    dated = flags(names.str.fullmatch(_DATE))
    year_last = flags(names.str.match(_WEEKDAY + _YEAR_LAST))
    days = np.full(len(names), np.nan)
    days[dated & ~year_last] = _days(names[dated & ~year_last], day_first=False)
    if (late := dated & year_last).any():
        parts = names[late].str.extract(_YEAR_LAST)
        first, second = (parts[place].to_numpy(int) for place in (0, 2))
        day_first, month_first = (first > _MONTHS).any(), (second > _MONTHS).any()
        # Nobody who writes dots puts the month first.
        day_first |= not month_first and bool((parts[1] == ".").all())
        if day_first != month_first:
            table.shown.add("day first" if day_first else "month first")
        elif not day_first:
            day_first, month_first = (f"{unit} first" in table.habits for unit in ("day", "month"))
        unsure = np.zeros(len(names), bool)
        unsure[late] = (first != second) & (day_first == month_first)
        advice = "either the day or the month could come first; write dates as 2024-01-31"
        table.refuse(cells, unsure[codes], advice)
        days[late] = _days(names[late], bool(day_first))
    words = np.isnan(days) & ~flags(names.str.lower().isin(NO_VALUE))
    return Numbers(days[codes], words[codes])


def _days(text: pd.Series, day_first: bool) -> np.ndarray:
    times = pd.to_datetime(text, format="mixed", dayfirst=day_first, utc=True, errors="coerce")
    return ((times - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float)
