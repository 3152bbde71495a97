"""Opens a table of any supported kind."""

import gzip
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from metadeconf.auto.io.binary import read_arrays, read_parquet
from metadeconf.auto.io.delimited import read_delimited
from metadeconf.auto.io.frames import is_frame, read_frame
from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.statistical import READERS, read_statistical
from metadeconf.auto.io.table import MOST_TITLE_ROWS, Table
from metadeconf.base.errors import InputError, require, require_choice
from metadeconf.base.files import files_under, local_path
from metadeconf.base.phrases import counted, listed
from metadeconf.sources.images import is_image

# A path, or a frame of pandas, polars or Arrow.
Source: TypeAlias = Any
DECIMALS = ("point", "comma")
# The columns of the table that stands for a folder of images.
FILE, CLASS = "file", "class"
# The highest compression ratio that gzip's DEFLATE can reach: 258 bytes in 2 bits.
_BEST_RATIO = 1032
# What the readers of these formats raise on a damaged file. XML errors are SyntaxErrors.
_DAMAGE = (OSError, ValueError, KeyError, EOFError, SyntaxError, zlib.error, zipfile.BadZipFile)


class Dialect(NamedTuple):
    """What the user said about a table's notation, and the fitted table's `habits`.

    Apart from the text `encoding`, the fields are as in `Table`.
    """

    decimal: str | None = None
    encoding: str | None = None
    date_format: str | None = None
    missing: Sequence[str] | None = None
    habits: Collection[str] = ()

    def check(self) -> None:
        """Refuses a decimal mark, an encoding or a date format that is not valid."""
        if self.decimal is not None:
            require_choice("decimal mark", self.decimal, DECIMALS)
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, TypeError) as error:
            raise InputError(
                f"--encoding is {self.encoding!r}; give one such as cp1250."
            ) from error
        try:
            require(self.date_format is None or "%" in self.date_format, "It has no field.")
            if self.date_format:
                pd.to_datetime(["?"], format=self.date_format, errors="coerce")
        except (ValueError, TypeError, re.error) as error:
            advice = "give one such as %d/%m/%y"
            raise InputError(f"--date-format is {self.date_format!r}; {advice}.") from error


def open_table(
    source: Source, role: str, wanted: Collection[str], dialect: Dialect | None = None
) -> Table:
    """Reads a file, a folder of images or a frame as a `Table`.

    `role` names a frame in messages, and the `wanted` columns help to find the header.
    """
    (dialect := dialect or Dialect()).check()
    require(
        is_frame(source) or isinstance(source, str | os.PathLike),
        f"{role} is a {type(source).__name__}; give a path, a DataFrame or an Arrow Table.",
    )
    if is_frame(source):
        table = read_frame(source, role, wanted)
    else:
        table = _read_path(local_path(source), wanted, dialect)
    table.decimal, _, table.date_format, table.missing, table.habits = dialect
    return table


def _read_path(path: Path, wanted: Collection[str], dialect: Dialect) -> Table:
    """Reads a path with the reader for its ending. A damaged file raises `InputError`."""
    require(path.exists(), f"There is no file or folder {path}; check the path.")
    if path.is_dir():
        return _read_image_folder(path)
    readers: dict[str, Callable[[], Table]] = {
        **dict.fromkeys(
            ("csv", "tsv", "txt", "tab", "dat"), lambda: _read_text(path, wanted, dialect)
        ),
        "parquet": lambda: read_parquet(path),
        "xlsx": lambda: _read_xlsx(path, wanted),
        "npz": lambda: read_arrays(path),
        **dict.fromkeys(READERS, lambda: read_statistical(path, dialect.encoding)),
    }
    ending = path.name.lower().removesuffix(".gz").rpartition(".")[2]
    require(
        ending in readers,
        f"{path} is not of a kind that can be read; save it as .{', .'.join(readers)}.",
    )
    try:
        check_limit(str(path), "bytes", path.stat().st_size)
        return readers[ending]()
    except InputError:
        raise
    except (*_DAMAGE, pa.ArrowException) as error:
        remedy = "Give its --encoding" if isinstance(error, UnicodeError) else "Save it again"
        raise InputError(f"Cannot read {path} as .{ending}: {error}. {remedy}.") from error


def _read_xlsx(path: Path, wanted: Collection[str]) -> Table:
    """Reads an xlsx file, importing openpyxl only when it is needed."""
    from metadeconf.auto.io.workbooks import read_workbook  # Slow to import.

    return read_workbook(path, wanted)


def _read_image_folder(folder: Path) -> Table:
    """Returns a row for each image. Its class is the path of the folder that holds it."""
    names: list[str] = []
    for path in files_under(folder):
        names.append(path.relative_to(folder).as_posix())
        check_limit(str(folder), "images", len(names))
    images = sorted(name for name in names if is_image(folder / name))
    require(images, f"{folder} holds no images; give a table, or an image folder for each class.")
    frame = pd.DataFrame({FILE: images, CLASS: [name.rpartition("/")[0] for name in images]})
    others = sorted(set(names) - set(images))
    note = f"{folder}: {counted(len(others), 'file')} of other kinds, skipped: {listed(others)}."
    return Table(str(folder), frame.set_axis(frame.index + 1), [note] * bool(others), folder=folder)


def _read_text(path: Path, wanted: Collection[str], dialect: Dialect) -> Table:
    """Reads a text table, which may be gzipped, after checking its size against the limits."""
    packed, size, lines = path.suffix.lower() == ".gz", 0, 0
    if packed:  # Its last bytes state the size, which would take a while to count.
        stated = int(np.fromfile(path, "<u4", offset=max(path.stat().st_size - 4, 0)).sum())
        possible = stated < _BEST_RATIO * path.stat().st_size
        check_limit(f"Unless it is cut short, {path}", "bytes", stated * possible)
    with gzip.open(path) if packed else path.open("rb") as file:
        while part := file.read(2**22):  # Nothing is kept until it is known to be within limits.
            size, lines = size + len(part), lines + (part.count(b"\n") or part.count(b"\r"))
            check_limit(f"Unpacked, {path}", "bytes", size)
            check_limit(str(path), "rows", lines - MOST_TITLE_ROWS)
        file.seek(0)
        return read_delimited(str(path), file.read(), wanted, dialect.encoding, dialect.habits)
