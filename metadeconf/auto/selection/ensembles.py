"""Averages the members of one method, and blends several methods."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from metadeconf.auto.predictors.base import Prediction
from metadeconf.auto.predictors.members import Member
from metadeconf.auto.selection.calibration import Calibration
from metadeconf.base.episodes import Episodes

# Beyond this many support rows, predictors hardly differ and each is slow. So one member stands for
# its ensemble, and the leading methods for their blend.
MANY_SUPPORT_ROWS, _LEADERS = 256, 2
TINY_WEIGHT = 1e-9
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


@dataclasses.dataclass(frozen=True)
class Ensemble:
    method: str
    members: Sequence[Member]
    calibration: Calibration | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Ensemble":
        members, calibration = map(Member.from_dict, stored["members"]), stored["calibration"]
        return cls(stored["method"], list(members), calibration and Calibration(**calibration))

    def to_dict(self) -> dict[str, Any]:
        calibration = self.calibration and vars(self.calibration)
        members = [member.to_dict() for member in self.members]
        return {"method": self.method, "members": members, "calibration": calibration}

    def __call__(self, episodes: Episodes, bounds: bool = False) -> Prediction:
        made = [
            member(episodes, bounds)
            for member in self.members[: 1 if _has_many(episodes) else None]
        ]
        values = np.mean([some.values for some in made], axis=0)
        if self.calibration:
            return Prediction(self.calibration(values, episodes.support))
        ends = [some.bounds for some in made if some.bounds is not None]
        return Prediction(values, np.mean(ends, axis=0) if ends else None)


@dataclasses.dataclass(frozen=True)
class Blend:
    """Averages the predictions of several methods' ensembles.

    Attributes:
        weights: `[ensembles, targets]`, the heaviest first; for classes, one column.
        interval_source: The place of the ensemble whose intervals are used, if there is one.
        widening: For each target, multiplies those intervals' sides so that they cover what they
            claim to.
    """

    ensembles: Sequence[Ensemble]
    weights: Sequence[Sequence[float]] = ((1.0,),)
    interval_source: int | None = None
    widening: Sequence[float] = (1.0,)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Blend":
        built: dict[str, Any] = {"ensembles": list(map(Ensemble.from_dict, stored["ensembles"]))}
        return cls(**stored | built)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"ensembles": [some.to_dict() for some in self.ensembles]}

    @property
    def shares(self) -> dict[str, float]:
        """Returns each method's mean weight, the largest first."""
        pairs = zip(self.ensembles, np.mean(self.weights, axis=1).tolist(), strict=True)
        return {some.method: share for some, share in sorted(pairs, key=lambda pair: -pair[1])}

    def __call__(self, episodes: Episodes, bounds: bool = False, each: Map = map) -> Prediction:
        source = self.interval_source if bounds else None
        weights = np.array(self.weights)
        if _has_many(episodes):
            weights = (weights + TINY_WEIGHT) * (np.arange(len(weights)) < _LEADERS)[:, None]
            weights /= weights.sum(0)
        places = [place for place, own in enumerate(weights) if own.any() or place == source]
        predictions = each(lambda place: self.ensembles[place](episodes, place == source), places)
        made = dict(zip(places, predictions, strict=True))
        values = np.sum([weights[place] * made[place].values for place in places], axis=0)
        if source is None:
            return Prediction(values)
        widened = np.array(self.widening)[:, None] * sides(made[source])
        return Prediction(values, values[..., None] + widened)

    def with_members(self, change: Callable[[Ensemble], Sequence[Member]]) -> "Blend":
        changed = [dataclasses.replace(some, members=change(some)) for some in self.ensembles]
        return dataclasses.replace(self, ensembles=changed)


def sides(made: Prediction) -> np.ndarray:
    """Returns the ends of the intervals, measured from the values.

    A mixture's mean can lie outside its central interval, which is then stretched to it.
    """
    assert made.bounds is not None
    return np.clip(made.bounds - made.values[..., None], [-np.inf, 0], [0, np.inf])


def _has_many(episodes: Episodes) -> bool:
    return episodes.support.mask.sum(1).max() > MANY_SUPPORT_ROWS
