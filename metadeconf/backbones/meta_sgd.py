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
    """The backbone that `meta_sgd` builds: its parameters are inner rates, one per weight."""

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
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.zeros((1, 1, 1)), np.ones((1, 1, 1)))  # One task: x = 0, y = 1.
        >>> model, inner = md.models.mlp(()), md.InnerLoop(steps=1, learning_rate=0.1)
        >>> learner = md.learner(model, md.regression(), backbone=md.meta_sgd(), inner=inner)
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> [name for name in md.parameters(state) if name.startswith("backbone")]  # The rates.
        ['backbone/head/bias', 'backbone/head/kernel']
        >>> state = md.with_parameters(state, {"backbone/head/bias": np.array([[0.3]])})
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        >>> round(md.predict(learner, adapted, rows.x[0]).item(), 2)  # The bias moved by 0.3 × 2.
        0.6

    References:
        Li, Zhou, Chen and Li, "Meta-SGD: learning to learn quickly", 2017.
    """
    return MetaSgd()
