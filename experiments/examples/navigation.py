"""MAML with a policy gradient on 2-D navigation, after Finn, Abbeel and Levine (ICML 2017).

python -m experiments.examples.navigation

A point must reach a goal that it cannot see. A row is one episode's start, and its "label" is the
goal, which only the rewards read. The loss rolls out the policy itself.
"""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import metadeconf as md

# An episode has HORIZON moves of at most STRIDE along each axis, which can reach every goal. NOISE
# is the standard deviation of the Gaussian policy.
HORIZON, STRIDE, NOISE = 6, 0.15, 0.5
Policy = Callable[[jax.Array], jax.Array]


class MeanAction(nn.Module):
    """The policy network, which maps a position to the mean of the next action."""

    @nn.compact
    def __call__(self, position: jax.Array) -> jax.Array:
        hidden = nn.tanh(nn.Dense(16)(position))
        return nn.Dense(2, kernel_init=nn.initializers.normal(0.01))(hidden)


def roll_out(policy: Policy, rows: md.Rows, key: jax.Array) -> tuple[jax.Array, ...]:
    """Runs the policy, and returns each action's log density and reward as `[time, rows]`.

    No gradient passes through the environment.
    """

    def move(position: jax.Array, noise: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        mean = policy(position)
        action = jax.lax.stop_gradient(mean + NOISE * noise)
        position += STRIDE * jnp.tanh(action)
        log_density = -jnp.square((action - mean) / NOISE).sum(-1) / 2
        return position, (log_density, -jnp.linalg.norm(position - rows.y, axis=-1))

    return jax.lax.scan(move, rows.x, jax.random.normal(key, (HORIZON, *rows.x.shape)))[1]


def surrogate(policy: Policy, rows: md.Rows, key: jax.Array) -> jax.Array:
    """Returns each episode's surrogate loss, whose gradient is that of REINFORCE.

    The likelihood ratio equals 1, but keeps second derivatives right too.
    """
    log_densities, rewards = roll_out(policy, rows, key)
    to_come = jax.lax.cumsum(rewards, reverse=True)
    advantages = to_come - to_come.mean(1, keepdims=True)
    ratios = jnp.exp(log_densities - jax.lax.stop_gradient(log_densities))
    return -(ratios * advantages).sum(0)


def total_reward(policy: Policy, rows: md.Rows, key: jax.Array) -> jax.Array:
    """Returns each episode's sum of rewards."""
    return roll_out(policy, rows, key)[1].sum(0)


def goals(seed: int, tasks: int = 16, episodes: int = 20) -> Iterator[md.Episodes]:
    """Yields batches of tasks, each with one goal and several episodes that start at the origin."""
    random = np.random.default_rng(seed)
    while True:
        goal = random.uniform(-0.5, 0.5, (tasks, 1, 2)).repeat(episodes, 1)
        rows = md.Rows(np.zeros_like(goal), goal)
        yield md.Episodes(rows, rows)  # The key gives each half its own rollouts.


def build() -> md.Learner:
    """Returns MAML with one policy-gradient step as its inner loop."""
    objective = md.model_objective(surrogate, total_reward, "return", higher_is_better=True)
    inner = md.InnerLoop(steps=1, learning_rate=0.1)
    return md.learner(MeanAction(), objective, head=False, inner=inner, optimizer=optax.adam(1e-2))


def main(learner: md.Learner, steps: int = 500) -> tuple[float, float, float]:
    """Meta-trains the policy, and returns three mean returns on new goals.

    They are after one step from random weights, and before and after one step from meta-learned
    weights.
    """
    key, new = jax.random.key(0), next(goals(1, tasks=200))
    first = md.init(learner, key, next(goals(0)))
    state = md.train(learner, goals(0), key=key, steps=steps, state=first)
    trials = ((first, 1), (state, 0), (state, 1))
    random, before, after = (
        md.evaluate(learner, weights, new, steps=count) for weights, count in trials
    )
    print(f"Return on new goals: {before} before one inner step, and {after} after it.")
    print(f"From random weights, that step gives {random}.")
    return random.mean, before.mean, after.mean


if __name__ == "__main__":
    main(build())
