"""T-Net: Lee and Choi, "Gradient-based meta-learning with learned layerwise metric and
subspace", ICML 2018."""

import dataclasses

import jax
import jax.numpy as jnp

from metadeconf.base.contexts import Layout, Pass
from metadeconf.base.model import Linear
from metadeconf.base.parts import Backbone
from metadeconf.base.weight_names import Named


@dataclasses.dataclass(frozen=True)
class TNet(Backbone):
    def init(self, key: jax.Array, layout: Layout) -> Named:
        layout.model_layers(self.name)
        return {
            name: jnp.eye(shape[-1], dtype=layout.dtype) for name, shape in layout.layers.items()
        }

    def at_linear(self, params: Named, layer: Linear, context: Pass) -> jax.Array:
        return layer.outputs @ params[layer.name]


def t_net() -> Backbone:
    """MAML with a square map after each linear layer, which warps the inner steps.

    The maps start as the identity. They are meta-learned, and never adapted.
    """
    return TNet()
