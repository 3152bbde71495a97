"""T-Net, which learns a metric for each layer."""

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
    """Adapts as MAML does, with a square map after each linear layer that warps the inner steps.

    The maps start as the identity. They are meta-learned, and never adapted.

    Returns:
        A backbone, for the `backbone` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> part = md.t_net()
        >>> learner = md.learner(md.models.mlp((40,)), md.regression(), backbone=part)
        >>> part in learner.parts
        True

    References:
        Lee and Choi, "Gradient-based meta-learning with learned layerwise metric and subspace",
        ICML 2018.
    """
    return TNet()
