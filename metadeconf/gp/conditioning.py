"""Conditions a Gaussian process on a support set.

Normal labels have a closed form. Classes use Laplace's approximation, and other labels expectation
propagation: Rasmussen and Williams, "Gaussian Processes for Machine Learning", chapters 2 and 3.
All functions take any leading axes, such as tasks and the components of a mixture.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from metadeconf.base.codec import Stored
from metadeconf.gp.arrays import (
    Array,
    constant,
    dot,
    inverse_factor,
    log_softmax,
    middle_values,
    namespace,
    normal_log_density,
    repeat,
)
from metadeconf.gp.distributions import with_extra_zeros
from metadeconf.gp.likelihoods.base import Labels, Likelihood


class Posterior(NamedTuple):
    """Holds what a support set says about other rows.

    For a row whose covariances with the support rows are `k`, the mean moves by `k @ weights`, and
    the variance falls by `|root @ k|²`. The evidence leaves out what all priors share.
    """

    weights: Array
    root: Array
    log_evidence: Array

    def at(self, between: Array, variances: Array) -> tuple[Array, Array]:
        """Returns the change of other rows' means `[..., rows, N]`, and their variances.

        `between` has their covariances with the support rows, `[..., support rows, rows]`.
        """
        left = variances - (dot(self.root, between) ** 2).sum(-2)
        return dot(between.mT, self.weights), namespace(left).maximum(left, 0)


def ridge_weights(covariance: np.ndarray, residuals: np.ndarray, noise: Array) -> np.ndarray:
    """Returns only the `weights` of `given_numbers`, which is quicker. `noise` may be a number."""
    identity = np.eye(covariance.shape[-1], dtype=covariance.dtype)
    diagonal = identity * np.asarray(noise, covariance.dtype)[..., None]
    return np.linalg.solve(covariance + diagonal, residuals)


def given_numbers(covariance: Array, residuals: Array, noise: Array, mask: Array) -> Posterior:
    """Conditions exactly on `residuals` `[..., rows, N]`. `noise` has each row's variance."""
    xp = namespace(covariance)
    own = xp.diagonal(covariance, axis1=-2, axis2=-1)
    # Rounding errors grow with the rows, and would make the factor fail where rows repeat.
    rounding = float(xp.finfo(own.dtype).eps) * (100 + 2 * mask.sum(-1, keepdims=True)) * own
    diagonal = xp.where(mask, noise + rounding, 1)[..., None] * xp.eye(
        own.shape[-1], dtype=own.dtype
    )
    root = inverse_factor(mask[..., None] * mask[..., None, :] * covariance + diagonal)
    log_determinant = -2 * xp.log(xp.diagonal(root, axis1=-2, axis2=-1)).sum(-1)
    root = root * mask[..., None, :]
    whitened = dot(root, residuals)
    log_evidence = -((whitened**2).sum((-2, -1)) + residuals.shape[-1] * log_determinant) / 2
    return Posterior(dot(root.mT, whitened), root, log_evidence)


def given_classes(
    covariance: Array, mean: Array, y: Array, weights: Array, steps: int
) -> Posterior:
    """Conditions logits on one-hot labels. The prior `mean` and `y` are `[..., rows, ways]`.

    All classes share one bound on a row's curvature, so that one factor serves them all. With two
    classes the bound is exact, and the `steps` are Newton's.
    """
    xp = namespace(covariance)
    moved, identity = xp.zeros_like(mean), xp.eye(mean.shape[-2], dtype=covariance.dtype)
    for _ in range(steps):
        chances = xp.exp(log_softmax(mean + moved))
        spread = xp.sqrt(weights * 1.0) * xp.sqrt(2 * (chances * (1 - chances)).max(-1) + 1e-6)
        factor = inverse_factor(identity + spread[..., None] * spread[..., None, :] * covariance)
        root = factor * spread[..., None, :]
        pull = spread[..., None] ** 2 * moved + weights[..., None] * (y - chances)
        solved = pull - dot(root.mT, dot(root, dot(covariance, pull)))
        moved = dot(covariance, solved)
    fit = (weights[..., None] * y * log_softmax(mean + moved)).sum((-2, -1))
    log_factor = xp.log(xp.diagonal(factor, axis1=-2, axis2=-1)).sum(-1)
    complexity = (solved * moved).sum((-2, -1)) / 2 - (y.shape[-1] - 1) * log_factor
    return Posterior(solved, root, fit - complexity)


class Latent(NamedTuple):
    """Holds the prior at the support rows.

    Attributes:
        covariance: `[..., rows, rows]`.
        mean, noise: `[..., rows]`. The noise is a variance on the latent scale.
        zeros: The probability of an extra zero, in the same shape.
        limit: How many standard deviations a label may be off before it is doubted.
    """

    covariance: Array
    mean: Array
    noise: Array
    zeros: Array
    limit: Array

    @property
    def variances(self) -> Array:
        return namespace(self.covariance).diagonal(self.covariance, axis1=-2, axis2=-1)


