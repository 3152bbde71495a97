"""Reads and writes xlsx workbooks."""

import contextlib
import itertools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import openpyxl
import pandas as pd
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

from metadeconf.auto.io.limits import check_size
from metadeconf.auto.io.table import MOST_TITLE_ROWS, Table, counted, header_fit, with_header
from metadeconf.errors import require

_MOST_SHEET_ROWS = 1_048_575


def read_workbook(path: Path, wanted: Collection[str]) -> Table:
    """Reads the first sheet that names the most of the `wanted` columns. No formula is run."""
    with contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        options = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs state them wrongly.
            for row, cells in enumerate(itertools.islice(sheet.values, MOST_TITLE_ROWS), start=1):
                header = ["" if cell is None else str(cell) for cell in cells]
                options.append((header_fit(header, wanted), sheet, row, header))
        require(options, f"{path} is empty; give a workbook with a header and rows.")
        _, sheet, first, header = max(options, key=lambda option: option[0])
        rows, repeats, width = {}, [], len(header)
        for row, stored in enumerate(itertools.islice(sheet.rows, first, None), start=first + 1):
            cells = list(map(_as_shown, stored))
            if [cell for cell in cells if cell is not None] == list(filter(None, header)):
                repeats.append(row)
            elif any(cell is not None and str(cell).strip() for cell in cells):
                rows[row], width = cells, max(width, len(cells))
                check_size(str(path), len(rows), width)
        notes = []
        if len(book.worksheets) > 1:
            notes = [f"{path}: only the sheet {sheet.title!r} was read."]
    if repeats:
        skipped = counted(len(repeats), "row")
        notes.append(f"{path}: {skipped} repeating the header, skipped; first at row {repeats[0]}.")
    filled = [cells + [None] * (width - len(cells)) for cells in rows.values()]
    frame = pd.DataFrame(filled, columns=range(width), dtype=object)
    # Whole numbers would become floats beside an empty cell, and long ids would lose digits.
    columns = [column.convert_dtypes() for _, column in frame.items()]
    header += [""] * (width - len(header))
    return Table(str(path), with_header(columns, header, list(rows)), notes)


def _as_shown(cell: Any) -> Any:
    """A sheet keeps the id 007 as the number 7 with the format 000."""
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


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
        if pd.isna(value):
            return None
        if not isinstance(value, str) and getattr(value, "tzinfo", None) is None:
            return value
        written = WriteOnlyCell(sheet, str(value))
        written.data_type = "s"  # Never a formula.
        return written

    for row in itertools.chain([frame.columns], frame.astype(object).itertuples(index=False)):
        sheet.append(list(map(cell, row)))
    book.save(path)
