"""Which columns a model reads, and how a table becomes its inputs."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metadeconf.auto.dataset.features import CategoryColumn, NumberColumn, recognise
from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.pictures import load_images
from metadeconf.auto.io.table import Table, header_key, listed
from metadeconf.auto.io.text import as_text
from metadeconf.data.molecules import BITS, fingerprints, unpacked
from metadeconf.errors import require

_UNNAMED = r"Unnamed: \d+"
# Fewer fingerprints are quick to compute, and would only litter the cache.
_CACHED_ROWS = 10_000


# Hashed by identity, so that `decode` can be compiled for it.
@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """Rows are stored compactly, and `decode` makes inputs of them. Both hold the numbers, then
    the categories, then the fingerprint. Images come alone, and are stored as they are used."""

    numbers: Sequence[NumberColumn] = ()
    categories: Sequence[CategoryColumn] = ()
    smiles: str | None = None
    image_size: int | None = None
    habits: Sequence[str] = ()

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Schema":
        numbers = [NumberColumn(**column) for column in stored["numbers"]]
        categories = [CategoryColumn(**column) for column in stored["categories"]]
        return cls(numbers, categories, stored["smiles"], stored["image_size"], stored["habits"])

    @property
    def _columns(self) -> list[NumberColumn | CategoryColumn]:
        return [*self.numbers, *self.categories]

    @functools.cached_property
    def places(self) -> dict[str, range]:
        """Each column's inputs."""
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
        """How many inputs, at the end, are a fingerprint."""
        return BITS if self.smiles else 0

    def read(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """The stored rows, and which of them are usable."""
        if self.image_size:
            return load_images(table, self.image_size), np.ones(len(table), bool)
        missing = [name for name in self.places if not table.has(name)]
        require(
            not missing,
            f"{table.name} lacks the input columns {listed(missing)}; its columns are "
            f"{listed(table.frame.columns)}.",
        )
        packed, usable = read_molecules(table, self.smiles)
        columns = [column.read(table) for column in self._columns]
        return np.hstack([*columns, packed], dtype=np.float32), usable

    @functools.partial(jax.jit, static_argnums=0)
    def decode(self, stored: jax.Array) -> jax.Array:
        if self.image_size:
            return stored
        start = sum(column.width for column in self.numbers)
        widths = np.array([column.width for column in self.categories], int)
        owners = np.repeat(np.arange(len(widths)), widths)
        levels = np.arange(len(owners)) - (np.cumsum(widths) - widths)[owners]
        packed = stored[..., start + len(widths) :].astype(jnp.uint8)
        parts = [stored[..., :start], stored[..., start + owners] == levels, unpacked(packed)]
        return jnp.concatenate(parts, axis=-1, dtype=jnp.float32)

    def __str__(self) -> str:
        if self.image_size:
            return f"images, at {self.image_size}×{self.image_size} in colour"
        kinds = {
            "numbers": [column.name for column in self.numbers if not column.dates],
            "dates": [column.name for column in self.numbers if column.dates],
            "categories": [column.name for column in self.categories],
            "molecules": [self.smiles] if self.smiles else [],
        }
        return "; ".join(f"{kind} {listed(names)}" for kind, names in kinds.items() if names)


def read_molecules(table: Table, smiles: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Packed fingerprints, and which rows have one. Without a column, every row is usable."""
    if smiles is None:
        return np.zeros((len(table), 0), np.uint8), np.ones(len(table), bool)
    cells = table.cells(smiles)
    packed, compounds = fingerprints(as_text(cells).tolist(), cache=len(cells) > _CACHED_ROWS)
    table.count(cells, compounds == "", "whose SMILES is empty or does not parse, not used")
    return packed, compounds != ""


def infer_schema(
    table: Table,
    names: Collection[str],
    training: np.ndarray,
    categorical: Collection[str],
    smiles: str | None,
    packed: np.ndarray,
) -> tuple[Schema, np.ndarray]:
    """The schema for the columns `names`, beside any fingerprints, and the stored rows."""
    found, left_out = [], defaultdict(list)
    for name in sorted(names, key=header_key):  # So that the file's order does not matter.
        if re.fullmatch(_UNNAMED, name):
            left_out["without a header"].append(name)
        elif isinstance(read := recognise(table, name, training, name in categorical), str):
            left_out[read].append(name)
        else:
            found.append(read)
    table.notes += [
        f"Not an input, as it is {why}: {listed(some)}." for why, some in left_out.items()
    ]
    require(found or smiles, f"{table.name} has no column to predict from. {' '.join(table.notes)}")
    found.sort(key=lambda pair: isinstance(pair[0], CategoryColumn))
    schema = Schema(
        [column for column, _ in found if isinstance(column, NumberColumn)],
        [column for column, _ in found if isinstance(column, CategoryColumn)],
        smiles,
        habits=sorted(table.shown),
    )
    check_limit(
        "With one for each category, the input", "inputs", schema.row_shape[0], "use --ignore"
    )
    return schema, np.hstack([*(stored for _, stored in found), packed], dtype=np.float32)
