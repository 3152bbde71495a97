"""DropGrad, which puts noise on the inner gradients."""

import dataclasses
import math
from typing import Any

import jax
import optax

from metadeconf.base.contexts import Pass
from metadeconf.base.errors import require_choice, require_share
from metadeconf.base.parts import Need, Regularizer
from metadeconf.base.weight_names import Named


def _binary(key: jax.Array, like: jax.Array, rate: float) -> jax.Array:
    """Draws inverted dropout noise: 0 with probability `rate`, and otherwise 1 / (1 - rate)."""
    return jax.random.bernoulli(key, 1 - rate, like.shape).astype(like.dtype) / (1 - rate)


def _gaussian(key: jax.Array, like: jax.Array, rate: float) -> jax.Array:
    """Draws normal noise with the mean and variance of `_binary`."""
    return 1 + math.sqrt(rate / (1 - rate)) * jax.random.normal(key, like.shape, like.dtype)


NOISES = {"gaussian": _gaussian, "binary": _binary}


@dataclasses.dataclass(frozen=True)
class Dropgrad(Regularizer):
    """The regularizer that `dropgrad` builds. `noise` is a key of `NOISES`."""

    rate: float
    noise: str

    needs = frozenset({Need.INNER_STEPS})

    def inner_gradient(self, params: Any, gradient: Named, context: Pass) -> Named:
        if not context.training:
            return gradient
        keys, draw = optax.tree.split_key_like(context.key, gradient), NOISES[self.noise]
        return jax.tree.map(lambda leaf, key: leaf * draw(key, leaf, self.rate), gradient, keys)


def dropgrad(rate: float = 0.1, *, noise: str = "gaussian") -> Regularizer:
    """Multiplies each inner gradient entry by fresh noise, in training only.

    Args:
        rate: p. The noise has mean 1 and variance p / (1 − p).
        noise: "gaussian", or "binary", which is 0 with the chance p.

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.zeros((1, 1, 1)), np.ones((1, 1, 1)))  # One task: x = 0, y = 1.
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> model, inner = md.models.mlp(()), md.InnerLoop(steps=1, learning_rate=0.25)
        >>> part = md.dropgrad(0.5, noise="binary")
        >>> learner = md.learner(model, md.regression(), inner=inner, regularizers=part)
        >>> state = md.init(learner, key, episodes)
        >>> # A plain step would go halfway to y. Doubled, it arrives; dropped, it stays at 0.
        >>> keys = jax.random.split(key, 30)
        >>> losses = np.array([md.meta_loss(learner, state, key, episodes) for key in keys])
        >>> np.unique(losses.round()).tolist()
        [0.0, 1.0]

    References:
        Tseng et al., "Regularizing meta-learning via gradient dropout", ACCV 2020.
    """
    require_share("DropGrad's rate", rate)
    require_choice("DropGrad noise", noise, NOISES)
    return Dropgrad(float(rate), noise)
