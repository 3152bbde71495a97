"""A fitted model: from a table's rows to predictions."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from metadeconf.auto.dataset.batches import in_batches
from metadeconf.auto.dataset.labels import Target
from metadeconf.auto.dataset.notation import with_notation
from metadeconf.auto.dataset.reach import Reach
from metadeconf.auto.dataset.schema import Schema
from metadeconf.auto.predictors.base import Prediction
from metadeconf.auto.predictors.members import Member
from metadeconf.auto.selection.ensembles import TINY_WEIGHT, Blend, Ensemble, Map, sides
from metadeconf.base.episodes import Episodes
from metadeconf.base.errors import InputError

# This far outside the training period, as a share of it, the undated blend takes over in full.
_FULLY_OUTSIDE = 0.1
# Beyond the training range, a label may move this many of its standard deviations for each one of
# an input's, whatever the model predicts.
_UNKNOWN_SLOPE = 1.5


@dataclasses.dataclass(frozen=True)
class FittedModel:
    """Holds all that `predict` needs.

    Attributes:
        task_column: A name or a comma list of them, or None if tasks bring their own classes.
        undated: Predicts outside the training period. It reads only the time since a task's own
            origin, and measures the labels from the support set's mean.
    """

    schema: Schema
    targets: Sequence[Target]
    task_column: str | None
    shots: int
    blend: Blend
    undated: Blend | None = None
    reach: Reach = dataclasses.field(default_factory=Reach)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "FittedModel":
        built: dict[str, Any] = {
            "schema": Schema.from_dict(stored["schema"]),
            "targets": [with_notation(Target, target) for target in stored["targets"]],
            "blend": Blend.from_dict(stored["blend"]),
            "undated": stored["undated"] and Blend.from_dict(stored["undated"]),
            "reach": Reach(**stored["reach"]),
        }
        return cls(**stored | built)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "schema": dataclasses.asdict(self.schema),
            "targets": list(map(dataclasses.asdict, self.targets)),
            "blend": self.blend.to_dict(),
            "undated": self.undated and self.undated.to_dict(),
            "reach": vars(self.reach),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return FittedModel.from_dict, (self.to_dict(),)

    @property
    def reads_compounds(self) -> bool:
        blends = filter(None, [self.blend, self.undated])
        return any(some.members[0].reads_compounds for blend in blends for some in blend.ensembles)

    def predict(
        self, stored: np.ndarray, episodes: Episodes, bounds: bool = False, each: Map = map
    ) -> Prediction:
        """Predicts episodes of row numbers. Numbers are on the scale of `Target.scaled`."""
        one_batch = functools.partial(self._predict_batch, bounds, each)
        return predict_in_batches(one_batch, self.schema, stored, episodes)

    def undated_share(self, batch: Episodes) -> np.ndarray:
        """Gives each query row 0 within the training period, and 1 well outside it."""
        outside = np.zeros(batch.query.x.shape[:2])
        for column, place in zip(self.schema.times, self.schema.absolute_times, strict=True):
            support, query = (rows.x[..., place] for rows in batch)
            outside = np.maximum(outside, column.outside(support, batch.support.mask, query))
        return np.minimum(outside / _FULLY_OUTSIDE, 1) * (self.undated is not None)

    def with_members(self, change: Callable[[Ensemble], Sequence[Member]]) -> "FittedModel":
        undated = self.undated and self.undated.with_members(change)
        return dataclasses.replace(self, blend=self.blend.with_members(change), undated=undated)

    def with_ways(self, ways: int) -> "FittedModel":
        """Returns a copy for tasks that bring their own classes, and more of them than in training.

        Methods that cannot take more classes leave the blend to the others.
        """
        kept, weights, refusal = [], [], None
        for ensemble, (weight,) in zip(self.blend.ensembles, self.blend.weights, strict=True):
            try:
                members = [member.with_ways(ways) for member in ensemble.members]
            except InputError as error:
                refusal = error
            else:
                kept.append(dataclasses.replace(ensemble, members=members))
                weights.append(weight + TINY_WEIGHT)
        if refusal and not kept:
            raise refusal
        return dataclasses.replace(
            self, blend=Blend(kept, [[some / sum(weights)] for some in weights])
        )

    def _predict_batch(self, bounds: bool, each: Map, batch: Episodes) -> Prediction:
        made, share = self.blend(batch, bounds, each), self.undated_share(batch)[..., None]
        if self.undated and share[batch.query.mask].any():
            made = _mixed(made, self.undated(batch, bounds, each), share)
        if made.bounds is None:
            return made
        unknown = _UNKNOWN_SLOPE * self.reach.excess(batch.query.x)[..., None, None]
        widened = np.hypot(sides(made), unknown) * [-1, 1]
        return Prediction(made.values, made.values[..., None] + widened)


def predict_in_batches(
    predict: Callable[[Episodes], Prediction],
    schema: Schema,
    stored: np.ndarray,
    episodes: Episodes,
) -> Prediction:
    """Gives `predict` the inputs of episodes of row numbers."""
    parts = [
        [part[:real] for part in predict(batch) if part is not None]
        for batch, real in in_batches(schema, stored, episodes)
    ]
    return Prediction(*map(np.concatenate, zip(*parts, strict=True)))


def _mixed(first: Prediction, second: Prediction, share: np.ndarray) -> Prediction:
    values = (1 - share) * first.values + share * second.values
    if first.bounds is None or second.bounds is None:
        return Prediction(values)
    return Prediction(
        values, (1 - share[..., None]) * first.bounds + share[..., None] * second.bounds
    )
