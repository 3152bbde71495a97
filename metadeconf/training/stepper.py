"""Takes outer steps, many in one compiled loop wherever that is quicker."""

import abc
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metadeconf._engine.meshes import sharded_like
from metadeconf._engine.outer_loop import Info, meta_step
from metadeconf._engine.speed.compiling import Effort, Program, program
from metadeconf._engine.speed.devices import copied_to
from metadeconf._engine.speed.threads import thread_shares
from metadeconf._engine.speed.unrolling import SECONDS_PER_DISPATCH
from metadeconf._engine.state_checks import episodes_for_state
from metadeconf.base.episodes import Episodes
from metadeconf.base.learner import Learner
from metadeconf.base.state import State
from metadeconf.data.samplers import Sampler
from metadeconf.training.batches import is_stackable, stacked, step_keys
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
        state = self._prepared(state, totals)  # Ahead of the clock, so compilation is not timed.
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

    def _prepared(self, state: State, totals: Info) -> State:
        """Returns a state for `_dispatch`, which may write over it."""
        return _copied(state)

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
        own = functools.partial(take_steps, learner, tasks)
        self._program = program or Program(own, Effort.LOOP, donate_argnums=2)
        self._donates = program is None

    def _prepared(self, state: State, totals: Info) -> State:
        if not self._donates:
            return state
        return self._dispatch(_copied(state), totals, int(state.step))[0]  # It takes no step.

    def _dispatch(self, state: State, totals: Info, stop: int) -> tuple[State, Info]:
        return self._program(*self._inputs, state, totals, stop)


class HostStepper(Stepper):
    """Takes its batches from Python, and draws the next while the device works on the last."""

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
        learner, step = self._learner, int(state.step)
        # Reading a state's shapes is allowed even after a loop has written over its values.
        check = functools.partial(episodes_for_state, learner, state)
        batches = map(check, itertools.islice(self._batches, stop - step))
        for alone, group in itertools.groupby(batches, functools.partial(self._goes_alone, state)):
            if not np.isfinite(totals).all():
                break
            if alone:
                for batch in group:
                    state, info = meta_step(learner, state, _step_key(self._key, step), batch)
                    totals, step = _added(totals, info), step + 1
            else:
                for stack, count in stacked(group):
                    step += count
                    state, totals = _stacked_steps(learner, stack, self._key, state, totals, step)
        return state, totals

    def _goes_alone(self, state: State, batch: Episodes) -> bool:
        # Inside a loop, JAX could not name the operation that gave a NaN.
        debugging = any(jax.config.values[f"jax_debug_{name}"] for name in ("nans", "infs"))
        return (
            debugging or not is_stackable(batch) or thread_shares(self._learner, state, batch) > 1
        )


def take_steps(
    learner: Learner,
    tasks: int,
    sampler: Sampler,
    key: jax.Array,
    state: State,
    totals: Info,
    stop: int,
) -> tuple[State, Info]:
    def take_step(state: State) -> tuple[State, Info]:
        sample_key, step_key = step_keys(key, state.step)
        on_batch = functools.partial(meta_step, learner, state, step_key)
        return sampler.on_batch(on_batch, sample_key, tasks, learner.devices)

    return _loop(take_step, state, totals, stop)


@program(Effort.LOOP, static_argnums=0, donate_argnums=3)
def _stacked_steps(
    learner: Learner, stack: Episodes, key: jax.Array, first: State, totals: Info, stop: int
) -> tuple[State, Info]:
    def take_step(state: State) -> tuple[State, Info]:
        batch = jax.tree.map(lambda leaf: leaf[state.step - first.step], stack)
        return meta_step(learner, state, step_keys(key, state.step)[1], batch)

    return _loop(take_step, first, totals, stop)


def _loop(
    take_step: Callable[[State], tuple[State, Info]], state: State, totals: Info, stop: int
) -> tuple[State, Info]:
    def unfinished(carry: tuple[State, Info]) -> jax.Array:
        state, totals = carry
        return (state.step < stop) & jnp.isfinite(jnp.stack(totals)).all()

    def step(carry: tuple[State, Info]) -> tuple[State, Info]:
        state, info = take_step(carry[0])
        return state, _added(carry[1], info)

    # An optimizer may widen its state in the first step, and a loop's types must not change.
    later, _ = jax.eval_shape(take_step, state)
    state = jax.tree.map(lambda leaf, like: _as_type(leaf, like.dtype), state, later)
    last, totals = jax.lax.while_loop(unfinished, step, (state, totals))
    return sharded_like(last, state), totals


def _as_type(leaf: jax.Array, dtype: Any) -> jax.Array:
    return leaf if leaf.dtype == dtype else leaf.astype(dtype)


@program(Effort.BRIEF)
def _copied(state: State) -> State:
    return jax.tree.map(jnp.copy, state)


@jax.jit
def _step_key(key: jax.Array, step: int) -> jax.Array:
    return step_keys(key, step)[1]


@jax.jit
def _added(totals: Info, info: Info) -> Info:
    return optax.tree.add(totals, optax.tree.cast(info, jnp.float32))
