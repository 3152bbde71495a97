"""The episodes that predictors see. Before `Schema.inputs`, their inputs are row numbers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from metadeconf.gp.likelihoods import Labels


class Rows(NamedTuple):
    """Holds one half of a batch of episodes. Every array starts with the axes `[tasks, rows]`.

    Attributes:
        y: Each row's class, or its label for each target in that target's units; NaN for none.
        mask: Marks the real rows.
        sides: For each numeric label, its `Labels.sides`; or None if no label is a bound.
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
        return Rows._make(None if field is None else function(field) for field in self)


class Episodes(NamedTuple):
    """Holds a batch of tasks, each with its support rows and its query rows."""

    support: Rows
    query: Rows

    def for_tasks(self, tasks: Any) -> "Episodes":
        return Episodes._make(rows.map(lambda field: field[tasks]) for rows in self)

    def with_last_rows(self, sizes: np.ndarray) -> "Episodes":
        """Keeps only the last few of each task's support rows."""
        mask = self.support.mask
        from_the_end = mask[:, ::-1].cumsum(1)[:, ::-1]
        return self._replace(
            support=self.support._replace(mask=mask & (from_the_end <= sizes[:, None]))
        )


class Answers(NamedTuple):
    """Holds the `y`, `sides` and `weights` of each row of a table, as `Rows` describes them."""

    y: np.ndarray
    sides: np.ndarray | None = None
    weights: np.ndarray | None = None

    def at(self, rows: np.ndarray, mask: np.ndarray) -> Rows:
        """Returns half of a batch, from its row numbers."""
        y, sides, weights = (None if field is None else field[rows] for field in self)
        return Rows(rows, y, mask, sides, weights)

    def followed_by(self, other: "Answers") -> "Answers":
        """Returns the rows of both. Where only one has bounds or weights, the other's are plain."""
        parts = (self, other)
        sides = [np.zeros(part.y.shape) if part.sides is None else part.sides for part in parts]
        weights = [np.ones(len(part.y)) if part.weights is None else part.weights for part in parts]
        return Answers(
            np.concatenate([self.y, other.y]),
            None if self.sides is other.sides is None else np.concatenate(sides),
            None if self.weights is other.weights is None else np.concatenate(weights),
        )

    def padded(self, sets: Sequence[np.ndarray], size: int) -> Rows:
        """Returns half of a batch, from a set of row numbers for each task."""
        mask = np.arange(size) < np.array([len(rows) for rows in sets])[:, None]
        rows = np.zeros(mask.shape, int)
        rows[mask] = np.concatenate(sets)
        return self.at(rows, mask)


def concatenated(parts: Sequence[Rows], axis: int = 0) -> Rows:
    fields = zip(*parts, strict=True)
    return Rows._make(None if own[0] is None else np.concatenate(own, axis) for own in fields)


def joined(parts: Sequence[Episodes]) -> Episodes:
    """Puts the tasks of several batches one after another."""
    return Episodes._make(map(concatenated, zip(*parts, strict=True)))
