"""Reptile, which needs neither second derivatives nor a query set."""

import dataclasses
from collections.abc import Callable

import jax
import optax

from metadeconf.base.parts import Backbone, LossAndMetric, Need
from metadeconf.base.weight_names import Named


@dataclasses.dataclass(frozen=True)
class Reptile(Backbone):
    """The backbone that `reptile` builds: its outer loss measures how far the weights adapted."""

    lacks = frozenset({Need.QUERY_LOSS, Need.UNROLLING})
    works_by = "only moves the initial weights toward the adapted ones"

    def outer_loss(
        self,
        start: Named,
        fast: Named,
        support_loss: Callable[[Named], jax.Array],
        score_query: Callable[[Named], LossAndMetric],
    ) -> LossAndMetric:
        distance = optax.tree.norm(optax.tree.sub(start, fast), squared=True)
        return distance / 2, score_query(fast)[1]


def reptile() -> Backbone:
    """Moves the initial weights θ toward each task's adapted weights φ.

    The outer loss is ½‖θ − φ‖² with φ held constant, so `optax.sgd(ε)` gives the published update.
    Query rows serve only the reported metric, and there need be none.

    Returns:
        A backbone, for the `backbone` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.zeros((1, 1, 1)), np.ones((1, 1, 1)))  # One task: x = 0, y = 1.
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> model, inner = md.models.mlp(()), md.InnerLoop(steps=1, learning_rate=0.2)
        >>> learner = md.learner(model, md.regression(), backbone=md.reptile(), inner=inner)
        >>> state = md.init(learner, key, episodes)
        >>> # The step moves the bias from 0 to 0.4, so the outer loss is 0.4² / 2.
        >>> round(md.meta_loss(learner, state, key, episodes).item(), 2)
        0.08

    References:
        Nichol, Achiam and Schulman, "On first-order meta-learning algorithms", 2018.
    """
    return Reptile()
