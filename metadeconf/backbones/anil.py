"""ANIL, which adapts the head alone."""

import dataclasses
from typing import Any

from metadeconf.base.errors import require
from metadeconf.base.learner import Learner
from metadeconf.base.parts import Backbone
from metadeconf.base.weight_names import HEAD, Named, is_under


@dataclasses.dataclass(frozen=True)
class Anil(Backbone):
    """The backbone that `anil` builds: its only fast weights are the head's."""

    def check(self, learner: Learner) -> None:
        require(
            learner.adds_head,
            "anil adapts the library's head, and head=False adds none; name the other layers in "
            "InnerLoop(not_adapted=...).",
        )

    def start(self, params: Any, adaptable: Named) -> Named:
        return {name: weight for name, weight in adaptable.items() if is_under(name, [HEAD])}


def anil() -> Backbone:
    """Adapts the head alone. The outer loop trains the body, through the support set too.

    Returns:
        A backbone, for the `backbone` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((1, 1, 1)), np.ones((1, 1, 1)))  # One task: x = 1, y = 1.
        >>> learner = md.learner(md.models.mlp((8,)), md.regression(), backbone=md.anil())
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        >>> for part in ("model", "head"):
        ...     before, after = (md.weights(learner, source, part) for source in (state, adapted))
        ...     is_same = jax.tree.all(jax.tree.map(np.array_equal, before, after))
        ...     print(part, "is unchanged" if is_same else "has adapted")
        model is unchanged
        head has adapted

    References:
        Raghu, Raghu, Bengio and Vinyals, "Rapid learning or feature reuse?", ICLR 2020.
    """
    return Anil()
