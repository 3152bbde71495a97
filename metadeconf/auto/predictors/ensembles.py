"""Averages the members of one method, and blends several methods."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.predictors.base import Predictor
from metadeconf.base.codec import replace_all
from metadeconf.base.errors import InputError
from metadeconf.gp.distributions import Distribution

# Beyond this many support rows, an ensemble's members hardly differ, and each is slow. The
# threshold is a rule of thumb.
MANY_SUPPORT_ROWS = 256


def bands_of(episodes: Episodes, edges: list[int]) -> np.ndarray:
    """Returns each task's band, which is the range of support set sizes that it falls in.

    `edges` has the sizes at which the second and later bands begin.
    """
    return np.searchsorted(edges, episodes.support.mask.sum(1), side="right")


@dataclasses.dataclass(frozen=True)
class Ensemble(Predictor):
    """Averages the distributions of several fits of one method.

    If any task has more than `many_rows` support rows, only the first member predicts, for speed.
    """

    members: list[Predictor]
    many_rows: int = MANY_SUPPORT_ROWS

    def predict(self, episodes: Episodes) -> Distribution:
        count = 1 if episodes.support.mask.sum(1).max() > self.many_rows else None
        distributions = [member.predict(episodes) for member in self.members[:count]]
        return distributions[0].pooled(distributions)

    def with_ways(self, ways: int) -> "Ensemble":
        return Ensemble([member.with_ways(ways) for member in self.members], self.many_rows)


@dataclasses.dataclass(frozen=True)
class Blend(Predictor):
    """Mixes the distributions of several methods, with weights for each size of support set.

    Attributes:
        weights: `[bands, parts]`. A method may be good with a full support set, and poor with none.
        edges: The numbers of support rows at which the second and later bands begin.
    """

    parts: list[Predictor]
    weights: np.ndarray
    edges: list[int]

    def predict(self, episodes: Episodes) -> Distribution:
        weights = self.weights[bands_of(episodes, self.edges)]
        used = np.flatnonzero(weights.any(0))
        distributions = [self.parts[place].predict(episodes) for place in used]
        return distributions[0].blended(distributions, weights[:, used])

    def with_ways(self, ways: int) -> "Blend":
        kept = with_more_ways(self.parts, ways)
        weights = self.weights[:, list(kept)]
        return Blend(list(kept.values()), weights / weights.sum(1, keepdims=True), self.edges)


def with_more_ways(parts: Sequence[Any], ways: int) -> dict[int, Any]:
    """Calls `with_ways` on each part, and returns the results by the part's index.

    Parts that refuse are left out. If all of them refuse, the first error is raised.
    """
    kept, refusals = {}, []
    for place, part in enumerate(parts):
        try:
            kept[place] = part.with_ways(ways)
        except InputError as error:
            refusals.append(error)
    if not kept:
        raise refusals[0]
    return kept


def members_at(predictor: Predictor, place: int) -> Predictor:
    """Returns a copy in which each ensemble is replaced by its member with the index `place`."""
    return replace_all(predictor, Ensemble, lambda ensemble: ensemble.members[place])
