"""The terms of the task prior's kernel. Each is a way in which one task can differ from others."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metadeconf.backbones.gaussian_process import tanimoto
from metadeconf.base.columns import Columns

# Logarithms are stored divided by this. An optimizer's steps then move them quickly enough for an
# idle input to be switched off before the network overfits.
LOG_PACE = 3.0
# Each term's variance before training, for labels of unit variance.
_FIRST_VARIANCES = {
    "intercept": 0.3,
    "slopes": 0.05,
    "features": 1.0,
    "smooth": 0.1,
    "rough": 0.05,
    "time": 0.1,
    "tanimoto": 0.3,
}
_ROUGH_FREQUENCY = 3.0

dot = functools.partial(jnp.matmul, precision="highest")


class Points(NamedTuple):
    """All that the kernel reads of some rows. Every field has the rows on its first axis."""

    plain: jax.Array
    learned: jax.Array
    amplitude: jax.Array
    time: jax.Array
    bits: jax.Array
    outputs: jax.Array


@dataclasses.dataclass(frozen=True)
class PriorKernel:
    """The fields are input columns with a role of their own, as in `task_prior`."""

    time: Columns
    tanimoto: Columns
    outputs: Columns

    @property
    def first_variances(self) -> dict[str, float]:
        absent = [name for name in ("time", "tanimoto") if getattr(self, name) is None]
        return {name: first for name, first in _FIRST_VARIANCES.items() if name not in absent}

    def init(self, plain_inputs: int, dtype: Any) -> dict[str, jax.Array]:
        params = {"log_relevance": jnp.zeros((3, plain_inputs), dtype)}
        if self.time:
            params["log_decay"] = jnp.zeros(len(self.time), dtype)
        if self.outputs:
            params["loadings"] = jnp.eye(len(self.outputs), dtype=dtype)
        return params

    def terms(self, params: Any, first: Points, second: Points) -> dict[str, jax.Array]:
        """Returns each term's matrix `[first rows, second rows]`."""
        slopes, smooth, rough = self._relevance(params)
        amplitude = jnp.outer(first.amplitude, second.amplitude)
        # The small constant keeps the root's derivative finite where two rows are the same.
        far = jnp.sqrt(_squared_distances(first.plain * rough, second.plain * rough) + 1e-12)
        near = _squared_distances(first.plain * smooth, second.plain * smooth)
        terms = {
            "intercept": jnp.ones_like(amplitude),
            "slopes": dot(first.plain * slopes, (second.plain * slopes).T),
            "features": dot(first.learned, second.learned.T),
            "smooth": amplitude * jnp.exp(-near / 2),
            "rough": amplitude * (1 + far) * jnp.exp(-far),
        }
        if self.time:
            lags = jnp.abs(first.time[:, None] - second.time)
            terms["time"] = amplitude * jnp.exp(-(lags * positive(params["log_decay"])).sum(-1))
        if self.tanimoto:
            terms["tanimoto"] = amplitude * tanimoto(first.bits, second.bits)
        shared: jax.Array | float = 1.0
        if self.outputs:
            shared = dot(self._loadings(params, first), self._loadings(params, second).T)
        return {name: shared * term for name, term in terms.items()}

    def diagonals(self, params: Any, rows: Points) -> dict[str, jax.Array]:
        """Returns the diagonals of `terms(params, rows, rows)`, without the cost of the rest."""
        stationary = jnp.square(rows.amplitude)
        terms = dict.fromkeys(self.first_variances, stationary) | {
            "intercept": jnp.ones_like(stationary),
            "slopes": jnp.square(rows.plain * self._relevance(params)[0]).sum(-1),
            "features": jnp.square(rows.learned).sum(-1),
        }
        shared = jnp.square(self._loadings(params, rows)).sum(-1) if self.outputs else 1.0
        return {name: shared * term for name, term in terms.items()}

    def _relevance(self, params: Any) -> jax.Array:
        relevance = positive(params["log_relevance"])
        first = np.array([[1], [1], [_ROUGH_FREQUENCY]]) / math.sqrt(max(relevance.shape[1], 1))
        return relevance * first.astype(relevance.dtype)

    def _loadings(self, params: Any, rows: Points) -> jax.Array:
        return dot(rows.outputs, params["loadings"])


def positive(stored_logarithm: jax.Array) -> jax.Array:
    return jnp.exp(LOG_PACE * stored_logarithm)


def _squared_distances(first: jax.Array, second: jax.Array) -> jax.Array:
    # Distances are the same from any origin, and one among the rows loses the fewest digits.
    origin = jax.lax.stop_gradient(second[:1].sum(0))
    first, second = first - origin, second - origin
    lengths = jnp.square(first).sum(-1)[:, None] + jnp.square(second).sum(-1)
    return jnp.maximum(lengths - 2 * dot(first, second.T), 0)
