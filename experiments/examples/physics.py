"""A physics-informed network, meta-learned over a family of differential equations.

python -m experiments.examples.physics

A task is u′ = −k·u + f with u(0) = 1, for its own k and f. Both loops lower the equation's
residual, so no value of u is ever given. The exact solution only scores the result.
"""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import metadeconf as md

Network = Callable[[jax.Array], jax.Array]


class Solution(nn.Module):
    """A network for u(t) that satisfies u(0) = 1 by construction."""

    @nn.compact
    def __call__(self, t: jax.Array) -> jax.Array:
        hidden = nn.tanh(nn.Dense(16)(nn.tanh(nn.Dense(16)(t))))
        return 1 + t * nn.Dense(1)(hidden)  # This form meets the initial condition.


def residual(model: Network, rows: md.Rows, key: jax.Array) -> jax.Array:
    """Returns the equation's squared residual at each time, which is the loss."""
    u, slope = jax.jvp(model, (rows.x,), (jnp.ones_like(rows.x),))
    return jnp.square(slope + rows.y["k"] * u - rows.y["f"])[:, 0]


def squared_error(model: Network, rows: md.Rows, key: jax.Array) -> jax.Array:
    """Returns the squared distance from the exact solution at each time, which is the metric."""
    k, level = rows.y["k"], rows.y["f"] / rows.y["k"]
    return jnp.square(model(rows.x) - level - (1 - level) * jnp.exp(-k * rows.x))[:, 0]


def equations(seed: int, tasks: int = 8) -> Iterator[md.Episodes]:
    """Yields batches of tasks. A row is a time, and its "label" holds the equation's k and f."""
    random = np.random.default_rng(seed)
    while True:
        k = random.uniform(0.5, 2, (tasks, 1, 1)).repeat(12, 1)
        f = random.uniform(-2, 2, (tasks, 1, 1)).repeat(12, 1)
        times = random.uniform(0, 1, (2, tasks, 12, 1))
        yield md.Episodes(*(md.Rows(t, {"k": k, "f": f}) for t in times))


def build() -> md.Learner:
    """Returns MAML with three inner steps on the residual."""
    objective = md.model_objective(residual, squared_error, "squared error")
    inner = md.InnerLoop(steps=3, learning_rate=0.02)
    return md.learner(Solution(), objective, head=False, inner=inner, optimizer=optax.adam(5e-3))


def main(learner: md.Learner, steps: int = 1000) -> tuple[float, float]:
    """Returns the error after three inner steps, from random weights and from meta-learned ones."""
    key, new = jax.random.key(0), next(equations(1, tasks=100))
    first = md.init(learner, key, next(equations(0)))
    trained = md.train(learner, equations(0), key=key, steps=steps, state=first)
    random, learned = (md.evaluate(learner, state, new) for state in (first, trained))
    print(f"Squared error after 3 steps: {random} from random weights, {learned} meta-learned.")
    return random.mean, learned.mean


if __name__ == "__main__":
    main(build())
