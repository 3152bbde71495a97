"""Takes outer steps, inside one compiled loop where the sampler allows that."""

import abc
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metadeconf._engine.outer_loop import Info, meta_step
from metadeconf._engine.speed.devices import copied_to
from metadeconf._engine.speed.unrolling import SECONDS_PER_DISPATCH
from metadeconf.base.episodes import Episodes
from metadeconf.base.learner import Learner
from metadeconf.base.state import State
from metadeconf.data.samplers import Sampler
from metadeconf.training.batches import step_keys
from metadeconf.training.hosts import from_first_host


class Stepper(abc.ABC):
    """Takes outer steps in dispatches of any length. The result does not depend on the length.

    Args:
        on_steps: Is told how many steps each dispatch took.
    """

    def __init__(self, learner: Learner, on_steps: Callable[[int], Any]) -> None:
        self._learner, self._on_steps = learner, on_steps
        self._pace = math.inf  # Seconds per step.

    def advance(self, state: State, end: int, limit: float = math.inf) -> tuple[State, Info, float]:
        """Steps until `end`, a non-finite value, the `limit` in seconds, or the batches' end.

        Returns the state, the mean infos and the seconds taken.
        """
        first = step = int(state.step)
        totals = Info._make(jnp.zeros(len(Info._fields), jnp.float32))
        state, totals = copied_to(self._learner.devices, (state, totals))
        self._prepare(state, totals, end)  # Ahead of the clock, so that compilation is not timed.
        seconds = 0.0
        while step < end and seconds < limit and np.isfinite(totals).all():
            started = time.perf_counter()
            length = math.ceil(min(SECONDS_PER_DISPATCH, limit - seconds) / self._pace)
            state, totals = self._dispatch(state, totals, min(step + max(length, 1), end))
            if not (taken := int(state.step) - step):
                break
            # Hosts must agree on the time, since it decides how many steps they take together.
            elapsed = float(from_first_host(time.perf_counter() - started))
            self._pace = elapsed / taken
            self._on_steps(taken)
            step, seconds = step + taken, seconds + elapsed
        return state, Info._make(float(total) / max(step - first, 1) for total in totals), seconds

    def _prepare(self, state: State, totals: Info, stop: int) -> None:  # noqa: B027
        """Compiles what `_dispatch` will run."""

    @abc.abstractmethod
    def _dispatch(self, state: State, totals: Info, stop: int) -> tuple[State, Info]:
        """Steps until `stop` at most, and adds each step's info to the `totals`."""


class CompiledStepper(Stepper):
    """`program` is `take_steps` for this learner and these tasks, if several runs share one."""

    def __init__(
        self,
        learner: Learner,
        sampler: Sampler,
        key: jax.Array,
        tasks: int,
        on_steps: Callable[[int], Any],
        program: Callable[..., tuple[State, Info]] | None = None,
    ) -> None:
        super().__init__(learner, on_steps)
        self._tasks, self._inputs = tasks, copied_to(learner.devices, (sampler, key))
        self._program: Any = program

    def _prepare(self, state: State, totals: Info, stop: int) -> None:
        if self._program is None:
            traced = jax.jit(functools.partial(take_steps, self._learner, self._tasks))
            self._program = traced.lower(*self._inputs, state, totals, stop).compile()

    def _dispatch(self, state: State, totals: Info, stop: int) -> tuple[State, Info]:
        return self._program(*self._inputs, state, totals, stop)


class HostStepper(Stepper):
    """Takes a batch from Python for each step, while the device works on the one before."""

    def __init__(
        self,
        learner: Learner,
        batches: Iterator[Episodes],
        key: jax.Array,
        on_steps: Callable[[int], Any],
    ) -> None:
        super().__init__(learner, on_steps)
        self._batches, self._key = batches, key

    def _dispatch(self, state: State, totals: Info, stop: int) -> tuple[State, Info]:
        for step, batch in zip(range(int(state.step), stop), self._batches, strict=False):
            state, info = meta_step(self._learner, state, _step_key(self._key, step), batch)
            totals = _added(totals, info)
        return state, totals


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
        sample_key, step_key = step_keys(key, state.step)
        take_step = functools.partial(meta_step, learner, state, step_key)
        state, info = sampler.on_batch(take_step, sample_key, tasks, learner.devices)
        return state, _added(totals, info)

    return jax.lax.while_loop(unfinished, step, (state, totals))


@jax.jit
def _step_key(key: jax.Array, step: int) -> jax.Array:
    return step_keys(key, step)[1]


@jax.jit
def _added(totals: Info, info: Info) -> Info:
    return optax.tree.add(totals, optax.tree.cast(info, jnp.float32))
