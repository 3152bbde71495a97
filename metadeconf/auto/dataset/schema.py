"""The `Schema`: which columns a model reads, and how a table's rows become its inputs."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from metadeconf.auto.dataset.compounds import ResultSettings, read_molecules
from metadeconf.auto.dataset.embeddings import spread_lists
from metadeconf.auto.dataset.encoders import EncodedColumn
from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.dataset.features import CategoryColumn, Column, NumberColumn
from metadeconf.auto.dataset.groupings import Grouping
from metadeconf.auto.dataset.pictures import load_images
from metadeconf.auto.dataset.settings import NONE
from metadeconf.auto.dataset.times import TimeColumn
from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.table import Table, header_key
from metadeconf.base.codec import Stored
from metadeconf.base.errors import require
from metadeconf.base.phrases import listed
from metadeconf.sources.molecules import BITS

# The name that a column without a header gets, as in pandas.
_UNNAMED = r"Unnamed: \d+"
# Long tables are read on a few threads, since Arrow and NumPy release the GIL. Both numbers are
# rules of thumb.
_READING_THREADS, _MANY_ROWS = 3, 20_000
# Columns are joined in blocks of this many rows, a round number that suits the CPU's cache.
_ROWS_AT_ONCE = 2048
# The schema's field for each kind of column, in the order in which rows store them.
_KINDS: dict[str, type] = {
    "times": TimeColumn,
    "numbers": NumberColumn,
    "encoded": EncodedColumn,
    "categories": CategoryColumn,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Schema(Stored):
    """Describes a model's input columns, and converts a table's rows to inputs in two steps.

    `read` turns a table into compact "stored rows", in which a category is one index and a
    fingerprint is packed into bytes. `inputs` expands a batch of those to what predictors see. Both
    forms hold the times, then the numbers, the encoded columns, the categories and the fingerprint.
    The codes of any groupings follow, beyond the inputs that `row_shape` counts. A schema of images
    has no other columns.

    Attributes:
        smiles: The column of molecules, if there is one.
        image_size: The side of images that are stored and used as pixels, with no encoder.
        habits: The conventions that the fitted table showed, such as "day first". They settle
            ambiguous cells in new tables.
        missing, date_format: Those options as the fitted table was read with them.
        lists: The columns that hold a list in each cell, and the lists' length.
        standard_molecules: Whether a fingerprint is the parent molecule's, with stereochemistry.
        whites: The pixel value of white in images of more than 8 bits, by image mode. With None,
            each image is scaled separately.
        known: The digest of the `KnownResults` that were fitted on, if there are any. Each row's
            index in its `Compounds` then comes last of all.
        result_settings: How the `KnownResults` are summarised.
    """

    times: Sequence[TimeColumn] = ()
    numbers: Sequence[NumberColumn] = ()
    categories: Sequence[CategoryColumn] = ()
    smiles: str | None = None
    image_size: int | None = None
    habits: Sequence[str] = ()
    missing: Sequence[str] | None = None
    lists: dict[str, int] = dataclasses.field(default_factory=dict)
    standard_molecules: bool = False
    whites: dict[str, float] | None = None
    encoded: Sequence[EncodedColumn] = ()
    known: str | None = None
    result_settings: ResultSettings = dataclasses.field(default_factory=ResultSettings, repr=False)
    date_format: str | None = dataclasses.field(default=None, repr=False)

    # Equal schemas share their compiled programs.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    @functools.cached_property
    def _text(self) -> str:
        return repr((self, self.groupings, [column.ordered for column in self.categories]))

    @property
    def _columns(self) -> list[Column]:
        return [*self.times, *self.numbers, *self.encoded, *self.categories]

    @property
    def _quantities(self) -> int:
        """Returns the number of inputs that come before the categories."""
        return sum(column.width for column in self._columns[: -len(self.categories) or None])

    @property
    def groupings(self) -> list[Grouping]:
        columns: list[NumberColumn | CategoryColumn] = [*self.numbers, *self.categories]
        return [column.grouping for column in columns if column.grouping]

    @property
    def first_code(self) -> int:
        """Returns the index at which the groupings' codes begin in a stored row."""
        return self._quantities + len(self.categories) + self.bits // 8

    @property
    def reads_images(self) -> bool:
        return bool(self.image_size) or any(column.image_size for column in self.encoded)

    @property
    def absolute_times(self) -> list[int]:
        """Returns the index of each time column's first input, the standardised time."""
        return [self.places[column.name][0] for column in self.times]

    @property
    def relative_times(self) -> list[int]:
        """Returns the index of each time column's second input, the time since a task's origin."""
        return [place + 1 for place in self.absolute_times]

    @property
    def order(self) -> TimeColumn | None:
        """Returns the `--order` column, if it is an input."""
        return next((column for column in self.times if column.orders), None)

    def with_encoder(self, name: str | None) -> "Schema":
        """Returns a copy that finds the same encoder under another name, if one is given."""
        if name is None:
            return self
        require(self.encoded, "The model was fitted without an encoder; leave out --encoder.")
        require(name != NONE, "The model needs the encoder that it was fitted with, and not none.")
        moved = [
            dataclasses.replace(column, encoder=name, revision=None) for column in self.encoded
        ]
        return dataclasses.replace(self, encoded=moved)

    def inputs_of(self, names: Iterable[str]) -> list[int]:
        """Returns the sorted indices of the inputs that come from the named columns."""
        return sorted(place for name in names for place in self.places[name])

    def stored_places(self, name: str) -> list[int]:
        """Returns the indices that a column takes up in a stored row, with any grouping's code."""
        start, names = self._quantities, [column.name for column in self.categories]
        grouped = [grouping.name for grouping in self.groupings]
        code = [self.first_code + grouped.index(name)] if name in grouped else []
        if name in names:
            return [start + names.index(name), *code]
        if name == self.smiles:
            return [*range(start + len(names), self.first_code), *[-1] * bool(self.known)]
        return [*self.places[name], *code]

    @functools.cached_property
    def places(self) -> dict[str, range]:
        """Maps each column's name to the indices of its inputs."""
        widths = {column.name: column.width for column in self._columns}
        widths |= {self.smiles: BITS} if self.smiles else {}
        ends = np.cumsum(list(widths.values()), dtype=int).tolist()
        return {
            name: range(end - widths[name], end) for name, end in zip(widths, ends, strict=True)
        }

    @property
    def row_shape(self) -> tuple[int, ...]:
        if self.image_size:
            return self.image_size, self.image_size, 3
        return (sum(map(len, self.places.values())),)

    @property
    def bits(self) -> int:
        """Returns the number of fingerprint bits, which are the last inputs."""
        return BITS if self.smiles else 0

    def read(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """Converts a table to stored rows, and marks the usable ones: all but unparsed SMILES."""
        if self.image_size:
            return load_images(table, self.image_size, self.whites), np.ones(len(table), bool)
        if self.reads_images:
            return self.encoded[0].read(table, self.whites), np.ones(len(table), bool)
        for name, length in self.lists.items():
            if table.has(name):
                spread_lists(table, name, length)
        optional = self.order and self.order.name
        missing = [name for name in self.places if not table.has(name) and name != optional]
        require(
            not missing,
            f"{table.name} lacks the input columns {listed(missing)}; its columns are "
            f"{listed(table.frame.columns)}. Add them, with empty cells where a value is unknown, "
            "or fit again with those columns in --ignore.",
        )
        packed, usable = read_molecules(table, self.smiles, self.standard_molecules)
        columns = [column.read(table) for column in self._columns]
        codes = [grouping.read(table) for grouping in self.groupings]
        return np.hstack([*columns, packed, *codes], dtype=np.float32), usable

    def comparable(self, table: Table, stored: np.ndarray) -> tuple[np.ndarray, list[list[bytes]]]:
        """Returns what a digest of the data is made from, which is the same on every machine.

        That is the stored rows without the encoded columns, and hashes of those columns' cells. An
        encoder's outputs will not do, since machines round them differently.
        """
        if not self.encoded:
            return stored, []
        places = self.inputs_of(column.name for column in self.encoded)
        return np.delete(stored, places, axis=1), [
            column.contents(table) for column in self.encoded
        ]

    def varies(self, stored: np.ndarray) -> np.ndarray:
        """Marks the inputs that these stored rows can teach a model about.

        It leaves out constant numbers, levels that never occur and unused flags for missing times.
        """
        marks = np.ones(self.row_shape, bool)
        for column in self.times:
            gaps = slice(self.places[column.name][1] + 1, self.places[column.name].stop)
            marks[gaps] = stored[:, gaps].any(0)
        numbers = self.inputs_of(column.name for column in self.numbers)
        marks[numbers] = np.ptp(stored, axis=0)[numbers] > 0
        for category in self.categories:
            codes = stored[:, self.stored_places(category.name)[0]]
            marks[self.places[category.name]] = np.isin(np.arange(category.width), codes)
        return marks

    def inputs(self, stored: Any, episodes: Episodes) -> Episodes:
        """Replaces the row numbers in `episodes` by inputs. It takes NumPy or JAX arrays."""
        support, query = (stored[rows.x] for rows in episodes)
        mask = episodes.support.mask

        def with_times(rows: Any) -> Any:
            if not self.times:
                return rows
            parts = []
            for column, start in zip(self.times, self.absolute_times, strict=True):
                times, support_times = (
                    side[..., start : start + column.width] for side in (rows, support)
                )
                parts += [column.inputs(times, support_times, mask), times[..., 2:]]
            parts.append(rows[..., sum(column.width for column in self.times) :])
            return rows.__array_namespace__().concatenate(parts, axis=-1)

        def decoded(rows: Any) -> Any:
            x = self.decode(with_times(rows))
            if not (self.groupings or self.known):
                return x
            return x.__array_namespace__().concatenate([x, rows[..., self.first_code :]], axis=-1)

        return Episodes._make(
            rows._replace(x=decoded(x)) for rows, x in zip(episodes, (support, query), strict=True)
        )

    def decode(self, stored: Any) -> Any:
        """Expands stored rows: one-hot encodes the categories and unpacks the fingerprint."""
        if self.image_size:
            return stored
        xp = stored.__array_namespace__()
        start = self._quantities
        widths = np.array([column.width for column in self.categories], int)
        owners = np.repeat(np.arange(len(widths)), widths)
        levels = np.arange(len(owners)) - (np.cumsum(widths) - widths)[owners]
        packed = stored[..., start + len(widths) :][..., : self.bits // 8]
        bits = xp.unpackbits(packed.astype(np.uint8), axis=-1)
        ordered = np.array([column.ordered for column in self.categories], bool)[owners]
        codes = stored[..., start + owners]
        hot = (codes == levels) | ((codes > levels) & ordered) if ordered.any() else codes == levels
        parts = [stored[..., :start], hot, bits]
        return xp.concatenate(parts, axis=-1, dtype=np.float32)

    def __str__(self) -> str:
        if self.image_size:
            return f"images, at {self.image_size}×{self.image_size} in colour"
        if self.reads_images:
            return f"images, at {self.encoded[0].image_size} pixels, {self.encoded[0].credit}"
        quantities: list[TimeColumn | NumberColumn] = [*self.times, *self.numbers]
        kinds = {
            "numbers": [column.name for column in quantities if not column.dates],
            "dates": [column.name for column in quantities if column.dates],
            "categories": [column.name for column in self.categories],
            "with an effect for each level,": [grouping.name for grouping in self.groupings],
            "molecules": [self.smiles] if self.smiles else [],
        }
        parts = [f"{kind} {listed(names)}" for kind, names in kinds.items() if names]
        if texts := [column.name for column in self.encoded]:
            parts.append(f"text {listed(texts)}, {self.encoded[0].credit}")
        return "; ".join(parts)


def infer_schema(
    table: Table,
    names: Collection[str],
    recognise: Callable[[str], tuple[Column, np.ndarray] | str],
    smiles: str | None,
    packed: np.ndarray,
) -> tuple[Schema, np.ndarray]:
    """Infers the schema of the columns `names`, and returns it with the table's stored rows.

    `recognise` gives a column and its stored values, or the reason to leave it out. `packed` has
    the fingerprints of the `smiles` column.
    """
    found, left_out = [], defaultdict(list)
    ordered = sorted(names, key=header_key)  # So that the file's order does not matter.
    earlier = len(table.notes)

    def recognise_if_named(name: str) -> tuple[Column, np.ndarray] | str:
        return "without a header" if re.fullmatch(_UNNAMED, name) else recognise(name)

    with ThreadPoolExecutor(_READING_THREADS if len(table) > _MANY_ROWS else 1) as pool:
        for name, recognised in zip(ordered, pool.map(recognise_if_named, ordered), strict=True):
            if isinstance(recognised, str):
                left_out[recognised].append(name)
                table.left_out.append(name)
            else:
                found.append(recognised)
    table.notes[earlier:] = sorted(table.notes[earlier:])  # The threads add them in any order.
    table.notes += [
        f"Not an input, as it is {why}: {listed(columns_left_out)}."
        for why, columns_left_out in left_out.items()
    ]
    require(found or smiles, f"{table.name} has no column to predict from. {' '.join(table.notes)}")
    found.sort(key=lambda pair: list(_KINDS.values()).index(type(pair[0])))
    columns: dict[str, Any] = {
        name: [column for column, _ in found if isinstance(column, kind)]
        for name, kind in _KINDS.items()
    }
    schema = Schema(
        **columns,
        smiles=smiles,
        habits=sorted(table.shown),
        missing=table.missing,
        date_format=table.date_format,
        standard_molecules=True,
    )
    check_limit(
        "With one for each category, the input", "inputs", schema.row_shape[0], "use --ignore"
    )
    codes = [grouping.read(table) for grouping in schema.groupings]
    return schema, _side_by_side([*(stored for _, stored in found), packed, *codes])


def _side_by_side(columns: list[np.ndarray]) -> np.ndarray:
    """Stacks columns horizontally, in blocks of rows that stay in the CPU's cache for speed."""
    joined = np.empty((len(columns[0]), sum(column.shape[1] for column in columns)), np.float32)
    for start in range(0, len(joined), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        np.concatenate([column[rows] for column in columns], axis=1, out=joined[rows])
    return joined
