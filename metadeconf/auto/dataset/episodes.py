"""The batches of episodes that predictors see: support rows and query rows, with labels.

Until `Schema.inputs` is applied, an episode's inputs are row numbers. These `Rows` and `Episodes`
differ from `md.Rows` and `md.Episodes`, since a stored fit must predict without importing JAX.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from metadeconf.gp.likelihoods import Labels


class Rows(NamedTuple):
    """Holds the support rows or the query rows of a batch. Arrays start with `[tasks, rows]`.

    Attributes:
        x: Each row's inputs, or its row number.
        y: Each row's class, or its label for each target in that target's units; NaN for none.
        mask: Marks the real rows, as opposed to padding.
        sides: For each numeric label, 1 if it is a lower bound, -1 if it is an upper bound and 0 if
            it is exact; or None if no label is a bound.
        weights: How many rows each counts as; or None if all count once.
    """

    x: Any
    y: Any
    mask: Any
    sides: Any = None
    weights: Any = None

    @property
    def shares(self) -> Any:
        """Returns each row's weight, which is 0 for padding."""
        return self.mask * (1.0 if self.weights is None else self.weights)

    @property
    def labels(self) -> Labels:
        """Returns the labels as `[tasks, rows × targets]`, as a `Distribution` has them."""
        flat = (None if field is None else field.reshape(len(field), -1) for field in self[1:4:2])
        return Labels._make(flat)

    def map(self, function: Callable[[Any], Any]) -> "Rows":
        """Applies a function to every field that is not None."""
        return Rows._make(None if field is None else function(field) for field in self)


class Episodes(NamedTuple):
    """Holds a batch of tasks, each with its support rows and its query rows."""

    support: Rows
    query: Rows

    def for_tasks(self, tasks: Any) -> "Episodes":
        """Selects episodes by an index, a slice or a mask."""
        return Episodes._make(rows.map(lambda field: field[tasks]) for rows in self)

    def with_last_rows(self, sizes: np.ndarray) -> "Episodes":
        """Masks all but the last `sizes[task]` support rows of each task."""
        mask = self.support.mask
        from_the_end = mask[:, ::-1].cumsum(1)[:, ::-1]
        return self._replace(
            support=self.support._replace(mask=mask & (from_the_end <= sizes[:, None]))
        )


class Answers(NamedTuple):
    """Holds the labels of a whole table: each row's `y`, `sides` and `weights`, as in `Rows`."""

    y: np.ndarray
    sides: np.ndarray | None = None
    weights: np.ndarray | None = None

    def at(self, rows: np.ndarray, mask: np.ndarray) -> Rows:
        """Returns the `Rows` for row numbers `[tasks, rows]`, with those numbers as inputs."""
        y, sides, weights = (None if field is None else field[rows] for field in self)
        return Rows(rows, y, mask, sides, weights)

    def followed_by(self, other: "Answers") -> "Answers":
        """Concatenates two tables' labels. Absent `sides` count as 0, and absent weights as 1."""
        parts = (self, other)
        sides = [np.zeros(part.y.shape) if part.sides is None else part.sides for part in parts]
        weights = [np.ones(len(part.y)) if part.weights is None else part.weights for part in parts]
        return Answers(
            np.concatenate([self.y, other.y]),
            None if self.sides is other.sides is None else np.concatenate(sides),
            None if self.weights is other.weights is None else np.concatenate(weights),
        )

    def padded(self, sets: Sequence[np.ndarray], size: int) -> Rows:
        """Returns the `Rows` for a set of row numbers from each task, padded to `size` rows."""
        mask = np.arange(size) < np.array([len(rows) for rows in sets])[:, None]
        rows = np.zeros(mask.shape, int)
        rows[mask] = np.concatenate(sets)
        return self.at(rows, mask)


def concatenated(parts: Sequence[Rows], axis: int = 0) -> Rows:
    """Concatenates several `Rows` along the axis of tasks (0) or of rows (1)."""
    fields = zip(*parts, strict=True)
    return Rows._make(
        None if arrays[0] is None else np.concatenate(arrays, axis) for arrays in fields
    )


def joined(parts: Sequence[Episodes]) -> Episodes:
    """Puts the tasks of several batches one after another."""
    return Episodes._make(map(concatenated, zip(*parts, strict=True)))
