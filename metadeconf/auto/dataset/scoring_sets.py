"""Fixed episodes on which every method is scored, and how their labels are weighed."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes, joined
from metadeconf.gp.likelihoods import Labels


@dataclasses.dataclass(frozen=True, eq=False)
class ScoringSet:
    """Holds the fixed episodes, of row numbers, on which methods are scored and compared.

    Attributes:
        tasks: The number of different tasks. Episode e is a draw of task e modulo `tasks`.
        units: Each query row's task, group or class. Only these units are statistically
            independent, so scores are averaged within each.
    """

    episodes: Episodes
    tasks: int
    units: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["ScoringSet"]) -> "ScoringSet":
        episodes, units = joined([part.episodes for part in parts]), [part.units for part in parts]
        return cls(episodes, sum(part.tasks for part in parts), np.concatenate(units))

    def first(self, count: int) -> "ScoringSet":
        """Returns at most `count` of the episodes."""
        episodes = self.episodes.for_tasks(slice(count))
        return ScoringSet(episodes, min(self.tasks, count), self.units[:count])

    def with_labels(self, y: np.ndarray) -> "ScoringSet":
        """Returns the same episodes, with other query labels."""
        query = self.episodes.query._replace(y=y)
        return dataclasses.replace(self, episodes=self.episodes._replace(query=query))

    def of_target(self, target: int) -> "ScoringSet":
        """Returns the same episodes, with the query labels of one numeric target."""
        query, column = self.episodes.query, np.s_[..., target : target + 1]
        query = query._replace(
            y=query.y[column], sides=None if query.sides is None else query.sides[column]
        )
        return dataclasses.replace(self, episodes=self.episodes._replace(query=query))

    def with_support(self, sizes: np.ndarray | int) -> "ScoringSet":
        """Returns the same episodes, with only the last `sizes` support rows of each."""
        sizes = np.broadcast_to(sizes, len(self.units))
        return dataclasses.replace(self, episodes=self.episodes.with_last_rows(sizes))

    @functools.cached_property
    def labels(self) -> Labels:
        """Returns the queries' labels `[episodes, rows × targets]`, with 0 for a missing one."""
        labels = self.episodes.query.labels
        return labels._replace(values=np.nan_to_num(labels.values))

    @functools.cached_property
    def known(self) -> np.ndarray:
        """Marks the labels that are scored: those that are neither padding nor missing."""
        query = self.episodes.query
        return self._for_labels(query.mask) & ~np.isnan(query.labels.values)

    @functools.cached_property
    def label_units(self) -> np.ndarray:
        """Returns each known label's unit, as a number from 0."""
        return np.unique(self._for_labels(self.units)[self.known], return_inverse=True)[1]

    @functools.cached_property
    def shares(self) -> np.ndarray:
        """Returns each known label's weight.

        A unit's weights add up to 1, and within it every episode weighs the same.
        """
        weights = self._for_labels(self.episodes.query.shares) * self.known
        shares = (weights / weights.sum(1, keepdims=True).clip(1e-300))[self.known]
        return shares / np.bincount(self.label_units, shares)[self.label_units]

    def by_unit(self, scores: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Returns each unit's weighted mean of scores `[episodes, rows × targets]`.

        With a mask of `rows`, only those count, and a unit that has none of them gets NaN.
        """
        if rows is None:
            return np.bincount(self.label_units, self.shares * scores[self.known])
        marked = self._for_labels(rows)
        with np.errstate(invalid="ignore"):
            return self.by_unit(np.where(marked, scores, 0)) / self.by_unit(marked)

    def _for_labels(self, by_row: np.ndarray) -> np.ndarray:
        """Repeats each row's value for every target, to give `[episodes, rows × targets]`."""
        y = self.episodes.query.y
        return by_row.repeat(y.shape[2] if y.ndim == 3 else 1, axis=1)
