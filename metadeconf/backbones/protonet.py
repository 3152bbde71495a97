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

# A class without support rows gets a logit this far below the lowest. Any large value would do: the
# class is never predicted (e⁻³⁰ is about 1e-13), yet its loss stays finite.
_ABSENT_MARGIN = 30


class PrototypeHead(Head):
    """A head whose logits are minus the squared distances to the classes' prototypes."""

    def apply(self, weights: Any, features: jax.Array, context: HeadContext) -> jax.Array:
        prototypes, present = weights
        logits = -jnp.square(features[:, None] - prototypes).sum(-1)
        floor = jax.lax.stop_gradient(logits.min(-1, keepdims=True)) - _ABSENT_MARGIN
        return jnp.where(present, logits, floor)[:, None]


@dataclasses.dataclass(frozen=True)
class Protonet(ClosedForm):
    """The backbone that `protonet` builds: it adapts by averaging each class's features."""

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
        >>> import jax, numpy as np
        >>> x, y = np.array([[[0.0], [2.0], [5.0]]]), np.array([[0, 0, 1]])
        >>> rows = md.Rows(x, y)  # One task, whose classes have the means 1 and 5.
        >>> learner = md.learner(md.models.mlp(()), md.classification(2), backbone=md.protonet())
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        >>> md.predict(learner, adapted, np.array([[2.0]])).round().tolist()  # -(2-1)², -(2-5)²
        [[-1.0, -9.0]]

    References:
        Snell, Swersky and Zemel, "Prototypical networks for few-shot learning", NeurIPS 2017.
    """
    return Protonet()
