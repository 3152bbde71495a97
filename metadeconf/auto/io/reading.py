"""Opens a table of any supported kind."""

import gzip
import os
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from metadeconf.auto.io.binary import read_arrays, read_parquet
from metadeconf.auto.io.delimited import read_delimited
from metadeconf.auto.io.limits import check_limit, check_size
from metadeconf.auto.io.table import MOST_TITLE_ROWS, Table, header_key
from metadeconf.auto.io.workbooks import read_workbook
from metadeconf.base.errors import InputError, require, require_choice
from metadeconf.base.files import files_under, local_path
from metadeconf.base.phrases import counted, listed
from metadeconf.data.images import is_image

Source: TypeAlias = pd.DataFrame | str | os.PathLike[str]
DECIMALS = ("point", "comma")
FILE, CLASS = "file", "class"
_BEST_RATIO = 1032  # Of gzip.
# What the readers of these formats raise on a damaged file. XML errors are SyntaxErrors.
_DAMAGE = (OSError, ValueError, KeyError, EOFError, SyntaxError, zlib.error, zipfile.BadZipFile)


def open_table(source: Source, role: str, wanted: Collection[str], decimal: str | None) -> Table:
    """Reads a table.

    `role` names a DataFrame in messages, and the `wanted` columns help to find the header.
    """
    if decimal is not None:
        require_choice("decimal mark", decimal, DECIMALS)
    require(
        isinstance(source, pd.DataFrame | str | os.PathLike),
        f"{role} is a {type(source).__name__}; give a pandas DataFrame or a path.",
    )
    is_frame = isinstance(source, pd.DataFrame)
    table = _frame(source, role, wanted) if is_frame else _file(local_path(source), wanted)
    table.decimal = decimal
    return table


def _frame(frame: pd.DataFrame, role: str, wanted: Collection[str]) -> Table:
    """A level of the index counts as a column if it is `wanted`."""
    check_size(role, *frame.shape)
    require(
        frame.columns.nlevels == 1,
        f"{role} has {frame.columns.nlevels} levels of column names; flatten them, as in "
        "frame.columns = ['_'.join(filter(None, names)) for names in frame.columns].",
    )
    frame = frame.rename(columns=str)
    lacking = set(map(header_key, wanted)) - set(map(header_key, frame.columns))
    levels = [name for name in frame.index.names if name and header_key(str(name)) in lacking]
    return Table(
        role, frame.assign(**{str(name): frame.index.get_level_values(name) for name in levels})
    )


def _file(path: Path, wanted: Collection[str]) -> Table:
    require(path.exists(), f"There is no file or folder {path}; check the path.")
    if path.is_dir():
        return _images(path)
    ending = path.name.lower().removesuffix(".gz").rpartition(".")[2]
    require(
        ending in _READERS,
        f"{path} is not of a kind that can be read; save it as .{', .'.join(_READERS)}.",
    )
    try:
        check_limit(str(path), "bytes", path.stat().st_size)
        return _READERS[ending](path, wanted)
    except InputError:
        raise
    except (*_DAMAGE, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as .{ending}: {error}. Save it again.") from error


def _images(folder: Path) -> Table:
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


def _text(path: Path, wanted: Collection[str]) -> Table:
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
        return read_delimited(str(path), file.read(), wanted)


_READERS = dict.fromkeys(("csv", "tsv", "txt", "tab", "dat"), _text)
_READERS |= {"parquet": read_parquet, "xlsx": read_workbook, "npz": read_arrays}
