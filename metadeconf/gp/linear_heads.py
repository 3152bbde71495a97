"""A mixture of Bayesian linear heads on a network's features. Arrays may have leading axes."""

from typing import Any, NamedTuple

from metadeconf.gp.arrays import Array, inverse_factor, log_softmax, namespace

# The floor on the noise variance, a rule of thumb. Labels without noise would otherwise drive the
# variance so low that float32 could not factor the matrices.
_LEAST_NOISE = 1e-4


class WeightPosterior(NamedTuple):
    """The normal posterior of each linear head's weights.

    Attributes:
        mean: `[..., heads, size, N]`.
        root: A square root of the covariance, which is `root.T @ root`.
        log_evidence: Each head's log marginal likelihood, without the terms that all heads share.
    """

    mean: Array
    root: Array
    log_evidence: Array


def noise_variance(log_noise: Array) -> Array:
    """Returns the noise variance for its learned logarithm, kept above a floor."""
    return namespace(log_noise).exp(log_noise) + _LEAST_NOISE


def condition(params: Any, features: Array, y: Array, weights: Array) -> WeightPosterior:
    """Fits each head to the labels `y` `[..., rows, N]` by Bayesian linear regression.

    A row's weight divides its noise variance, and is 0 for padding.
    """
    xp, weights = namespace(features), weights[..., None, :, None]
    bases = xp.where(weights > 0, _bases(params, features), 0)
    weighted = (bases * weights).mT / noise_variance(params["log_noise"])
    root = inverse_factor(weighted @ bases + xp.eye(bases.shape[-1], dtype=bases.dtype))
    explained = root @ (weighted @ y[..., None, :, :])
    log_root = xp.log(xp.diagonal(root, axis1=-2, axis2=-1)).sum(-1)
    log_evidence = xp.square(explained).sum((-2, -1)) / 2 + y.shape[-1] * log_root
    return WeightPosterior(root.mT @ explained, root, log_evidence)


def predictive(params: Any, posterior: WeightPosterior, features: Array) -> tuple[Array, ...]:
    """Returns the heads' posterior log weights, and their predictive means and variances.

    The means are `[..., heads, rows, N]`. The variances are `[..., heads, rows]`, and include
    noise.
    """
    bases = _bases(params, features)
    variances = ((bases @ posterior.root.mT) ** 2).sum(-1) + noise_variance(params["log_noise"])
    return (
        log_softmax(params["log_prior"] + posterior.log_evidence),
        bases @ posterior.mean,
        variances,
    )


def _bases(params: Any, features: Array) -> Array:
    """Projects the network's features to each head's basis, `[..., heads, rows, size]`."""
    xp = namespace(features)
    return xp.swapaxes(xp.tensordot(features, params["kernel"], 1) + params["bias"], -3, -2)
