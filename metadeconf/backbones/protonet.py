"""Prototypical networks, which score a class by its distance."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.base.closed_form import ClosedForm
from metadeconf.base.episodes import Rows, label_weights
from metadeconf.base.errors import require
from metadeconf.base.head import Head, HeadContext
from metadeconf.base.learner import Learner
from metadeconf.base.parts import Backbone
from metadeconf.base.weight_names import HEAD, Named

# A class without support rows scores this far below the rest: never chosen, yet of finite loss.
_ABSENT_MARGIN = 30


class PrototypeHead(Head):
    def apply(self, weights: Any, features: jax.Array, context: HeadContext) -> jax.Array:
        prototypes, present = weights
        logits = -jnp.square(features[:, None] - prototypes).sum(-1)
        floor = jax.lax.stop_gradient(logits.min(-1, keepdims=True)) - _ABSENT_MARGIN
        return jnp.where(present, logits, floor)[:, None]


@dataclasses.dataclass(frozen=True)
class Protonet(ClosedForm):
    head = PrototypeHead()
    fits_targets = True

    def check(self, learner: Learner) -> None:
        require(
            learner.objective.ways,
            "protonet compares rows with class means, and regression has no classes; use ridge.",
        )

    def solve(self, params: Any, features: jax.Array, support: Rows) -> Named:
        members = support.y * label_weights(support)[:, None]
        sizes = members.sum(0)
        return {HEAD: (members.T @ features / jnp.where(sizes > 0, sizes, 1)[:, None], sizes > 0)}


def protonet() -> Backbone:
    """Scores each class by minus the squared distance to its mean support features.

    Before adaptation, it answers from an empty support set, which gives a constant.

    Returns:
        A backbone, for the `backbone` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> part = md.protonet()
        >>> learner = md.learner(md.models.mlp((40,)), md.classification(5), backbone=part)
        >>> part in learner.parts
        True

    References:
        Snell, Swersky and Zemel, "Prototypical networks for few-shot learning", NeurIPS 2017.
    """
    return Protonet()
