"""Reads and writes xlsx workbooks. No formula is run, and none is written."""

import contextlib
import itertools
import re
import zipfile
from collections.abc import Collection
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
import pandas as pd
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.utils import range_boundaries

from metadeconf.auto.io.limits import check_limit, check_size
from metadeconf.auto.io.table import MOST_TITLE_ROWS, Table, header_fit, under_header
from metadeconf.auto.io.text import as_cell
from metadeconf.base.errors import require

# An xlsx sheet has 2**20 rows, of which the header takes one.
_MOST_SHEET_ROWS = 1_048_575
# A sheet keeps 15 digits of a number, so a longer id is written as text.
_SHEET_DIGITS = 10**15
# Finds the tag of a formula in a sheet's XML.
_FORMULA = re.compile(rb"[<:]f[ >]")


def read_workbook(path: Path, wanted: Collection[str]) -> Table:
    """Reads the first sheet that names the most of the `wanted` columns."""
    with zipfile.ZipFile(path) as archive:
        check_limit(
            f"Unpacked, {path}", "bytes", sum(entry.file_size for entry in archive.filelist)
        )
        # XlsxWriter stores 0 for every formula, and asks the next program to compute them.
        stale = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
    with contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        options = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs state them wrongly.
            for row, cells in enumerate(itertools.islice(sheet.values, MOST_TITLE_ROWS), start=1):
                options.append((fit := header_fit(_as_header(cells), wanted), sheet, row))
                check_limit(str(path), "columns", fit[1] * bool(fit[0]))
        require(options, f"{path} is empty; give a workbook with a header and rows.")
        _, sheet, first = max(options, key=lambda option: option[0])
        rows: list[Any] = []
        for stored in sheet.rows:
            check_size(str(path), len(rows), len(stored))
            rows.append(stored)
        with sheet._get_source() as source:  # openpyxl's quick reader does not give merged cells.
            markup = source.read()
    check_size(str(path), len(rows) - first, max(map(len, rows)))
    columns = itertools.zip_longest(*(map(_as_shown, stored) for stored in rows))
    cells = pd.DataFrame(columns, dtype=object).T
    uncomputed: dict[int, int] = {}
    for row, place, formula in _formulas(path, sheet.title) if _FORMULA.search(markup) else ():
        stored = rows[row][place]  # A formula that gave "" has the type "str".
        if row >= first and stored.data_type == "n" and stored.value in (None, 0)[: 1 + stale]:
            cells.iat[row, place] = formula
            uncomputed.setdefault(place, row + 1)
    for merged in re.findall(rb'mergeCell ref="(\w+:\w+)"', markup):
        left, top, _, bottom = range_boundaries(merged.decode())
        if top <= len(cells) and left <= cells.shape[1]:
            cells.iloc[top:bottom, left - 1] = cells.iat[top - 1, left - 1]
    notes = [f"{path}: only the sheet {sheet.title!r} was read."] * (len(book.worksheets) > 1)
    header, cells.index = _as_header(cells.loc[first - 1]), cells.index + 1
    table = under_header(str(path), cells[first:], header, notes)
    # Whole numbers would become floats beside an empty cell, and long ids would lose digits.
    table.frame = table.frame.convert_dtypes()
    table.uncomputed = {header[place]: row for place, row in uncomputed.items()}
    return table


def _as_header(cells: Any) -> list[str]:
    """Returns a row's values as text, with "" for an empty cell."""
    return ["" if cell is None else str(cell) for cell in cells]


def _formulas(path: Path, title: str) -> list[tuple[int, int, str]]:
    """Returns the row, the column and the text of each formula."""
    with contextlib.closing(openpyxl.load_workbook(path, read_only=True)) as book:
        book[title].reset_dimensions()
        cells = (cell for row in book[title].rows for cell in row if cell.data_type == "f")
        return [
            (formula.row - 1, formula.column - 1, getattr(formula.value, "text", formula.value))
            for formula in cells
        ]


def _as_shown(cell: Any) -> Any:
    """Returns a cell's value, with the leading zeros that its number format shows.

    A sheet keeps the id 007 as the number 7 with the format 000.
    """
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


def write_workbook(frame: pd.DataFrame, path: Path) -> None:
    """Writes a frame as one sheet. Text, long ids and times with a zone are stored as text."""
    require(len(frame) <= _MOST_SHEET_ROWS, "A sheet cannot hold so many rows; write CSV instead.")
    rows = [tuple(frame.columns), *frame.astype(object).itertuples(index=False)]
    illegal = any(ILLEGAL_CHARACTERS_RE.search(str(value)) for row in rows for value in row)
    require(not illegal, "A cell holds a control character, which a sheet cannot; write CSV.")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def cell(value: Any) -> Any:
        if pd.isna(value := as_cell(value)):
            return None
        is_long = (
            isinstance(value, int | np.integer | Decimal) and abs(float(value)) >= _SHEET_DIGITS
        )
        if not (isinstance(value, str) or is_long) and getattr(value, "tzinfo", None) is None:
            return value
        written = WriteOnlyCell(sheet, str(value))
        written.data_type = "s"  # Never a formula.
        return written

    for row in rows:
        sheet.append(list(map(cell, row)))
    book.save(path)
