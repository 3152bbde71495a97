"""Sinusoid tasks whose inputs carry a code of the task, which invites memorization."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

import metadeconf as md

# The paper gives no range for the inputs, so this is that of Finn et al.
INPUT_RANGE = (-5.0, 5.0)


class Family(NamedTuple):
    """Curves A·sin(w·u + b), plus Gaussian noise.

    Attributes:
        ranges: The ranges of A, w and b. Those left out are w = 1 and b = 0.
        levels: The grid points in each range, from which training tasks are drawn. With 0, all
            tasks are continuous and carry no code.
        noise: The standard deviation of the noise.
        coded: The places of the parameters that each one-hot code names together.
        unused: How many of the highest grid points no task has, and no code names.
    """

    ranges: tuple[tuple[float, float], ...]
    levels: int
    noise: float
    coded: tuple[tuple[int, ...], ...] = ((0,),)
    unused: int = 0

    @property
    def code_columns(self) -> range:
        """The input columns that hold the code. Column 0 holds u."""
        return range(1, 1 + sum(self.levels ** len(places) for places in self.coded))

    @property
    def label_range(self) -> tuple[float, float]:
        return -self.ranges[0][1], self.ranges[0][1]


# These are the ranges of the amplitude, frequency and phase in the paper's Appendix D.1.
_A, _W, _B = (0.1, 5.0), (0.5, 2.0), (0.0, 2 * math.pi)
FAMILIES = {
    # Jiang et al. (2022), Appendix D.1. The grid is our choice.
    "paper": Family((_A, _W, _B), levels=10, noise=0.3, coded=((0,), (1,), (2,))),
    # Its words may also mean one code for each pair of A and b.
    "joint": Family((_A, _W, _B), levels=10, noise=0.3, coded=((0, 2), (1,))),
    "one_frequency": Family((_A, (1.0, 1.0), _B), levels=10, noise=0.3, coded=((0,), (2,))),
    # Yin et al. (2020), §6.1, and as their notebook has it.
    "amplitude": Family(((0.1, 4.0),), levels=20, noise=0.1),
    "notebook": Family(((0.1, 4.0),), levels=20, noise=0.1, unused=4),
    # Finn et al. (2017), §5.1.
    "ordinary": Family(((0.1, 5.0), (1.0, 1.0), (0.0, math.pi)), levels=0, noise=0.0),
}


def curve(
    u: jax.Array, amplitude: ArrayLike, frequency: ArrayLike = 1.0, phase: ArrayLike = 0.0
) -> jax.Array:
    """Returns the noise-free sinusoid at the inputs `u`."""
    return jnp.sin(u * frequency + phase) * amplitude


def with_code(u: jax.Array, levels: jax.Array, family: Family) -> jax.Array:
    """Appends to each row of `u` the one-hot codes of a task's grid `levels`."""

    def one_hot(places: tuple[int, ...]) -> jax.Array:
        number = sum(levels[place] * family.levels**power for power, place in enumerate(places))
        return jax.nn.one_hot(number, family.levels ** len(places))

    code = jnp.concatenate(list(map(one_hot, family.coded)))
    return jnp.concatenate([u, jnp.tile(code, (len(u), 1))], axis=1)


class SinusoidSampler(md.data.PoolSampler):
    """Draws tasks with inputs `[u, code]`, where the code is one-hot for each coded group.

    Attributes:
        code: "exact" draws parameters from the grid and gives their true code. Otherwise they are
            continuous, and the code is "random" or that of the "nearest" grid point.
        noisy_queries: Whether query labels have noise. Support labels always do.
        hides_code: Whether the code's columns are all 0, which leaves no shortcut.
        input_range: The lowest and the highest u.
    """

    family: Family = struct.field(pytree_node=False)
    shots: int = struct.field(pytree_node=False)
    queries: int = struct.field(pytree_node=False)
    code: str = struct.field(pytree_node=False)
    noisy_queries: bool = struct.field(pytree_node=False)
    hides_code: bool = struct.field(pytree_node=False, default=False)
    input_range: tuple[float, float] = struct.field(pytree_node=False, default=INPUT_RANGE)

    def sample_task(self, key: jax.Array, place: jax.Array) -> md.Episodes:
        family, rows = self.family, self.shots + self.queries
        level_key, parameter_key, input_key, noise_key = jax.random.split(key, 4)
        low, high = jnp.array(family.ranges).T
        levels = jax.random.randint(level_key, low.shape, 0, family.levels - family.unused)
        if self.code == "exact" and family.levels:
            share = levels / (family.levels - 1)
        else:
            share = jax.random.uniform(parameter_key, low.shape)
        if self.code == "nearest":
            levels = jnp.round(share * (family.levels - 1)).astype(int)
            levels = jnp.minimum(levels, family.levels - family.unused - 1)

        lowest, highest = self.input_range
        u = jax.random.uniform(input_key, (rows, 1), minval=lowest, maxval=highest)
        x = with_code(u, levels, family)
        if self.hides_code:
            x = x.at[:, 1:].set(0)
        clean = curve(u, *(low + share * (high - low)))
        noisy = clean + family.noise * jax.random.normal(noise_key, clean.shape)
        query_y = noisy if self.noisy_queries else clean
        return md.Episodes(
            support=md.Rows(x[: self.shots], noisy[: self.shots]),
            query=md.Rows(x[self.shots :], query_y[self.shots :]),
        )
