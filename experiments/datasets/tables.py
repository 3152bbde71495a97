"""Reads the text tables that come with data sets, whose columns are known."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from experiments.datasets.sources import File
from metadeconf.auto.io.delimited import read_delimited
from metadeconf.auto.io.numbers import as_numbers
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text
from metadeconf.tools import require


def read_columns(file: File, columns: Sequence[str], optional: Sequence[str] = ()) -> pd.DataFrame:
    """Reads columns as stripped text, indexed by line. An absent `optional` column is blank."""
    table = read_delimited(file.name, file.read(), columns)
    require(len(table), f"{file.name} has a header but no rows; replace it with a whole copy.")
    found = [*columns, *filter(table.has, optional)]
    cells = pd.DataFrame({name: as_text(table.cells(name)).astype(str) for name in found})
    return cells.assign(**{name: "" for name in optional if name not in found})


def small_numbers(file: File, cells: pd.Series) -> np.ndarray:
    """Parses numbers below 1,000, in which any comma is a decimal mark. Blanks become NaN."""
    table = Table(file.name, cells.to_frame(), decimal="point")
    values, words = as_numbers(table, cells.str.replace(",", "."))
    table.refuse(cells, words, "give a number, or leave it blank")
    return values
