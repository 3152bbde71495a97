"""MAML, which adapts every weight."""

import dataclasses

from metadeconf.base.parts import Backbone


@dataclasses.dataclass(frozen=True)
class Maml(Backbone):
    """The backbone that `maml` builds. It overrides nothing, since the default hooks are MAML."""


def maml() -> Backbone:
    """Adapts every weight by gradient descent on the support set.

    Returns:
        A backbone, for the `backbone` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((1, 1, 1)), np.ones((1, 1, 1)))  # One task: x = 1, y = 1.
        >>> model, inner = md.models.mlp(()), md.InnerLoop(steps=1, learning_rate=0.1)
        >>> learner = md.learner(model, md.regression(), backbone=md.maml(), inner=inner)
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> state = md.with_parameters(state, {"head/kernel": np.zeros((1, 1))})  # w = b = 0.
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        >>> # The gradient of (wx + b - y)² is -2 for w and for b, so the step takes both to 0.2.
        >>> round(md.predict(learner, adapted, rows.x[0]).item(), 2)
        0.4

    References:
        Finn, Abbeel and Levine, "Model-agnostic meta-learning", ICML 2017.
    """
    return Maml()
