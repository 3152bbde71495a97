"""A mixture of Bayesian linear heads."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.backbones.bayesian import (
    FIRST_LOG_NOISE,
    Bayesian,
    BayesianHead,
)
from metadeconf.base.contexts import Layout
from metadeconf.base.episodes import Rows, label_weights
from metadeconf.base.errors import require_count
from metadeconf.base.head import HeadContext
from metadeconf.base.model import FEATURES
from metadeconf.base.parts import Backbone
from metadeconf.base.predictive import Gaussians
from metadeconf.base.weight_names import HEAD, Named
from metadeconf.gp import linear_heads


class MixtureHead(BayesianHead):
    """A head that mixes the predictive distributions of several Bayesian linear regressions."""

    def predictive(self, weights: Any, features: jax.Array, context: HeadContext) -> Gaussians:
        params, posterior = weights
        log_weights, means, variances = linear_heads.predictive(params, posterior, features)
        return Gaussians(log_weights, means.swapaxes(0, 1), variances.T)


@dataclasses.dataclass(frozen=True)
class Mixture(Bayesian):
    """The backbone that `mixture` builds: it adapts by conditioning each linear head exactly."""

    heads: int
    size: int

    head = MixtureHead()

    def init(self, key: jax.Array, layout: Layout) -> Any:
        width = layout.sites[FEATURES][-1]
        draw = jax.nn.initializers.lecun_normal(in_axis=0, out_axis=(1, 2))
        return {
            "kernel": draw(key, (width, self.heads, self.size), layout.dtype),
            "bias": jnp.zeros((self.heads, self.size), layout.dtype),
            "log_prior": jnp.zeros(self.heads, layout.dtype),
            "log_noise": jnp.array(FIRST_LOG_NOISE, layout.dtype),
        }

    def solve(self, params: Any, features: jax.Array, support: Rows) -> Named:
        weights = label_weights(support).astype(features.dtype)
        return {HEAD: (params, linear_heads.condition(params, features, support.y, weights))}


def mixture(heads: int = 32, size: int = 4, *, likelihood_weight: float = 1.0) -> Backbone:
    """Averages many small Bayesian linear heads by how well each explains the support set.

    It is for regression, and gives predictive intervals.

    Args:
        heads: The number of heads. Each can learn one kind of task, such as one frequency of a
            wave.
        size: How many features a head has. Its weights have a unit normal prior.
        likelihood_weight: The weight of the query labels' negative log-likelihood, which is added
            to the squared error. With 0 the intervals are not trained.

    Returns:
        A backbone, for the `backbone` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> x = np.array([[[-5.0], [5.0]]])
        >>> episodes, key = md.Episodes(md.Rows(x, x), md.Rows(x, x)), jax.random.key(0)
        >>> learner = md.learner(md.models.mlp(()), md.regression(), backbone=md.mixture(2, 1))
        >>> # Let one head fit a slope alone, and the other a constant alone.
        >>> kernel, bias = np.array([[[1.0], [0.0]]]), np.array([[0.0], [5.0]])
        >>> heads = {"backbone/kernel": kernel, "backbone/bias": bias}
        >>> state = md.with_parameters(md.init(learner, key, episodes), heads)
        >>> for y in (x[0], np.full((2, 1), 3.0)):  # The tasks y = x and y = 3 each pick a head.
        ...     adapted = md.adapt(learner, state, md.Rows(x[0], y))
        ...     print(round(md.predict(learner, adapted, np.array([[2.0]])).item(), 1))
        2.0
        3.0

    References:
        The mixture is our own. Each head is that of Harrison, Sharma and Pavone, "Meta-learning
        priors for efficient online Bayesian regression", WAFR 2018.
    """
    require_count("heads", heads)
    require_count("size", size)
    return Mixture(likelihood_weight, heads, size)
