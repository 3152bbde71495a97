"""ANIL, which adapts the head alone."""

import dataclasses
from typing import Any

from metadeconf.base.errors import require
from metadeconf.base.learner import Learner
from metadeconf.base.parts import Backbone
from metadeconf.base.weight_names import HEAD, Named, is_under


@dataclasses.dataclass(frozen=True)
class Anil(Backbone):
    def check(self, learner: Learner) -> None:
        require(
            learner.adds_head,
            "anil adapts the library's head, and head=False adds none; name the other layers in "
            "InnerLoop(not_adapted=...).",
        )

    def start(self, params: Any, adaptable: Named) -> Named:
        return {name: weight for name, weight in adaptable.items() if is_under(name, [HEAD])}


def anil() -> Backbone:
    """Adapts the head alone. The outer loop trains the body, through the support set too.

    Returns:
        A backbone, for the `backbone` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> part = md.anil()
        >>> learner = md.learner(md.models.mlp((40,)), md.regression(), backbone=part)
        >>> part in learner.parts
        True

    References:
        Raghu, Raghu, Bengio and Vinyals, "Rapid learning or feature reuse?", ICLR 2020.
    """
    return Anil()
