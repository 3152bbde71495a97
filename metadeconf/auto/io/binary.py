"""Reads Parquet and npz files, once it is known that they do not unpack to more than the limits."""

import math
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
from pyarrow import parquet

from metadeconf.auto.io.frames import as_pandas
from metadeconf.auto.io.limits import check_limit, check_size
from metadeconf.auto.io.table import Table
from metadeconf.base.errors import require

# A Parquet file's text is measured in about this many batches, so that each is a small part of it.
# The count is a rule of thumb.
_BATCHES = 4000


def read_parquet(path: Path) -> Table:
    """Reads a Parquet file, after checking its unpacked size against the limits."""
    with parquet.ParquetFile(path) as file:
        name, metadata = f"Unpacked, {path}", file.metadata
        check_size(str(path), metadata.num_rows, metadata.num_columns)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = [group.column(place) for group in groups for place in range(metadata.num_columns)]
        check_limit(name, "cells", sum(chunk.num_values for chunk in chunks))
        check_limit(name, "bytes", sum(chunk.total_uncompressed_size for chunk in chunks))
        # Repeated text is stored once, so only reading it, a little at a time, tells its size.
        text_columns = list(
            {chunk.path_in_schema for chunk in chunks if "BYTE_ARRAY" in chunk.physical_type}
        )
        size = 0
        for batch in (
            file.iter_batches(metadata.num_rows // _BATCHES + 1, None, text_columns, False)
            if text_columns
            else ()
        ):
            check_limit(name, "bytes", size := size + batch.get_total_buffer_size())
        frame = as_pandas(file.read())
    return Table(str(path), frame.set_axis(range(1, len(frame) + 1)))


def read_arrays(path: Path) -> Table:
    """Reads an npz file as a table.

    An array `[rows]` is a column, and an array `x` of `[rows, width]` gives the columns x_0, x_1,
    ...
    """
    with zipfile.ZipFile(path) as archive:
        check_limit(
            f"Unpacked, {path}", "bytes", sum(entry.file_size for entry in archive.filelist)
        )
        shapes = {member: _shape(archive, member) for member in archive.namelist()}
    rows = {shape[0] for shape in shapes.values()}
    require(len(rows) == 1, f"The arrays of {path} need an entry for each row: {shapes}.")
    check_size(str(path), rows.pop(), sum(math.prod(shape[1:]) for shape in shapes.values()))
    parts = []
    with np.load(path, allow_pickle=False) as arrays:
        for name, array in arrays.items():
            block = array if array.ndim == 2 else array[:, None]
            block = np.strings.decode(block, "utf-8") if block.dtype.kind == "S" else block
            part = pd.DataFrame(block.astype(np.float32) if block.dtype == np.float16 else block)
            parts.append(part.add_prefix(f"{name}_") if part.shape[1] > 1 else part[0].rename(name))
    return Table(str(path), pd.concat(parts, axis=1))


def _shape(archive: zipfile.ZipFile, member: str) -> tuple[int, ...]:
    """Reads an array's shape from its npy header, and refuses one that cannot serve as columns."""
    name, npy = f"{member} in {archive.filename}", np.lib.format
    with archive.open(member) as file:
        is_version_1 = npy.read_magic(file)[0] == 1
        shape, _, dtype = (
            npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        )(file)
    require(not dtype.hasobject, f"{name} holds Python objects; save text with .astype(str).")
    require(
        len(shape) in (1, 2) and dtype.kind in "biufSUMm",
        f"{name} is {dtype} of shape {list(shape)}; give numbers or text, [rows] or [rows, width].",
    )
    check_limit(name, "bytes", math.prod(shape) * dtype.itemsize)
    return shape
