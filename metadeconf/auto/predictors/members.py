"""A fitted predictor together with its preparation, and how any of them is stored."""

import dataclasses
from typing import Any

import numpy as np

from metadeconf.auto.dataset.compounds import Compounds
from metadeconf.auto.predictors.base import Prediction, Predictor
from metadeconf.auto.predictors.boosting import Boosted, Stacked
from metadeconf.auto.predictors.mixed_model import MixedModel
from metadeconf.auto.predictors.networks import Network
from metadeconf.auto.predictors.preparation import Preparation
from metadeconf.auto.predictors.profiles import Profiled
from metadeconf.auto.predictors.prototypes import Prototypes
from metadeconf.auto.predictors.references import Reference
from metadeconf.base.episodes import Episodes, Rows


@dataclasses.dataclass(frozen=True)
class Member:
    preparation: Preparation
    predictor: Predictor

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Member":
        return cls(Preparation.from_dict(stored["preparation"]), restored(stored["predictor"]))

    def to_dict(self) -> dict[str, Any]:
        return {"preparation": self.preparation.to_dict(), "predictor": tagged(self.predictor)}

    def __call__(self, episodes: Episodes, bounds: bool = False) -> Prediction:
        made = self.predictor(self.preparation.apply(episodes), bounds)
        return self.preparation.restore(made, episodes)

    @property
    def reads_compounds(self) -> bool:
        return isinstance(self.predictor, Profiled)

    def with_compounds(self, compounds: Compounds | None) -> "Member":
        """Returns a copy that looks its rows' molecules up there, if it needs to. They are never
        stored, since they hold training rows."""
        if not isinstance(self.predictor, Profiled):
            return self
        return Member(self.preparation, dataclasses.replace(self.predictor, compounds=compounds))

    def with_ways(self, ways: int) -> "Member":
        """Returns a copy for tasks that bring their own classes, and more of them than in
        training."""
        assert isinstance(self.predictor, Network | Reference | Prototypes)
        return Member(self.preparation.replace(ways=ways), self.predictor.with_ways(ways))


@dataclasses.dataclass(frozen=True)
class Separate:
    """A predictor for each of several targets, which share nothing."""

    predictors: list[Predictor]

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Separate":
        return cls(list(map(restored, stored["predictors"])))

    def to_dict(self) -> dict[str, Any]:
        return {"predictors": list(map(tagged, self.predictors))}

    def __call__(self, episodes: Episodes, bounds: bool = False) -> Prediction:
        count, values = len(self.predictors), []
        for target, predictor in enumerate(self.predictors):
            own = np.s_[:, target::count]
            sides = (Rows(x[own][..., :-count], y[own], mask[own]) for x, y, mask, *_ in episodes)
            values.append(predictor(Episodes._make(sides)).values)
        return Prediction(np.stack(values, axis=2).reshape(*episodes.query.x.shape[:2], 1))


_KINDS: dict[str, type[Predictor]] = {
    "network": Network,
    "boosted": Boosted,
    "stacked": Stacked,
    "reference": Reference,
    "mixed model": MixedModel,
    "separate": Separate,
    "prototypes": Prototypes,
    "profiled": Profiled,
}


def tagged(predictor: Predictor) -> dict[str, Any]:
    kind = next(name for name, kind in _KINDS.items() if type(predictor) is kind)
    return {"kind": kind, "parts": predictor.to_dict()}


def restored(stored: dict[str, Any]) -> Predictor:
    return _KINDS[stored["kind"]].from_dict(stored["parts"])
