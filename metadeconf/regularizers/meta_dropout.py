"""Meta-Dropout, which learns the noise of the support pass."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.base.contexts import Layout, Pass
from metadeconf.base.errors import require, require_count
from metadeconf.base.learner import Learner
from metadeconf.base.model import Linear
from metadeconf.base.parts import Need, Regularizer
from metadeconf.base.weight_names import HEAD

# The standard deviation of the twins' initial kernels. It is a rule of thumb, small enough that the
# noise starts out almost independent of the input.
_FIRST_DEVIATION = 0.02


@dataclasses.dataclass(frozen=True)
class MetaDropout(Regularizer):
    """The regularizer that `meta_dropout` builds.

    Its parameters are a twin of each linear layer, which reads the same input and sets that layer's
    noise.

    Attributes:
        draws: How many noisy support passes an inner step averages at test time.
    """

    draws: int

    needs = frozenset({Need.UNROLLING})

    @property
    def test_draws(self) -> int:
        return self.draws

    def check(self, learner: Learner) -> None:
        require(
            not learner.inner.first_order,
            "meta_dropout learns its noise through the inner gradients, which first_order holds "
            "constant; leave one of them out.",
        )

    def init(self, key: jax.Array, layout: Layout) -> Any:
        shapes = {name: layout.layers[name] for name in layout.model_layers(self.name)}
        if HEAD in layout.layers:
            shapes[HEAD] = (layout.layers[HEAD][0], 1)
        draw = jax.nn.initializers.normal(_FIRST_DEVIATION, layout.dtype)
        return {
            name: {
                "kernel": draw(jax.random.fold_in(key, index), shape),
                "bias": jnp.zeros(shape[-1], layout.dtype),
            }
            for index, (name, shape) in enumerate(shapes.items())
        }

    def at_linear(self, params: Any, layer: Linear, context: Pass) -> jax.Array:
        outputs, twin = layer.outputs, params[layer.name]
        level = layer.with_kernel(twin["kernel"]) + twin["bias"]
        noise: Any = 0
        if context.role == "support" and not context.supplies:
            noise = jax.random.normal(context.key, outputs.shape, outputs.dtype)
        if layer.name == HEAD:
            return outputs + jax.nn.softplus(level) * noise
        return outputs * jax.nn.softplus(level + noise)


def meta_dropout(test_draws: int = 30) -> Regularizer:
    """Perturbs the support pass with noise that is meta-learned, at test time too.

    Each linear layer's output is multiplied by softplus(g + ε), where g comes from a twin of the
    layer and ε is normal. The head's scores get additive noise. Query passes have ε = 0.

    Its paper also clips the outer gradient to ±3, which is left to your optimizer.

    Args:
        test_draws: At test time, an inner step averages this many draws, and costs as many passes.

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((1, 1, 1)), np.ones((1, 1, 1)))  # One task: x = 1, y = 1.
        >>> model, part = md.models.mlp((2,)), md.meta_dropout(test_draws=2)
        >>> learner = md.learner(model, md.regression(), regularizers=part)
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> def predict(support_key, query_key):
        ...     adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]), key=support_key)
        ...     return md.predict(learner, adapted, rows.x[0], key=query_key).item()
        >>> first, second = jax.random.split(jax.random.key(0))
        >>> predict(first, first) == predict(second, first)  # Adaptation is noisy.
        False
        >>> predict(first, first) == predict(first, second)  # The query pass is not.
        True

    References:
        Lee, Nam, Yang and Hwang, "Meta dropout: learning to perturb latent features for
        generalization", ICLR 2020.
    """
    require_count("test_draws", test_draws)
    return MetaDropout(test_draws)
