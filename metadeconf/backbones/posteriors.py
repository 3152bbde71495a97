"""Conditions a Gaussian process on a support set, for numbers exactly and for classes by Laplace's
approximation: Rasmussen and Williams, "Gaussian Processes for Machine Learning", chapters 2 and 3.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from metadeconf.backbones.linear_algebra import whitener
from metadeconf.backbones.prior_kernel import dot

_NEWTON_STEPS = 2


class Posterior(NamedTuple):
    """For a row whose covariances with the support rows are `k`, the mean moves by `k @ weights`
    and the variance falls by `|root @ k|²`. The evidence leaves out what all priors share."""

    weights: jax.Array
    root: jax.Array
    log_evidence: jax.Array


def given_numbers(
    covariance: jax.Array, mean: jax.Array, y: jax.Array, mask: jax.Array, noise: jax.Array
) -> Posterior:
    """`mean` and `y` are `[rows, targets]`, and `noise` has each row's variance."""
    # Rounding errors grow with the rows, and would make the factor fail where rows repeat.
    rounding = jnp.finfo(covariance.dtype).eps * (100 + 2 * mask.sum()) * jnp.diag(covariance)
    diagonal = jnp.where(mask, noise + rounding, 1)
    root = whitener(jnp.outer(mask, mask) * covariance + jnp.diag(diagonal))
    log_determinant = -2 * jnp.log(jnp.diag(root)).sum()
    root = root * mask
    residuals = dot(root, y - mean)
    log_evidence = -(jnp.square(residuals).sum() + y.shape[-1] * log_determinant) / 2
    return Posterior(dot(root.T, residuals), root, log_evidence)


def given_classes(
    covariance: jax.Array, mean: jax.Array, y: jax.Array, mask: jax.Array
) -> Posterior:
    """`mean` has the prior's logits and `y` one-hot labels, both `[rows, ways]`. `mask` may weigh.

    All classes share one bound on a row's curvature, so that one factor serves them all. With two
    classes the bound is exact, and these are Newton's steps.
    """
    moved = jnp.zeros_like(mean)
    for _ in range(_NEWTON_STEPS):
        chances = jax.nn.softmax(mean + moved)
        spread = jnp.sqrt(mask * 1.0) * jnp.sqrt(2 * (chances * (1 - chances)).max(-1) + 1e-6)
        identity = jnp.eye(len(mask), dtype=covariance.dtype)
        factor = whitener(identity + jnp.outer(spread, spread) * covariance)
        root = factor * spread
        pull = jnp.square(spread)[:, None] * moved + mask[:, None] * (y - chances)
        weights = pull - dot(root.T, dot(root, dot(covariance, pull)))
        moved = dot(covariance, weights)
    fit = (mask[:, None] * y * jax.nn.log_softmax(mean + moved)).sum()
    complexity = (weights * moved).sum() / 2 - (y.shape[-1] - 1) * jnp.log(jnp.diag(factor)).sum()
    return Posterior(weights, root, fit - complexity)
