"""MAML, which adapts every weight."""

import dataclasses

from metadeconf.base.parts import Backbone


@dataclasses.dataclass(frozen=True)
class Maml(Backbone):
    """Every hook's default is MAML's."""


def maml() -> Backbone:
    """Adapts every weight by gradient descent on the support set.

    Returns:
        A backbone, for the `backbone` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> part = md.maml()
        >>> learner = md.learner(md.models.mlp((40,)), md.regression(), backbone=part)
        >>> part in learner.parts
        True

    References:
        Finn, Abbeel and Levine, "Model-agnostic meta-learning", ICML 2017.
    """
    return Maml()
