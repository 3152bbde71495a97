"""A mixture of Bayesian linear heads."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metadeconf.backbones.bayesian import (
    FIRST_LOG_NOISE,
    Bayesian,
    BayesianHead,
    noise_variance,
    precisions,
)
from metadeconf.base.contexts import Layout
from metadeconf.base.episodes import Rows, label_weights
from metadeconf.base.errors import require_count
from metadeconf.base.head import HeadContext
from metadeconf.base.model import FEATURES
from metadeconf.base.parts import Backbone
from metadeconf.base.predictive import Gaussians
from metadeconf.base.weight_names import HEAD, Named
from metadeconf.gp.linear_algebra import whitener


class WeightPosterior(NamedTuple):
    """One head's weights are normal, with covariance `root.T @ root`."""

    mean: jax.Array
    root: jax.Array
    log_evidence: jax.Array


class MixtureHead(BayesianHead):
    def predictive(self, weights: Any, features: jax.Array, context: HeadContext) -> Gaussians:
        params, posterior = weights
        bases = _bases(params, features)
        spread = jnp.einsum("ked,rkd->rke", posterior.root, bases)
        return Gaussians(
            jax.nn.log_softmax(params["log_prior"] + posterior.log_evidence),
            jnp.einsum("rkd,kdn->rkn", bases, posterior.mean),
            jnp.square(spread).sum(-1) + noise_variance(params["log_noise"]),
        )


@dataclasses.dataclass(frozen=True)
class Mixture(Bayesian):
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
        bases = jnp.where(label_weights(support)[:, None, None] > 0, _bases(params, features), 0)
        y = support.y
        if support.weights is not None:
            factors = jnp.sqrt(precisions(support))[:, None]
            bases, y = bases * factors[..., None], y * factors
        fit = functools.partial(_posterior, y, noise_variance(params["log_noise"]))
        return {HEAD: (params, jax.vmap(fit, in_axes=1)(bases))}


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
        >>> part = md.mixture(heads=8)
        >>> learner = md.learner(md.models.mlp((40,)), md.regression(), backbone=part)
        >>> part in learner.parts
        True

    References:
        The mixture is our own. Each head is that of Harrison, Sharma and Pavone, "Meta-learning
        priors for efficient online Bayesian regression", WAFR 2018.
    """
    require_count("heads", heads)
    require_count("size", size)
    return Mixture(likelihood_weight, heads, size)


def _bases(params: Any, features: jax.Array) -> jax.Array:
    return jnp.einsum("rf,fkd->rkd", features, params["kernel"]) + params["bias"]


def _posterior(y: jax.Array, noise: jax.Array, basis: jax.Array) -> WeightPosterior:
    """The evidence leaves out the terms that all heads share."""
    identity = jnp.eye(basis.shape[-1], dtype=basis.dtype)
    root = whitener(basis.T @ basis / noise + identity)
    explained = root @ (basis.T @ y) / noise
    log_evidence = jnp.square(explained).sum() / 2 + y.shape[-1] * jnp.log(jnp.diag(root)).sum()
    return WeightPosterior(root.T @ explained, root, log_evidence)
