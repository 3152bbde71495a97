"""A meta-learner written down in plain values, so that a stored model can be built again."""

import dataclasses
from typing import Any

from metadeconf.base.codec import Stored

# A call that `learners.built` makes: the name of a factory, and all of its keyword arguments.
Call = tuple[str, dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Architecture(Stored):
    """Describes a learner in plain values, from which a stored fit builds it again.

    Attributes:
        inner: The arguments of `InnerLoop`.
        outer: The arguments of the outer optimizer, which only training reads.
    """

    network: Call
    backbone: Call
    regularizers: list[Call]
    inner: dict[str, Any]
    outer: dict[str, Any]
    ways: int | None
