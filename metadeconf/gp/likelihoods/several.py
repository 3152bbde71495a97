"""The likelihood of several targets of different kinds, interleaved along the last axis."""

import dataclasses
from collections.abc import Callable
from typing import Any

from metadeconf.gp.arrays import Array, namespace
from metadeconf.gp.likelihoods.base import Labels, Likelihood


def _for_each_part(method: str) -> Callable[..., Any]:
    """Builds a method that calls `method` on each part's labels, and interleaves the results."""

    def dispatch(self: "Several", *arguments: Any) -> Any:
        count = len(self.parts)
        results = [
            getattr(part, method)(
                *(_slice_for_part(argument, index, count) for argument in arguments)
            )
            for index, part in enumerate(self.parts)
        ]
        if isinstance(results[0], tuple):
            return tuple(map(_interleaved, zip(*results, strict=True)))
        return _interleaved(results)

    return dispatch


@dataclasses.dataclass(frozen=True)
class Several(Likelihood):
    """A likelihood with a part for each target. Label i belongs to part `i % len(parts)`."""

    parts: tuple[Likelihood, ...]

    allows = _for_each_part("allows")
    warp = link = _for_each_part("link")
    unwarp = inverse = _for_each_part("inverse")
    log_prob = _for_each_part("log_prob")
    log_slope = _for_each_part("log_slope")
    site = _for_each_part("site")
    cdf = _for_each_part("cdf")
    expected = _for_each_part("expected")
    bracket = _for_each_part("bracket")
    deviance = _for_each_part("deviance")

    @property
    def is_warped_normal(self) -> bool:
        return all(part.is_warped_normal for part in self.parts)


def parts_of(likelihood: Likelihood) -> tuple[Likelihood, ...]:
    """Returns the likelihood of each target, whether there is one target or several."""
    return likelihood.parts if isinstance(likelihood, Several) else (likelihood,)


def combined(parts: list[Likelihood]) -> Likelihood:
    """Joins the targets' likelihoods into one, which undoes `parts_of`."""
    return parts[0] if len(parts) == 1 else Several(tuple(parts))


def _slice_for_part(values: Any, index: int, count: int) -> Any:
    """Selects one target's entries from an interleaved array or `Labels`. None stays None."""
    if isinstance(values, Labels):
        return Labels._make(_slice_for_part(field, index, count) for field in values)
    return None if values is None else values[..., index::count]


def _interleaved(arrays: Any) -> Array:
    """Merges the targets' arrays, so that their entries alternate along the last axis."""
    xp = namespace(*arrays)
    stacked = xp.stack(xp.broadcast_arrays(*arrays), axis=-1)
    return stacked.reshape(*stacked.shape[:-2], -1)
