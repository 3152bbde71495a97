"""A mixture of Bayesian linear heads on a network's features. Arrays may have leading axes."""

from typing import Any, NamedTuple

from metadeconf.gp.arrays import Array, inverse_factor, log_softmax, namespace

# Labels without noise would otherwise drive it to where float32 cannot factor the matrices.
_LEAST_NOISE = 1e-4


class WeightPosterior(NamedTuple):
    """Each head's weights are normal, with covariance `root.T @ root`."""

    mean: Array
    root: Array
    log_evidence: Array


def noise_variance(log_noise: Array) -> Array:
    return namespace(log_noise).exp(log_noise) + _LEAST_NOISE


def condition(params: Any, features: Array, y: Array, weights: Array) -> WeightPosterior:
    """Adapts to `y` `[..., rows, N]`. A row's weight divides its noise, and is 0 for padding.

    The evidence leaves out the terms that all heads share.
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
    """Returns the heads' log weights, means `[..., heads, rows, N]` and labels' variances."""
    bases = _bases(params, features)
    variances = ((bases @ posterior.root.mT) ** 2).sum(-1) + noise_variance(params["log_noise"])
    return (
        log_softmax(params["log_prior"] + posterior.log_evidence),
        bases @ posterior.mean,
        variances,
    )


def _bases(params: Any, features: Array) -> Array:
    """Returns each head's own features, `[..., heads, rows, size]`."""
    xp = namespace(features)
    return xp.swapaxes(xp.tensordot(features, params["kernel"], 1) + params["bias"], -3, -2)
