"""Reads named columns of a text table, as people and spreadsheets save it."""

import csv
import io
import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from metadeconf.errors import InputError, require

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50
_MISSING = ("", "na", "n/a", "nan", "null", "none", "#n/a", "-")


def read_table(name: str, content: bytes, columns: Sequence[str]) -> pd.DataFrame:
    """The `columns`, which are lower case, as stripped text. The index is the line number.

    The header is the first line that names them all, in any letter case. Empty rows are skipped.
    """
    try:
        lines = io.StringIO(content.decode("utf-8-sig"), newline="").readlines()
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text ({error.reason}); save it as UTF-8.") from None
    start, separator, header = _header(name, lines, columns)
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    places, rows = [header.index(column) for column in columns], {}
    try:
        for cells in reader:
            line, cells = start + 1 + reader.line_num, [cell.strip() for cell in cells]
            if not any(cells):
                continue
            if len(cells) <= max(places) or any(cells[len(header) :]):
                raise csv.Error(f"it has {len(cells)} cells, and the header {len(header)}")
            rows[line] = [cells[place] for place in places]
    except csv.Error as error:
        raise InputError(
            f"Line {start + 1 + reader.line_num} of {name} is cut short or is not a row of the "
            f"table: {error}. Mend or remove that line."
        ) from None
    require(rows, f"{name} has a header but no rows; replace it with a whole copy.")
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=list(columns), dtype=str)


def numbers(name: str, column: pd.Series) -> pd.Series:
    """Parses a column of `read_table` whose values are all below 1,000. Blanks become NaN.

    A comma is then a decimal mark, since there are no thousands for it to separate.
    """
    text = column.str.replace(",", ".").str.replace("−", "-")
    values = pd.to_numeric(text, errors="coerce").astype(float)
    wrong = column[~np.isfinite(values) & ~text.str.lower().isin(_MISSING)]
    if len(wrong):
        raise InputError(
            f"Line {wrong.index[0]} of {name} has {wrong.iloc[0]!r} as its {column.name}; give a "
            "number, or leave it blank."
        )
    return values


def _header(name: str, lines: list[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    for (index, line), separator in itertools.product(
        enumerate(lines[:_MOST_TITLE_LINES]), _SEPARATORS
    ):
        header = [cell.strip().strip('"').lower() for cell in line.split(separator)]
        if set(columns) <= set(header):
            for column in columns:
                require(header.count(column) == 1, f"{name} has two columns {column}; keep one.")
            return index, separator, header
    raise InputError(f"{name} has no header that names the columns {', '.join(columns)}.")
