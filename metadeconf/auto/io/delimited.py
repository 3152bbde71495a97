"""Reads CSV, TSV and space-separated text. Arrow splits the rows, and every cell stays text."""

import contextlib
import csv
import io
import itertools
import re
import statistics
from collections.abc import Collection
from typing import Any, NamedTuple

import chardet
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from metadeconf.auto.io.limits import check_limit, check_size
from metadeconf.auto.io.table import MOST_TITLE_ROWS, Table, header_fit, under_header
from metadeconf.base.errors import InputError, require

_SEPARATORS = ",;\t| "
# Of a file in plain ASCII, encoding detection reads only this much, since the rest tells no more.
# It is a round limit.
_PLAIN_BYTES = 100_000
_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# The code pages in which Windows saves text. Adding rarer ones makes more detections wrong.
_CODE_PAGES = [*(f"cp{page}" for page in range(1250, 1258)), "cp932", "cp949", "gb18030", "big5"]


class _Rows(NamedTuple):
    """The rows of a text file. Each field is indexed by the line on which a row starts.

    Attributes:
        cells: The cells as text, with short rows padded by empty ones.
        widths: How many cells each row has in the file.
        breaks: How many line breaks each row has inside quoted cells.
    """

    cells: pd.DataFrame
    widths: pd.Series
    breaks: pd.Series


def read_delimited(
    name: str,
    content: bytes,
    wanted: Collection[str],
    encoding: str | None = None,
    habits: Collection[str] = (),
) -> Table:
    """Parses the bytes of a text table, detecting its encoding, separator and header.

    The header is the first row that names the most of the `wanted` columns. `name` stands for the
    file in messages, and `habits` are as in `Table`.
    """
    codec = (encoding or _encoding_of(content, habits)).lower()
    is_unicode, is_utf8 = codec.startswith(("utf", "ascii")), codec in ("ascii", "utf-8")
    content = content if is_utf8 and not encoding else content.decode(codec).encode()
    encoding_note = (
        f"{name} was read as {codec} text; if its letters come out wrong, give --encoding."
    )
    notes = [encoding_note] * (not (encoding or is_unicode))
    head = list(itertools.islice(io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=""), 100))
    separator, above, header, width = _header(name, head, wanted)
    numeric_share = np.mean([bool(re.fullmatch(r"-?[\d.,]+", cell.strip())) for cell in header])
    require(
        header_fit(header, wanted)[0] or numeric_share < 0.5 or not wanted,
        f"{name} seems to have no header; put a row of column names above its numbers.",
    )
    content, spaced = content[len("".join(head[:above]).encode()) :], f"{separator} "
    padded = spaced in head[above - 1] or (b'"' in content and f'{spaced}"'.encode() in content)
    if separator == " ":  # Two spaces enclose an empty cell if all rows then fit the header.
        plain = _split(content, separator, len(header), above, '"')
        padded = spaced in head[above - 1] or (plain.widths != len(header)).any()
    if padded:
        content = re.sub(f'(?m)("[^"]*")|(^|[{separator}]) +'.encode(), rb"\1\2", content)
    rows = _split(content, separator, width, above, '"')
    if b'"' in content and (line := _lone_quote(content, rows, separator, width)):
        rows, quote = _split(content, separator, width, above, ""), f"Line {line} of {name}"
        require(
            rows.cells.shape[1] == width and '"' not in head[above - 1],
            f'{quote} has a lone quote ("), which would swallow what follows; remove it.',
        )
        notes.append(f'{quote} has a lone quote ("), so all quotes in the file are taken as text.')
    check_size(name, len(rows.cells), len(header))
    header = [""] * _has_row_names(rows, len(header), separator) + header
    for _, extra in rows.cells.iloc[:, len(header) :].items():
        for line in extra.index[extra.str.strip() != ""]:
            raise InputError(
                f"Line {line} of {name} has {rows.widths[line]} cells, and the header "
                f"{len(header)}; put quotes around a cell that holds {separator!r}, or mend it."
            )
    table = under_header(name, rows.cells.iloc[:, : len(header)], header, notes)
    table.shown |= set() if is_unicode else {f"encoding {codec}"}
    table.usual_decimal = None if separator == ";" else "point"
    first, last = table.frame.iloc[:, 0], rows.cells.index[-1]
    short = rows.widths[first.index] < len(header)
    tail = content[content.rfind(b"\n") + 1 :].rpartition(b"\r")[2]
    footnote = rows.widths[last] == 1 and not re.fullmatch(rb"\w\S*", tail)
    unclosed = re.search(f'[{separator}]"[^"]+$'.encode(), tail) and content.count(b'"') % 2
    cut = unclosed or (tail and short.get(last) and not footnote)
    require(not cut, f"Line {last} of {name} is cut short; get a whole copy of the file.")
    # A short row among aligned ones could lack any of its cells. A last one may be a footnote.
    unclear = short & (rows.widths[first.index] > 1) & (first.index != last) & (separator == " ")
    table.refuse(first, unclear, "spaces do not show which cell is empty; write NA in it")
    table.count(first, short, "with too few cells, filled with empty ones")
    table.count(first, rows.breaks[first.index], "with a quoted cell that spans several lines")
    return table


def _encoding_of(content: bytes, habits: Collection[str]) -> str:
    """Detects a file's encoding: Unicode, or a Windows code page.

    A short query file says little about its code page, so if the fitted table had one, no other is
    tried.
    """
    pages = [habit.split()[1] for habit in habits if habit.startswith("encoding ")] or _CODE_PAGES
    options: dict[str, Any] = {"include_encodings": _UNICODE + pages, "no_match_encoding": pages[0]}
    size = _PLAIN_BYTES if content.isascii() else len(content) + 1
    return chardet.detect(content, max_bytes=size, **options)["encoding"] or "utf-8"


