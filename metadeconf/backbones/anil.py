"""ANIL: Raghu, Raghu, Bengio and Vinyals, "Rapid learning or feature reuse?", ICLR 2020."""

import dataclasses
from typing import Any

from metadeconf.parts import Backbone
from metadeconf.weights import HEAD, Named, is_under


@dataclasses.dataclass(frozen=True)
class Anil(Backbone):
    def start(self, own: Any, adaptable: Named) -> Named:
        return {name: weight for name, weight in adaptable.items() if is_under(name, [HEAD])}


def anil() -> Backbone:
    """Adapts the head alone. The outer loop trains the body, through the support set too."""
    return Anil()
