"""Opens a table of any supported kind."""

import gzip
import os
import zipfile
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from metadeconf.auto.io.delimited import read_delimited
from metadeconf.auto.io.limits import MOST, check_limit, check_size
from metadeconf.auto.io.pictures import list_images
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.workbooks import read_workbook
from metadeconf.errors import InputError, require, require_choice

Source: TypeAlias = pd.DataFrame | str | os.PathLike[str]
DECIMALS = ("point", "comma")
# What the readers of these formats raise on a damaged file. XML errors are SyntaxErrors.
_DAMAGE = (
    ValueError,
    KeyError,
    EOFError,
    SyntaxError,
    zlib.error,
    zipfile.BadZipFile,
    pa.ArrowException,
)


def open_table(source: Source, role: str, wanted: Collection[str], decimal: str | None) -> Table:
    """`role` names a DataFrame in messages, and the `wanted` columns help to find the header."""
    if isinstance(source, pd.DataFrame):
        check_size(role, *source.shape)
        table = Table(role, source.rename(columns=str))
    else:
        require(
            isinstance(source, str | os.PathLike),
            f"{role} is a {type(source).__name__}; give a pandas DataFrame or a path.",
        )
        table = _read(Path(source).expanduser(), wanted)
    if decimal is not None:
        require_choice("decimal mark", decimal, DECIMALS)
    table.decimal = decimal
    for name, cells in table.frame.select_dtypes(object, exclude="string").items():
        require(
            not any(map(pd.api.types.is_list_like, cells)),
            f"The column {name!r} of {table.name} holds lists; give each entry a column of its "
            "own, or save the arrays as .npz.",
        )
    return table


def _read(path: Path, wanted: Collection[str]) -> Table:
    require(path.exists(), f"There is no file or folder {path}; check the path.")
    if path.is_dir():
        return list_images(path)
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
    except (OSError, *_DAMAGE) as error:
        raise InputError(f"Cannot read {path} as .{ending}: {error}. Save it again.") from error


def _text(path: Path, wanted: Collection[str]) -> Table:
    if path.suffix.lower() != ".gz":
        return read_delimited(str(path), path.read_bytes(), wanted)
    with gzip.open(path) as file:
        content = file.read(MOST["bytes"] + 1)
    check_limit(str(path), "bytes", len(content))
    return read_delimited(str(path), content, wanted)


def _parquet(path: Path, wanted: Collection[str]) -> Table:
    with parquet.ParquetFile(path) as file:
        check_size(str(path), file.metadata.num_rows, file.metadata.num_columns)
        # pandas' notes would turn stored columns into an index, and hide them.
        frame = file.read().to_pandas(ignore_metadata=True, types_mapper=_NULLABLE.get)
    frame = frame.drop(columns="__index_level_0__", errors="ignore")
    return Table(str(path), frame.set_axis(range(1, len(frame) + 1)))


def _workbook(path: Path, wanted: Collection[str]) -> Table:
    with zipfile.ZipFile(path) as archive:
        check_limit(str(path), "bytes", sum(member.file_size for member in archive.infolist()))
    return read_workbook(path, wanted)


def _arrays(path: Path, wanted: Collection[str]) -> Table:
    """An array `[rows]` is a column, and an array `x` of `[rows, width]` is x_0, x_1, ..."""
    with zipfile.ZipFile(path) as archive:
        shapes = {}
        for member in archive.namelist():
            with archive.open(member) as file:
                shapes[member.removesuffix(".npy")] = _shape(f"{member} in {path}", file)
    require(
        len({shape[0] for shape in shapes.values()}) == 1,
        f"The arrays of {path} need an entry for each row, but their shapes are {shapes}.",
    )
    rows = next(iter(shapes.values()))[0]
    check_size(str(path), rows, sum(int(np.prod(shape[1:])) for shape in shapes.values()))
    parts = []
    with np.load(path, allow_pickle=False) as arrays:
        for name, array in arrays.items():
            block = array if array.ndim == 2 else array[:, None]
            block = np.strings.decode(block, "utf-8") if block.dtype.kind == "S" else block
            block = block.astype(np.float32) if block.dtype == np.float16 else block
            width = block.shape[1]
            names = [name] if width == 1 else [f"{name}_{place}" for place in range(width)]
            parts.append(pd.DataFrame(block, columns=names))
    return Table(str(path), pd.concat(parts, axis=1))


def _shape(name: str, file: IO[bytes]) -> tuple[int, ...]:
    version, _ = np.lib.format.read_magic(file)
    read = (
        np.lib.format.read_array_header_1_0 if version == 1 else np.lib.format.read_array_header_2_0
    )
    shape, _, dtype = read(file)
    require(not dtype.hasobject, f"{name} holds Python objects; save text with .astype(str).")
    require(
        len(shape) in (1, 2) and dtype.kind in "biufSUM",
        f"{name} is {dtype} of shape {list(shape)}; give numbers or text, [rows] or [rows, width].",
    )
    return shape


# Whole numbers would become floats beside a missing one, and long ids would lose digits.
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
_READERS: dict[str, Callable[[Path, Collection[str]], Table]] = {
    "csv": _text,
    "tsv": _text,
    "txt": _text,
    "parquet": _parquet,
    "xlsx": _workbook,
    "npz": _arrays,
}
