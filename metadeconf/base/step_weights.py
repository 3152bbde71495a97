"""Schedules for the weights v_t of the multi-step loss (Eq. 4 of the paper)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from metadeconf.base.errors import require_count

StepWeights = Callable[[jax.Array, int], jax.Array]

# The floor of an early step's weight, as a share of its starting weight. The value is that of
# the published code of MAML++.
_LEAST_EARLY_SHARE = 0.03


def annealed_weights(horizon: int, *, last_step_only_after: bool = False) -> StepWeights:
    """Starts with equal weights on the inner steps, and moves them to the last one.

    Each early step of T has the weight max(1 − step / horizon, 0.03) / T, and the last has the
    rest.

    Args:
        horizon: The outer step at which the move is complete.
        last_step_only_after: From then on, score the last step alone, as MAML++ does. By default
            every step keeps a small weight, so that each step's dropout mask counts (§3.1).

    Returns:
        A schedule, for `InnerLoop(step_weights=...)`.

    Example:
        >>> import metadeconf as md
        >>> md.annealed_weights(10)(5, 5).round(2).tolist()  # doctest: +NUMBER
        [0.1, 0.1, 0.1, 0.1, 0.6]

    References:
        Antoniou et al., "How to train your MAML", ICLR 2019.
    """
    require_count("horizon", horizon)

    def weights(outer_step: jax.Array, inner_steps: int) -> jax.Array:
        early = jnp.maximum(1 - outer_step / horizon, _LEAST_EARLY_SHARE) / inner_steps
        if last_step_only_after:
            early = jnp.where(outer_step >= horizon, 0, early)
        return jnp.full(inner_steps, early).at[-1].set(1 - early * (inner_steps - 1))

    return weights
