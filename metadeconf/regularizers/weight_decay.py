"""Weight decay on the initial weights."""

import dataclasses
from typing import Any

import jax
import optax

from metadeconf.base.errors import require_number
from metadeconf.base.parts import Regularizer


@dataclasses.dataclass(frozen=True)
class WeightDecay(Regularizer):
    """The regularizer that `weight_decay` builds: an L2 penalty in the outer loss."""

    weight: float

    def penalty(self, params: Any, weights: Any) -> jax.Array:
        return self.weight / 2 * optax.tree.norm(weights, squared=True)


def weight_decay(weight: float = 1e-4) -> Regularizer:
    """Adds `weight` · ‖θ‖²/2 on the network's initial weights to the outer loss.

    That is the `weight_decay` of PyTorch's Adam. For the decoupled form, use `optax.adamw`.

    Args:
        weight: The weight of the penalty.

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.zeros((1, 1, 1)), np.zeros((1, 1, 1)))  # One task: x = 0, y = 0.
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> model, part = md.models.mlp(()), md.weight_decay(0.1)
        >>> learner = md.learner(model, md.regression(), regularizers=part)
        >>> state = md.init(learner, key, episodes)
        >>> state = md.with_parameters(state, {"head/kernel": np.full((1, 1), 3.0)})
        >>> # The squared error is 0, which leaves 0.1 × 3² / 2.
        >>> round(md.meta_loss(learner, state, key, episodes).item(), 2)
        0.45

    References:
        Krogh and Hertz, "A simple weight decay can improve generalization", NIPS 1991.
    """
    require_number("The weight decay", weight)
    return WeightDecay(weight)
