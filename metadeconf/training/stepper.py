"""Samples tasks and takes outer steps inside one compiled loop."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metadeconf.data.samplers import Sampler
from metadeconf.devices import copied_to
from metadeconf.outer_loop import Info, meta_step
from metadeconf.settings import Learner
from metadeconf.state import State
from metadeconf.training.hosts import from_first_host
from metadeconf.unrolling import SECONDS_PER_DISPATCH


class Stepper:
    """Takes outer steps in dispatches of any length. The result does not depend on the length.

    Args:
        on_steps: Is told how many steps each dispatch took.
        program: `take_steps` for this learner and these tasks, if several runs share one.
    """

    def __init__(
        self,
        learner: Learner,
        sampler: Sampler,
        key: jax.Array,
        tasks: int,
        on_steps: Callable[[int], Any],
        program: Callable[..., tuple[State, Info]] | None = None,
    ) -> None:
        self._traced = jax.jit(functools.partial(take_steps, learner, tasks))
        self._compiled: Any = program
        self._devices = learner.devices
        self._inputs = copied_to(learner.devices, (sampler, key))
        self._on_steps = on_steps
        self._pace = math.inf  # Seconds per step.

    def advance(self, state: State, end: int, limit: float = math.inf) -> tuple[State, Info, float]:
        """Steps until `end`, a non-finite value, or the `limit` in seconds.

        Returns the state, the mean infos and the seconds taken.
        """
        first = step = int(state.step)
        totals = Info._make(jnp.zeros(len(Info._fields), jnp.float32))
        state, totals = copied_to(self._devices, (state, totals))
        if self._compiled is None:  # Ahead of the clock, so that compilation is not timed.
            self._compiled = self._traced.lower(*self._inputs, state, totals, end).compile()
        seconds = 0.0
        while step < end and seconds < limit and np.isfinite(totals).all():
            started = time.perf_counter()
            length = math.ceil(min(SECONDS_PER_DISPATCH, limit - seconds) / self._pace)
            stop = min(step + max(length, 1), end)
            state, totals = self._compiled(*self._inputs, state, totals, stop)
            taken = int(state.step) - step
            # Hosts must agree on the time, since it decides how many steps they take together.
            elapsed = float(from_first_host(time.perf_counter() - started))
            self._pace = elapsed / taken
            self._on_steps(taken)
            step, seconds = step + taken, seconds + elapsed
        return state, Info._make(float(total) / (step - first) for total in totals), seconds


def take_steps(
    learner: Learner,
    tasks: int,
    sampler: Sampler,
    key: jax.Array,
    state: State,
    totals: Info,
    stop: int,
) -> tuple[State, Info]:
    def unfinished(carry: tuple[State, Info]) -> jax.Array:
        state, totals = carry
        return (state.step < stop) & jnp.isfinite(jnp.stack(totals)).all()

    def step(carry: tuple[State, Info]) -> tuple[State, Info]:
        state, totals = carry
        sample_key, step_key = jax.random.split(jax.random.fold_in(key, state.step))
        take_step = functools.partial(meta_step, learner, state, step_key)
        state, info = sampler.on_batch(take_step, sample_key, tasks, learner.devices)
        return state, optax.tree.add(totals, optax.tree.cast(info, jnp.float32))

    return jax.lax.while_loop(unfinished, step, (state, totals))
