"""Reads CSV and TSV text. Every cell stays text."""

import codecs
import csv
import io
import itertools
from collections.abc import Collection, Iterator
from typing import TextIO

import charset_normalizer
import pandas as pd
import pyarrow as pa

from metadeconf.auto.io.limits import check_limit, check_size
from metadeconf.auto.io.table import MOST_TITLE_ROWS, Table, counted, header_fit, with_header
from metadeconf.errors import InputError, require

_SEPARATORS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# Python's strings take ten times the memory of Arrow's, so few exist at a time.
_CELLS_AT_ONCE = 500_000


def read_delimited(name: str, content: bytes, wanted: Collection[str]) -> Table:
    """The header is the first row that names the most of the `wanted` columns."""
    lines = max(content.count(b"\n"), content.count(b"\r"))
    check_limit(name, "rows", lines - MOST_TITLE_ROWS)
    text, encoding = _decoded(name, content)
    separator, titles, header = _header(name, text, wanted)
    check_size(name, lines - MOST_TITLE_ROWS, len(header))
    rows = _Rows(name, text, separator, titles, header)
    stream, chunks = iter(rows), []
    while chunk := list(itertools.islice(stream, _CELLS_AT_ONCE // len(header))):
        chunks.append([pa.array(cells, pa.string()) for cells in zip(*chunk, strict=True)])
    columns = [
        pd.Series(pd.arrays.ArrowExtensionArray(pa.chunked_array(parts, pa.string())))
        for parts in ([chunk[place] for chunk in chunks] for place in range(len(header)))
    ]
    require(
        rows.lines[-1:] != rows.short[-1:] or not rows.short or rows.ends_with_newline,
        f"Line {max(rows.short, default=0)} of {name} is cut short; get a whole copy of the file.",
    )
    notes = [f"{name} was read as Windows-1252 text."] if encoding == "cp1252" else []
    for found, what in (
        (rows.short, "with too few cells, filled with empty ones"),
        (rows.headers, "repeating the header, skipped"),
    ):
        if found:
            notes.append(f"{name}: {counted(len(found), 'row')} {what}; first at row {found[0]}.")
    usual = None if separator == ";" else "point"
    return Table(name, with_header(columns, header, rows.lines), notes, usual_decimal=usual)


def _decoded(name: str, content: bytes) -> tuple[TextIO, str]:
    # A table of SMILES or codes looks like noise, so no amount of noise rules an encoding out.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=1e9, preemptive_behaviour=False
    )
    # Valid UTF-8 is no accident, though a short file may look better in Windows-1252.
    match = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if match is None:
        raise InputError(f"{name} is not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8.")
    recoded = io.BytesIO(match.output().removeprefix(codecs.BOM_UTF8))
    return io.TextIOWrapper(recoded, "utf-8", newline=""), match.encoding


def _header(name: str, text: TextIO, wanted: Collection[str]) -> tuple[str, int, list[str]]:
    """The separator, the lines up to the header's end, and the header."""
    head = list(itertools.islice(text, MOST_TITLE_ROWS))
    text.seek(0)
    options = []
    for separator in _SEPARATORS:
        reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
        try:
            for cells in reader:
                if any(cells):
                    rank = (header_fit(cells, wanted), -reader.line_num, len(cells))
                    options.append((rank, (separator, reader.line_num, cells)))
        except csv.Error:  # The wrong separator can make one huge cell of a wide row.
            continue
    require(options, f"{name} is empty, or is not a table; give a file with a header and rows.")
    return max(options, key=lambda option: option[0])[1]


class _Rows:
    """Yields rows as wide as the header, and keeps the line on which each one ended."""

    def __init__(
        self, name: str, text: TextIO, separator: str, skipped: int, header: list[str]
    ) -> None:
        self._name, self._text, self._skipped, self._header = name, text, skipped, header
        self._separator = separator
        self.lines: list[int] = []
        self.short: list[int] = []
        self.headers: list[int] = []
        self.ends_with_newline = True

    def __iter__(self) -> Iterator[list[str]]:
        width, line = len(self._header), self._skipped
        reader = csv.reader(
            self._body(), delimiter=self._separator, skipinitialspace=True, strict=True
        )
        try:
            for cells in reader:
                end = self._skipped + reader.line_num
                if any(map(str.strip, cells[width:])):
                    raise csv.Error(f"it has {len(cells)} cells, and the header {width}")
                line = end
                if cells == self._header:
                    self.headers.append(line)
                elif any(map(str.strip, cells)):
                    if len(cells) < width:
                        self.short.append(line)
                    self.lines.append(line)
                    yield cells if len(cells) == width else (cells + [""] * width)[:width]
        except csv.Error as error:
            raise InputError(
                f"Line {line + 1} of {self._name} is cut short or is not a row of the table: "
                f"{error}. Mend or remove that line."
            ) from None

    def _body(self) -> Iterator[str]:
        line = "\n"
        for line in itertools.islice(self._text, self._skipped, None):
            yield line
        self.ends_with_newline = line.endswith(("\n", "\r"))