class Sites(NamedTuple):
    """Holds, for each label, the normal measurement that stands in for it.

    Attributes:
        correction: What the label's log probability differs by from that of the measurement.
        surprise: How far the label lies from what the other rows predict, in standard deviations.
    """

    values: Array
    variances: Array
    correction: Array
    surprise: Array


def residuals_of(likelihood: Likelihood, labels: Labels, sites: Array, mean: Array) -> Array:
    """Returns how far the sites' values lie from a latent mean.

    A vague site can lie much further out than its label does, which is then the limit.
    """
    xp = namespace(sites)
    reach = xp.abs(likelihood.link(labels.values) - mean) + 1
    return xp.clip(sites - mean, -reach, reach)


@dataclasses.dataclass(frozen=True)
class Propagation(Stored):
    """Conditions on labels of any likelihood, and doubts those that the others contradict.

    Each sweep predicts every label from all the others, and replaces it by a normal measurement.
    A label that is t times as far off as the limit allows has its variance multiplied by t⁴, so
    its influence falls the wilder it is.

    Attributes:
        sweeps: How often the measurements are revised.
        standing_out: A label is doubted only if it is this many times as far off as the median
            one. A wild label makes the others look wrong too, and they should not all be doubted.
    """

    sweeps: int = 2
    standing_out: float = 1.25

    def condition(
        self, likelihood: Likelihood, prior: Latent, labels: Labels, weights: Array
    ) -> tuple[Posterior, Array]:
        """Returns the posterior, and each label's `Sites.surprise`. Padding has a weight of 0."""
        xp, mask = namespace(prior.mean), weights > 0
        fixed = Latent._make(map(constant, prior))

        def solve(prior: Latent, sites: Sites) -> Posterior:
            residuals = xp.where(mask, sites.values - prior.mean, 0)[..., None]
            return given_numbers(prior.covariance, residuals, sites.variances, mask)

        def sweep(cavity: tuple[Array, Array]) -> tuple[Array, Array]:
            sites = self._sites(likelihood, fixed, labels, constant(weights), *cavity)
            posterior = solve(fixed, sites)
            variances = 1 / xp.where(mask, (posterior.root**2).sum(-2), 1)
            means = sites.values - posterior.weights[..., 0] * variances
            return means, xp.clip(variances - sites.variances, 0, fixed.variances)

        # At a fixed point, the gradient needs no derivative of the others' predictions.
        cavity = repeat(self.sweeps, sweep, (fixed.mean, fixed.variances))
        sites = self._sites(likelihood, prior, labels, weights, *cavity)
        posterior = solve(prior, sites)
        log_evidence = posterior.log_evidence + xp.where(mask, sites.correction, 0).sum(-1)
        return posterior._replace(log_evidence=log_evidence), xp.where(mask, sites.surprise, 0)

    def _sites(
        self,
        likelihood: Likelihood,
        prior: Latent,
        labels: Labels,
        weights: Array,
        mean: Array,
        variance: Array,
    ) -> Sites:
        """`mean` and `variance` are what the other rows say about each row's latent value."""
        xp, mask = namespace(mean), weights > 0
        weights = xp.where(mask, weights, 1)
        total = variance + prior.noise / weights
        ordinary = 1.0  # The probability that a label is no extra zero.
        if likelihood.has_extra_zeros:
            plain = likelihood.log_prob(mean, total, labels)
            either = with_extra_zeros(plain, prior.zeros, labels)
            ordinary = xp.maximum(xp.exp(plain + xp.log1p(-prior.zeros) - either), 1e-9)

        values, extra = likelihood.site(mean, constant(total), labels)
        misses = residuals_of(likelihood, labels, values, mean)
        squares = constant(ordinary * misses**2 / (total + extra))
        allowed = xp.maximum(prior.limit**2, self.standing_out**2 * middle_values(squares, mask)[0])
        excess = xp.clip(squares / allowed, 1, 1e6)
        doubt = constant((total + extra) * (excess**2 - 1))

        values, extra = likelihood.site(mean, total + doubt, labels)
        variances = (prior.noise + extra) / (weights * ordinary) + doubt
        # Beyond this, the next sweep could not tell the measurement's variance from the total.
        largest = (constant(prior.variances) + 1) / float(xp.finfo(mean.dtype).eps) ** 0.5
        values = mean + (values - mean) * xp.minimum(largest / variances, 1)
        variances = xp.minimum(variances, largest)

        log_probs = likelihood.log_prob(mean, total + doubt, labels)
        if likelihood.has_extra_zeros:
            log_probs = with_extra_zeros(log_probs, prior.zeros, labels)
        # The penalty joins the doubted labels' tail to the normal's without a jump.
        correction = log_probs - allowed / 2 * (1 - 1 / excess)
        correction -= normal_log_density(values, mean, variance + variances)
        return Sites(values, variances, correction, xp.sqrt(squares))
