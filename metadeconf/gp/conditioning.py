"""Conditions a Gaussian process on a support set.

Labels with a `Likelihood`, even `Normal`, take `Propagation`: expectation propagation that
discounts outliers. That is the route of a table's numeric target. Each of its sweeps calls the
closed form, `given_numbers`, which a prior without a likelihood uses directly. Classes take
Laplace's approximation. See Rasmussen and Williams, "Gaussian Processes for Machine Learning",
chapters 2 and 3.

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
    """A Gaussian process's posterior, in the form that predicting at other rows needs.

    For a row whose covariances with the support rows are `k`, the mean moves by `k @ weights`, and
    the variance falls by `|root @ k|²`.

    Attributes:
        weights: The support rows' dual weights, `[..., rows, N]`.
        root: A square root of the inverse of the support rows' covariance plus noise, `[..., rows,
            rows]`.
        log_evidence: The log marginal likelihood, up to a constant that is the same for every
            prior.
    """

    weights: Array
    root: Array
    log_evidence: Array

    def at(self, between: Array, variances: Array) -> tuple[Array, Array]:
        """Returns the change of other rows' means `[..., rows, N]`, and their posterior variances.

        `between` holds their covariances with the support rows, `[..., support rows, rows]`, and
        `variances` their prior variances.
        """
        remaining = variances - (dot(self.root, between) ** 2).sum(-2)
        return dot(between.mT, self.weights), namespace(remaining).maximum(remaining, 0)


def ridge_weights(covariance: np.ndarray, residuals: np.ndarray, noise: Array) -> np.ndarray:
    """Solves kernel ridge regression, which gives just the `weights` of `given_numbers`.

    That is quicker than the whole posterior. `noise` is one variance, or one for each row.
    """
    identity = np.eye(covariance.shape[-1], dtype=covariance.dtype)
    diagonal = identity * np.asarray(noise, covariance.dtype)[..., None]
    return np.linalg.solve(covariance + diagonal, residuals)


def given_numbers(covariance: Array, residuals: Array, noise: Array, mask: Array) -> Posterior:
    """Returns the exact posterior given labels with normal noise.

    `residuals` are the labels less the prior mean, `[..., rows, N]`. `noise` holds each row's noise
    variance, and `mask` is False for padding.
    """
    xp = namespace(covariance)
    variances = xp.diagonal(covariance, axis1=-2, axis2=-1)
    # Without jitter, rounding would make the Cholesky factor fail where rows repeat. Rounding
    # errors grow with the number of rows.
    jitter = (
        float(xp.finfo(variances.dtype).eps) * (100 + 2 * mask.sum(-1, keepdims=True)) * variances
    )
    diagonal = xp.where(mask, noise + jitter, 1)[..., None] * xp.eye(
        variances.shape[-1], dtype=variances.dtype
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
    """Returns the Laplace approximation of the logits' posterior, given one-hot labels.

    The prior `mean` and `y` are `[..., rows, ways]`. All classes share one bound on a row's
    curvature, so that one Cholesky factor serves them all. With two classes the bound is exact, and
    the `steps` are Newton's.
    """
    xp = namespace(covariance)
    mean_change, identity = xp.zeros_like(mean), xp.eye(mean.shape[-2], dtype=covariance.dtype)
    for _ in range(steps):
        probabilities = xp.exp(log_softmax(mean + mean_change))
        root_curvature = xp.sqrt(weights * 1.0) * xp.sqrt(
            2 * (probabilities * (1 - probabilities)).max(-1) + 1e-6
        )
        factor = inverse_factor(
            identity + root_curvature[..., None] * root_curvature[..., None, :] * covariance
        )
        root = factor * root_curvature[..., None, :]
        newton_target = root_curvature[..., None] ** 2 * mean_change + weights[..., None] * (
            y - probabilities
        )
        dual_weights = newton_target - dot(root.mT, dot(root, dot(covariance, newton_target)))
        mean_change = dot(covariance, dual_weights)
    log_likelihood = (weights[..., None] * y * log_softmax(mean + mean_change)).sum((-2, -1))
    log_factor = xp.log(xp.diagonal(factor, axis1=-2, axis2=-1)).sum(-1)
    complexity = (dual_weights * mean_change).sum((-2, -1)) / 2 - (y.shape[-1] - 1) * log_factor
    return Posterior(dual_weights, root, log_likelihood - complexity)


class Latent(NamedTuple):
    """The prior of the support rows' latent values, as expectation propagation needs it.

    Attributes:
        covariance: `[..., rows, rows]`.
        mean, noise: `[..., rows]`. The noise is a variance on the latent scale.
        zeros: The probability of an extra zero (zero inflation), in the same shape.
        limit: How many standard deviations a label may be off before it counts as an outlier.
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
    """The sites of expectation propagation: a normal pseudo-observation for each label.

    Attributes:
        values, variances: The pseudo-observations of the latent values and their noise, `[...,
            rows]`.
        correction: The label's log probability less that of its pseudo-observation, for the
            evidence.
        surprise: How far the label lies from what the other rows predict, in standard deviations.
    """

    values: Array
    variances: Array
    correction: Array
    surprise: Array


def residuals_of(likelihood: Likelihood, labels: Labels, sites: Array, mean: Array) -> Array:
    """Returns the sites' values less a latent mean, clipped to about the labels' distance from it.

    A site with a large variance can lie much further out than its label does.
    """
    xp = namespace(sites)
    reach = xp.abs(likelihood.link(labels.values) - mean) + 1
    return xp.clip(sites - mean, -reach, reach)


@dataclasses.dataclass(frozen=True)
class Propagation(Stored):
    """Expectation propagation for labels of any likelihood, made robust to outliers.

    Each sweep predicts every label from all the others (the cavity distribution), and replaces the
    label with a normal pseudo-observation. A label that is t times as far off as the limit allows
    is an outlier. Its variance is multiplied by t⁴, so the further off it is, the less influence it
    has.

    Attributes:
        sweeps: How often the pseudo-observations are revised.
        standing_out: An outlier must also be this many times as far off as the median label. One
            wild label makes the others look wrong too, and they should not all be discounted.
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

        # At a fixed point, the gradient needs no derivative of the cavity distributions.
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
        """Computes each label's site from its cavity distribution.

        The cavity's `mean` and `variance` are what the other rows predict for the row's latent
        value.
        """
        xp, mask = namespace(mean), weights > 0
        weights = xp.where(mask, weights, 1)
        total = variance + prior.noise / weights
        ordinary = 1.0  # The probability that a label is not an extra zero.
        if likelihood.has_extra_zeros:
            plain_log_probs = likelihood.log_prob(mean, total, labels)
            inflated_log_probs = with_extra_zeros(plain_log_probs, prior.zeros, labels)
            ordinary = xp.maximum(
                xp.exp(plain_log_probs + xp.log1p(-prior.zeros) - inflated_log_probs), 1e-9
            )

        values, site_noise = likelihood.site(mean, constant(total), labels)
        residuals = residuals_of(likelihood, labels, values, mean)
        squares = constant(ordinary * residuals**2 / (total + site_noise))
        allowed = xp.maximum(prior.limit**2, self.standing_out**2 * middle_values(squares, mask)[0])
        excess = xp.clip(squares / allowed, 1, 1e6)
        outlier_variance = constant((total + site_noise) * (excess**2 - 1))

        values, site_noise = likelihood.site(mean, total + outlier_variance, labels)
        variances = (prior.noise + site_noise) / (weights * ordinary) + outlier_variance
        # The next sweep subtracts the site's variance from a total, and a larger one would leave
        # only rounding error.
        largest = (constant(prior.variances) + 1) / float(xp.finfo(mean.dtype).eps) ** 0.5
        values = mean + (values - mean) * xp.minimum(largest / variances, 1)
        variances = xp.minimum(variances, largest)

        log_probs = likelihood.log_prob(mean, total + outlier_variance, labels)
        if likelihood.has_extra_zeros:
            log_probs = with_extra_zeros(log_probs, prior.zeros, labels)
        # The penalty keeps the log probability continuous where a label becomes an outlier.
        correction = log_probs - allowed / 2 * (1 - 1 / excess)
        correction -= normal_log_density(values, mean, variance + variances)
        return Sites(values, variances, correction, xp.sqrt(squares))
