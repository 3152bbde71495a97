"""Alters a task's rows before a predictor sees them, in training and prediction alike.

This is where the cures that need no training act. They leave out columns that only name the task,
or measure values from the support set's mean. It works on NumPy and on JAX arrays.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from flax import struct

from metadeconf.auto.dataset.labels import Target
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.schema import Schema
from metadeconf.auto.predictors.base import Prediction
from metadeconf.base.episodes import Episodes, Rows
from metadeconf.base.errors import require

PREPARATIONS = ("drop", "center", "center_inputs", "undated", "ordered")


class Preparation(struct.PyTreeNode):
    """Most settings are arrays, so that methods which differ only in them share their programs.

    Several targets become one: each row is repeated for each of them, with one-hot inputs that say
    which. A predictor can then learn how they go together, and a row may lack some labels.

    Attributes:
        kept: The inputs to keep, or None for images, which pass as they are.
        factors, centred: For each kept input, a factor, and 1 if its mean is taken away first.
        label_spreads, labels_centred: The same for each target, but the spread divides.
        ratings: For an ordered method, the number that each class stands for.
        ways: How many classes the predictor tells apart, or None if it predicts numbers.
        targets: Which of the numeric targets it predicts.
        spare: How many inputs of zero come last, where a mean from trees can be put.
    """

    kept: Any
    factors: Any
    centred: Any
    label_spreads: Any
    labels_centred: Any
    ratings: Any
    ways: int | None = struct.field(pytree_node=False)
    targets: tuple[int, ...] = struct.field(pytree_node=False)
    spare: int = struct.field(pytree_node=False)

    @classmethod
    def of(
        cls, cures: Collection[str], dataset: Dataset, among: np.ndarray, takes_mean: bool = False
    ) -> "Preparation":
        """Plans the preparation for a predictor that is trained on the tasks `among`."""
        drop, labels, inputs, undated, ordered = (name in cures for name in PREPARATIONS)
        schema, identity, targets = dataset.schema, dataset.identity, dataset.tasks.targets
        ways = None if ordered else targets[0].ways
        require(not (labels and ways), "center is for numbers, and the target holds classes.")
        require(
            targets[0].values or not ordered,
            "ordered is for a target of 3 to 10 whole numbers, when no --objective is given.",
        )
        columns: tuple[Any, Any, Any] = (None, None, None)
        if not schema.image_size:
            # An input that training never sees would meet weights that are still random.
            factors = schema.varies(dataset.stored[dataset.tasks.rows_in(among)]).astype(np.float32)
            factors[schema.absolute_times if undated else []] = 0
            shifting = schema.inputs_of(identity.shifting(schema) if inputs else [])
            factors[shifting] /= np.take(identity.input_spreads, shifting)
            dropped = schema.inputs_of(identity.idle(schema) if drop else [])
            every = np.arange(len(factors), dtype=np.int32)
            # With nothing else to predict from, one blank input stays.
            kept = np.setdiff1d(every, dropped) if len(dropped) < len(every) else every[:1]
            factors[dropped] = 0
            columns = kept, factors[kept], np.isin(kept, shifting).astype(np.float32)
        spreads = identity.label_spreads if labels and not ordered else [1.0] * len(targets)
        return cls(
            *columns,
            label_spreads=np.array(spreads, np.float32),
            labels_centred=np.array(labels, np.float32),
            ratings=_ratings(targets[0]) if ordered else None,
            ways=ways,
            targets=tuple(range(len(targets))),
            spare=(ways or 1) if takes_mean and not schema.image_size else 0,
        )

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Preparation":
        built: dict[str, Any] = {"targets": tuple(stored["targets"])}
        return cls(**stored | built)

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    @property
    def indicators(self) -> range:
        """Returns the prepared inputs that say which target a row has."""
        return range(len(self.kept), len(self.kept) + len(self.targets) * (len(self.targets) > 1))

    def places_of(self, inputs: Collection[int]) -> list[int]:
        """Tells where some of the schema's inputs are among the prepared ones, if they are kept."""
        return np.flatnonzero(np.isin(self.kept, list(inputs))).tolist()

    def by_molecule(self, schema: Schema) -> "Preparation":
        """Returns a copy that keeps each row's place among the compounds, and no fingerprint."""
        plain = self.kept < schema.row_shape[0] - schema.bits
        return self.replace(
            kept=np.append(self.kept[plain], np.int32(schema.row_shape[0])),
            factors=np.append(self.factors[plain], np.float32(1)),
            centred=np.append(self.centred[plain], np.float32(0)),
        )

    def with_target(self, target: Target) -> "Preparation":
        """Returns a copy for a new task that brings ratings of its own."""
        return self if self.ratings is None else self.replace(ratings=_ratings(target))

    def apply(self, episodes: Episodes) -> Episodes:
        xp = episodes.support.x.__array_namespace__()
        support, query = (
            rows if rows.mask is not None else rows._replace(mask=xp.ones(rows.x.shape[:2], bool))
            for rows in episodes
        )
        prepared = [support, query] if self.kept is None else self._inputs(support, query)
        if self.ways:  # A rating that training did not have is no class.
            prepared = [
                rows._replace(
                    y=xp.minimum(rows.y, self.ways - 1), mask=rows.mask & (rows.y < self.ways)
                )
                for rows in prepared
            ]
        else:
            prepared = [self._one_target(rows, self._level(support)) for rows in prepared]
        if self.spare:
            room = ((0, 0), (0, 0), (0, self.spare))
            prepared = [rows._replace(x=xp.pad(rows.x, room)) for rows in prepared]
        return Episodes._make(prepared)

    def restore(self, made: Prediction, unprepared: Episodes) -> Prediction:
        """Takes a prediction back to the labels' scale, with a column for each target."""
        if self.ways:
            return made
        shape = (*unprepared.query.x.shape[:2], len(self.targets))
        level, spreads = self._level(unprepared.support), self._spreads
        values = made.values.reshape(shape) * spreads + level
        if made.bounds is None:
            return Prediction(values)
        return Prediction(
            values, made.bounds.reshape(*shape, 2) * spreads[:, None] + level[..., None]
        )

    @property
    def _spreads(self) -> Any:
        return self.label_spreads[np.array(self.targets)]

    def _inputs(self, support: Rows, query: Rows) -> list[Rows]:
        sides = [support, query]
        if len(self.kept) < support.x.shape[-1]:
            sides = [rows._replace(x=rows.x.take(self.kept, axis=-1)) for rows in sides]
        if isinstance(self.factors, np.ndarray) and (self.factors * (1 - self.centred) == 1).all():
            return sides  # Wide tables would spend much of their time on these empty passes.
        centre = self.centred * _mean(sides[0].x, support.mask[..., None])
        # With no support rows there is no centre, and every row counts as being at it.
        factors = self.factors * (1 - self.centred * ~support.mask.any(1)[:, None, None])
        return [rows._replace(x=(rows.x - centre) * factors) for rows in sides]

    def _numbers(self, rows: Rows) -> tuple[Any, Any]:
        """Returns the labels `[tasks, rows, targets]`, and which of them are known."""
        xp = rows.y.__array_namespace__()
        y = rows.y if self.ratings is None else self.ratings[rows.y][..., None]
        y = y[..., np.array(self.targets)]
        return xp.nan_to_num(y), rows.mask[..., None] & ~xp.isnan(y)

    def _level(self, support: Rows) -> Any:
        return self.labels_centred * _mean(*self._numbers(support))

    def _one_target(self, rows: Rows, level: Any) -> Rows:
        y, known = self._numbers(rows)
        xp, count, x = y.__array_namespace__(), len(self.targets), rows.x
        if count > 1:
            which = xp.tile(xp.eye(count, dtype=x.dtype), (*x.shape[:2], 1))
            x = xp.concatenate([xp.repeat(x, count, 1), which.reshape(len(x), -1, count)], axis=-1)
        y = (y - level) / self._spreads
        return Rows(x, y.reshape(len(y), -1, 1), known.reshape(len(y), -1))


def _mean(values: Any, mask: Any) -> Any:
    xp = values.__array_namespace__()
    count = xp.maximum(mask.sum(1, keepdims=True), 1).astype(values.dtype)
    return xp.where(mask, values, 0).sum(1, keepdims=True) / count


def _ratings(target: Target) -> np.ndarray:
    return target.scaled(np.array(target.values))[:, 0]
