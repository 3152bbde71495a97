"""MAML: Finn, Abbeel and Levine, "Model-agnostic meta-learning", ICML 2017."""

import dataclasses

from metadeconf.base.parts import Backbone


@dataclasses.dataclass(frozen=True)
class Maml(Backbone):
    """Every hook's default is MAML's."""


def maml() -> Backbone:
    """Adapts every weight by gradient descent on the support set."""
    return Maml()
