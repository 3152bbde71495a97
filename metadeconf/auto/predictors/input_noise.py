"""A regularizer for the task prior, which keeps its network from memorizing tasks."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.base.contexts import Layout, Pass, TaskContext
from metadeconf.base.episodes import Episodes
from metadeconf.base.model import INPUT
from metadeconf.base.parts import Regularizer


@dataclasses.dataclass(frozen=True)
class InputNoise(Regularizer):
    """In each training task, drops some of the network's inputs and shifts all of them.

    All rows of a task get the same noise, so their differences stay exact. The prior's linear mean
    and its distances read the inputs directly, and get no noise. The only parameter is a strength
    that is never learned, so that training with and without noise is the same compiled program.

    Attributes:
        rate: The probability that an input is dropped.
        deviation: The standard deviation of the shifts, which are uniform.
    """

    rate: float
    deviation: float

    def init(self, key: jax.Array, layout: Layout) -> Any:
        return {"strength": jnp.ones((), layout.dtype)}

    def plan(self, task: Episodes, context: TaskContext) -> tuple[Any, Episodes]:
        drop_draws, shift_draws = jax.random.uniform(context.key, (2, *task.query.x.shape[1:]))
        factors = (drop_draws >= self.rate) / (1 - self.rate)
        return (factors, self.deviation * 12**0.5 * (shift_draws - 0.5)), task

    def at_site(self, params: Any, site: str, values: jax.Array, context: Pass) -> jax.Array:
        if site != INPUT or context.plan is None:
            return values
        factors, shifts = context.plan
        noise = values * (factors - 1) + shifts
        return values + jax.lax.stop_gradient(params["strength"]) * noise
