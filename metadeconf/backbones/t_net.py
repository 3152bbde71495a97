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
    """The backbone that `t_net` builds: its parameters are a square matrix for each layer."""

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
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.zeros((1, 1, 1)), np.ones((1, 1, 1)))  # One task: x = 0, y = 1.
        >>> model, inner = md.models.mlp((1,)), md.InnerLoop(steps=1, learning_rate=0.1)
        >>> learner = md.learner(model, md.regression(), backbone=md.t_net(), inner=inner)
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> for scale in (1.0, 2.0):  # The head's map scales both its gradient and its output.
        ...     state = md.with_parameters(state, {"backbone/head": np.full((1, 1), scale)})
        ...     adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        ...     print(round(md.predict(learner, adapted, rows.x[0]).item(), 2))
        0.2
        0.8

    References:
        Lee and Choi, "Gradient-based meta-learning with learned layerwise metric and subspace",
        ICML 2018.
    """
    return TNet()
