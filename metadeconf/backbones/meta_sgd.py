"""Meta-SGD, which learns an inner rate for each weight."""

import dataclasses

import jax
import jax.numpy as jnp

from metadeconf.base.contexts import Layout
from metadeconf.base.errors import require
from metadeconf.base.learner import Learner
from metadeconf.base.parts import Backbone
from metadeconf.base.weight_names import Named, by_name


@dataclasses.dataclass(frozen=True)
class MetaSgd(Backbone):
    def check(self, learner: Learner) -> None:
        require(
            not learner.inner.learn_rates,
            "meta_sgd already learns the inner rates; leave out learn_rates.",
        )

    def init(self, key: jax.Array, layout: Layout) -> Named:
        weights = by_name(layout.weights)
        return {name: jnp.full_like(weights[name], rate) for name, rate in layout.rates.items()}

    def rates(self, params: Named, rates: Named) -> Named:
        return params


def meta_sgd() -> Backbone:
    """Adapts as MAML does, with a meta-learned inner rate for every single weight.

    The rates start at the inner loop's, are shared by all steps, and may turn negative.

    Returns:
        A backbone, for the `backbone` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> part = md.meta_sgd()
        >>> learner = md.learner(md.models.mlp((40,)), md.regression(), backbone=part)
        >>> part in learner.parts
        True

    References:
        Li, Zhou, Chen and Li, "Meta-SGD: learning to learn quickly", 2017.
    """
    return MetaSgd()
