"""Reptile, which needs neither second derivatives nor a query set."""

import dataclasses
from collections.abc import Callable

import jax
import optax

from metadeconf.base.parts import Backbone, LossAndMetric, Need
from metadeconf.base.weight_names import Named


@dataclasses.dataclass(frozen=True)
class Reptile(Backbone):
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
        >>> part = md.reptile()
        >>> learner = md.learner(md.models.mlp((40,)), md.regression(), backbone=part)
        >>> part in learner.parts
        True

    References:
        Nichol, Achiam and Schulman, "On first-order meta-learning algorithms", 2018.
    """
    return Reptile()
