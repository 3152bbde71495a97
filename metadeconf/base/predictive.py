"""The predictive distribution of a regression head: a mixture of Gaussians for each row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

# This narrows a quantile's bracket to 2^-40 (about 1e-12) of its width, well past float32's digits.
_BISECTIONS = 40


class Gaussians(NamedTuple):
    """Holds a mixture of Gaussians for each row's labels.

    Given its component, a row's targets are independent and have one variance.

    Attributes:
        log_weights: `[components]`, normalised.
        means: `[rows, components, targets]`.
        variances: `[rows, components]`, with the labels' noise.
    """

    log_weights: jax.Array
    means: jax.Array
    variances: jax.Array

    def mean(self) -> jax.Array:
        """Returns the mean, `[rows, targets]`."""
        return jnp.einsum("k,rkn->rn", jnp.exp(self.log_weights), self.means)

    def log_density(self, y: jax.Array) -> jax.Array:
        """Returns the log density of each row's targets, `[rows]`."""
        by_component = norm.logpdf(y[:, None], self.means, self._deviations()).sum(-1)
        return jax.nn.logsumexp(self.log_weights + by_component, axis=-1)

    def quantile(self, share: float) -> jax.Array:
        """Returns a quantile, `[rows, targets]`, by bisection between those of the components."""
        deviations, weights = self._deviations(), jnp.exp(self.log_weights)[:, None]
        quantiles = norm.ppf(share, self.means, deviations)

        def halve(_: int, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            low, high = ends
            middle = (low + high) / 2
            below = (weights * norm.cdf(middle[:, None], self.means, deviations)).sum(1) < share
            return jnp.where(below, middle, low), jnp.where(below, high, middle)

        return jax.lax.fori_loop(0, _BISECTIONS, halve, (quantiles.min(1), quantiles.max(1)))[0]

    def _deviations(self) -> jax.Array:
        """Returns the standard deviations, `[rows, components, 1]`."""
        return jnp.sqrt(self.variances)[..., None]
