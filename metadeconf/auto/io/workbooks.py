"""Reads and writes xlsx workbooks. No formula is run, and none is written."""

import contextlib
import itertools
import re
import zipfile
from collections.abc import Collection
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
from metadeconf.errors import require

_MOST_SHEET_ROWS = 1_048_575


def read_workbook(path: Path, wanted: Collection[str]) -> Table:
    """Reads the first sheet that names the most of the `wanted` columns."""
    with zipfile.ZipFile(path) as archive:
        check_limit(f"Unpacked, {path}", "bytes", sum(some.file_size for some in archive.filelist))
        # XlsxWriter stores 0 for every formula, and asks the next program to compute them.
        stale = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
    with contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        options = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs state them wrongly.
            for row, cells in enumerate(itertools.islice(sheet.values, MOST_TITLE_ROWS), start=1):
                options.append((header_fit(_as_header(cells), wanted), sheet, row))
        require(options, f"{path} is empty; give a workbook with a header and rows.")
        _, sheet, first = max(options, key=lambda option: option[0])
        rows, width, doubtful = [], 0, set()
        for row, stored in enumerate(sheet.rows):
            rows.append(list(map(_as_shown, stored)))
            check_size(str(path), row, width := max(width, len(stored)))
            # A formula that gave "" has the type "str".
            kinds = ((cell.data_type == "n", cell.value) for cell in stored)
            doubtful |= {
                (row, at)
                for at, (number, value) in enumerate(kinds)
                if number and (value is None or (stale and value == 0))
            }
        with sheet._get_source() as source:  # openpyxl's quick reader does not give merged cells.
            markup = source.read()
        notes = [f"{path}: only the sheet {sheet.title!r} was read."] * (len(book.worksheets) > 1)
    cells = pd.DataFrame(itertools.zip_longest(*rows), dtype=object).T
    cells.index += 1
    formulas = (
        _formulas(path, sheet.title, doubtful)
        if doubtful and re.search(rb"[<:]f[ >]", markup)
        else {}
    )
    for place, formula in formulas.items():
        cells.iat[place] = formula
    for merged in re.findall(rb'mergeCell ref="(\w+:\w+)"', markup):
        left, top, _, bottom = range_boundaries(merged.decode())
        cells.iloc[top:bottom, left - 1] = cells.iat[top - 1, left - 1]
    header = _as_header(cells.loc[first])
    table = under_header(str(path), cells[first:], header, notes)
    # Whole numbers would become floats beside an empty cell, and long ids would lose digits.
    table.frame = table.frame.convert_dtypes()
    table.uncomputed = {
        header[at]: row + 1 for row, at in reversed(formulas) if row + 1 in table.frame.index
    }
    return table


def _as_header(cells: Any) -> list[str]:
    return ["" if cell is None else str(cell) for cell in cells]


def _formulas(path: Path, title: str, places: set[tuple[int, int]]) -> dict[tuple[int, int], str]:
    """The text of the formulas that stand at some of these rows and columns."""
    with contextlib.closing(openpyxl.load_workbook(path, read_only=True)) as book:
        book[title].reset_dimensions()
        return {
            (row, at): getattr(cell.value, "text", cell.value)
            for row, cells in enumerate(book[title].rows)
            for at, cell in enumerate(cells)
            if cell.data_type == "f" and (row, at) in places
        }


def _as_shown(cell: Any) -> Any:
    """A sheet keeps the id 007 as the number 7 with the format 000."""
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


def as_cell(value: Any) -> Any:
    """A list becomes text, with all of its entries."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return str(value) if pd.api.types.is_list_like(value) else value


def write_workbook(frame: pd.DataFrame, path: Path) -> None:
    require(len(frame) <= _MOST_SHEET_ROWS, "A sheet cannot hold so many rows; write CSV instead.")
    for row in (frame.columns, *(column for _, column in frame.items())):
        require(
            not any(
                isinstance(value, str) and ILLEGAL_CHARACTERS_RE.search(value) for value in row
            ),
            "A cell holds a control character, which a sheet cannot; write CSV instead.",
        )
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def cell(value: Any) -> Any:
        if pd.isna(value := as_cell(value)):
            return None
        if not isinstance(value, str) and getattr(value, "tzinfo", None) is None:
            return value
        written = WriteOnlyCell(sheet, str(value))
        written.data_type = "s"  # Never a formula.
        return written

    for row in itertools.chain([frame.columns], frame.astype(object).itertuples(index=False)):
        sheet.append(list(map(cell, row)))
    book.save(path)
