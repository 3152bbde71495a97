"""MAML: Finn, Abbeel and Levine, "Model-agnostic meta-learning", ICML 2017."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import optax

from metadeconf.parts import Backbone


@dataclasses.dataclass(frozen=True)
class Maml(Backbone):
    def start(self, own: Any, weights: Any) -> Any:
        return weights

    def step(self, own: Any, fast: Any, gradient: Any, rates: Mapping[str, float]) -> Any:
        return {
            name: optax.tree.add_scale(fast[name], -rates[name], gradient[name]) for name in fast
        }

    def merge(self, own: Any, weights: Any, fast: Any) -> Any:
        return fast


def maml() -> Backbone:
    """Adapts every weight by gradient descent on the support set."""
    return Maml()
