"""The 100 sinusoids that the notebook of Yin et al. (ICLR 2020) tests on."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

import metadeconf as md
from experiments.datasets.sinusoids import FAMILIES, INPUT_RANGE, curve, with_code

_FAMILY = FAMILIES["amplitude"]
# The number of tasks and the query inputs are the notebook's.
_TASKS = 100
_QUERY_INPUTS = np.linspace(-4.5, 4.5, 200)[:, None]
# The notebook adds noise to support labels twice.
_SUPPORT_NOISE = _FAMILY.noise * math.sqrt(2)


class YinTestSampler(md.data.PoolSampler):
    """Draws the notebook's test tasks, with fresh noise and a random code.

    Task i takes its amplitude from NumPy's legacy seed i, and its support inputs from the same
    seed again. So its first support input is a function of its amplitude.
    """

    shots: int = struct.field(pytree_node=False)
    unused_codes: int = struct.field(pytree_node=False, default=0)

    def sample_task(self, key: jax.Array, place: jax.Array) -> md.Episodes:
        task_key, code_key, support_key, query_key = jax.random.split(key, 4)
        draws = [np.random.RandomState(seed).rand(self.shots, 1) for seed in range(_TASKS)]
        shares = jax.random.choice(task_key, np.stack(draws))
        unit = jnp.array([0.0, 1.0])
        amplitude = jnp.interp(shares[0, 0], unit, jnp.array(_FAMILY.ranges[0]))
        level = jax.random.randint(code_key, (1,), 0, _FAMILY.levels - self.unused_codes)

        def rows(u: jax.Array, noise: float, noise_key: jax.Array) -> md.Rows:
            y = curve(u, amplitude) + noise * jax.random.normal(noise_key, u.shape)
            return md.Rows(with_code(u, level, _FAMILY), y)

        return md.Episodes(
            rows(jnp.interp(shares, unit, jnp.array(INPUT_RANGE)), _SUPPORT_NOISE, support_key),
            rows(jnp.asarray(_QUERY_INPUTS), _FAMILY.noise, query_key),
        )
