"""Weight decay on the initial weights."""

import dataclasses
from typing import Any

import jax
import optax

from metadeconf.base.errors import require_number
from metadeconf.base.parts import Regularizer


@dataclasses.dataclass(frozen=True)
class WeightDecay(Regularizer):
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
        >>> part = md.weight_decay(1e-4)
        >>> learner = md.learner(md.models.mlp((40,)), md.regression(), regularizers=part)
        >>> part in learner.parts
        True

    References:
        Krogh and Hertz, "A simple weight decay can improve generalization", NIPS 1991.
    """
    require_number("The weight decay", weight)
    return WeightDecay(weight)
