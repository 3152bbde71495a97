"""Several targets, each of its own kind, whose labels take turns along the last axis."""

import dataclasses
from collections.abc import Callable
from typing import Any

from metadeconf.gp.arrays import Array, namespace
from metadeconf.gp.likelihoods.base import Labels, Likelihood


def _for_each_part(method: str) -> Callable[..., Any]:
    """Returns a method that gives each part its own labels, and interleaves what they return."""

    def dispatch(self: "Several", *arguments: Any) -> Any:
        count = len(self.parts)
        results = [
            getattr(part, method)(*(_own(argument, place, count) for argument in arguments))
            for place, part in enumerate(self.parts)
        ]
        if isinstance(results[0], tuple):
            return tuple(map(_interleaved, zip(*results, strict=True)))
        return _interleaved(results)

    return dispatch


@dataclasses.dataclass(frozen=True)
class Several(Likelihood):
    """Label i belongs to part i modulo their number."""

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
    """Returns each target's own likelihood."""
    return likelihood.parts if isinstance(likelihood, Several) else (likelihood,)


def combined(parts: list[Likelihood]) -> Likelihood:
    """Undoes `parts_of`."""
    return parts[0] if len(parts) == 1 else Several(tuple(parts))


def _own(values: Any, place: int, count: int) -> Any:
    if isinstance(values, Labels):
        return Labels._make(_own(field, place, count) for field in values)
    return None if values is None else values[..., place::count]


def _interleaved(arrays: Any) -> Array:
    xp = namespace(*arrays)
    stacked = xp.stack(xp.broadcast_arrays(*arrays), axis=-1)
    return stacked.reshape(*stacked.shape[:-2], -1)