def _header(name: str, head: list[str], wanted: Collection[str]) -> tuple[str, int, list[str], int]:
    """Finds the separator and the header row in the first lines of a file.

    Returns the separator, the number of lines up to the header's end, the header's cells, and the
    usual number of cells in a row.
    """
    options = []
    for separator in _SEPARATORS:
        lines = [line.strip() for line in head] if separator == " " else head
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows: list[tuple[int, list[str]]] = []
        with contextlib.suppress(csv.Error):  # The wrong separator can make one huge cell.
            rows += ((reader.line_num, cells) for cells in reader if any(cells))
        for place, (line, cells) in enumerate(rows[:MOST_TITLE_ROWS]):
            if any(cells == earlier for _, earlier in rows[:place]):
                continue  # The rows above a repeat of the header are no title.
            width = statistics.mode([len(row) for _, row in rows[place + 1 :]] or [len(cells)])
            named, filled = header_fit(cells, wanted)
            check_limit(name, "columns", len(cells) * bool(named))
            rank = (named, separator != " " and filled > 1, width - len(cells) in (0, 1), -line)
            options.append(((*rank, filled), (separator, line, cells, max(width, len(cells)))))
    require(options, f"{name} is empty, or is not a table; give a file with a header and rows.")
    return max(options, key=lambda option: option[0])[1]


def _split(body: bytes, separator: str, width: int, above: int, quote: str) -> _Rows:
    """Splits the text under the header into cells, keeping rows that do not have `width` cells.

    `above` is the number of lines before `body`. An empty `quote` turns quoting off.
    """
    ragged: dict[int, list[str]] = {}

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        reader = csv.reader([row.text], delimiter=separator, quotechar=quote or None)
        ragged[row.number] = next(reader)
        return "skip"

    names, parsing = list(map(str, range(width))), arrow_csv.ParseOptions(delimiter=separator)
    parsing.quote_char, parsing.newlines_in_values = quote or False, b'"' in body
    parsing.ignore_empty_lines, data = False, pa.py_buffer(body or b"\n")
    reading = arrow_csv.ReadOptions(column_names=names, block_size=2**23)
    converting = arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    try:
        read = arrow_csv.read_csv(data, reading, parsing, converting)
    except pa.ArrowInvalid:  # Arrow numbers the rows of another width only on a single thread.
        parsing.invalid_row_handler, reading.use_threads, reading.block_size = (
            set_aside,
            False,
            2**26,
        )
        read = arrow_csv.read_csv(data, reading, parsing, converting)
    cells = read.to_pandas(types_mapper=pd.ArrowDtype)
    cells.index = pd.RangeIndex(1, len(cells) + len(ragged) + 1).difference(list(ragged))
    if ragged:
        ragged_cells = pd.DataFrame(itertools.zip_longest(*ragged.values()), columns=list(ragged)).T
        ragged_cells = ragged_cells.rename(columns=str).astype(cells.dtypes.iloc[0])
        cells = pd.concat([cells, ragged_cells]).sort_index().fillna("")
    widths, breaks = pd.Series(width, cells.index), pd.Series(0, cells.index)
    widths.loc[list(ragged)] = np.array(list(map(len, ragged.values())), int)
    if b'"' in body and body.count(b"\n", 0, -1) + 1 != len(cells):
        breaks += sum(column.str.count("\r\n?|\n").to_numpy(int) for _, column in cells.items())
    lines = cells.index + above + (breaks.cumsum() - breaks).to_numpy()
    return _Rows._make(part.set_axis(lines) for part in (cells, widths, breaks))


def _lone_quote(body: bytes, rows: _Rows, separator: str, width: int) -> int | None:
    """Returns the first line with a stray quote that has merged several cells, or None.

    Such a quote is a ditto or inch mark, which the parser took for the start of a quoted cell.
    """
    unclosed = rows.cells.index[-1] if body.count(b'"') % 2 else None
    number = rf"(?m)[{separator}]-?[\d.]+(?:[{separator}]|\r?$)"
    for line, *cells in rows.cells[(rows.breaks > 0) | (rows.widths < width)].itertuples():
        for cell in filter(None, cells):
            first, *others = cell.splitlines()
            swallowed = [*others[:-1], first + others[-1]] if others else []
            whole = sum(text.count(separator) == width - 1 for text in swallowed)
            tabular = whole > 1 and (separator == "\t" or re.search(number, cell))
            tabular = tabular or cell[0] in f"{separator}\r\n"
            has_rows = tabular and 2 * whole > len(swallowed)
            if (
                has_rows
                or (cell == separator and rows.widths[line] < width)
                or (line == unclosed and others)
            ):
                return line
    return None


def _has_row_names(rows: _Rows, named: int, separator: str) -> bool:
    """Tells whether the rows start with names that have no header cell, as R writes them.

    `named` is the number of cells in the header.
    """
    if rows.cells.shape[1] != named + 1 or (rows.widths == named).any():
        return False
    cells = rows.cells[rows.cells["0"] != ""]
    names, before, last = (cells.iloc[:, place] for place in (0, -2, -1))
    # Digits on both sides of the last comma are more likely one number that lacks its quotes.
    split = separator == "," and (before + last).str.fullmatch(r"-?\d+").all()
    return bool(names.is_unique and (last != "").any() and not split)
