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

from metadeconf._engine.meshes import on_mesh
from metadeconf._engine.outer_loop import Info, meta_step, with_unchanged_constants
from metadeconf._engine.speed.compiling import CompileEffort, Program, program
from metadeconf._engine.speed.devices import copied_to
from metadeconf._engine.speed.threads import thread_shares
from metadeconf._engine.speed.unrolling import SECONDS_PER_DISPATCH
from metadeconf._engine.state_checks import episodes_for_state
from metadeconf.base.episodes import Episodes
from metadeconf.base.learner import Learner
from metadeconf.base.state import State
from metadeconf.base.weight_names import by_name, differing
from metadeconf.data.samplers import Sampler
from metadeconf.training.batches import is_stackable, stacked, step_keys
from metadeconf.training.hosts import from_first_host


class Stepper(abc.ABC):
    """Takes outer steps in chunks, called dispatches, whose length adapts to the time per step.

    The result does not depend on the lengths.

    Args:
        on_steps: Called after each dispatch with the number of steps that it took.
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
        """Returns a state whose buffers `_dispatch` may donate, and so overwrite."""
        return _copied(state)

    @abc.abstractmethod
    def _dispatch(self, state: State, totals: Info, stop: int) -> tuple[State, Info]:
        """Steps until `stop` at most, and adds each step's info to the `totals`."""


class CompiledStepper(Stepper):
    """Samples the batches and takes the steps inside one compiled loop.

    Args:
        tasks: The number of tasks in a batch.
        program: A compiled `take_steps` for this learner and `tasks`, if threads share one. It must
            not donate the state.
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
        super().__init__(learner, on_steps)
        self._tasks, self._inputs = tasks, copied_to(learner.devices, (sampler, key))
        self._program = program or functools.partial(_sampled_steps, learner, tasks)
        self._donates = program is None

    def _prepared(self, state: State, totals: Info) -> State:
        if not self._donates:
            return state
        return self._dispatch(_copied(state), totals, int(state.step))[0]  # This only compiles.

    def _dispatch(self, state: State, totals: Info, stop: int) -> tuple[State, Info]:
        return _call_loop(functools.partial(self._program, *self._inputs), state, totals, stop)


class HostStepper(Stepper):
    """Takes steps on batches from a Python iterator, drawing the next while the device works.

    Small batches are stacked for a compiled loop. Each of the others gets a call of `meta_step`.
    """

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
        for alone, group in itertools.groupby(
            batches, functools.partial(self._needs_separate_call, state)
        ):
            if not np.isfinite(totals).all():
                break
            if alone:
                for batch in group:
                    state, info = meta_step(learner, state, _step_key(self._key, step), batch)
                    totals, step = _added(totals, info), step + 1
            else:
                for stack, count in stacked(group):
                    step += count
                    loop = functools.partial(_stacked_steps, learner, stack, self._key)
                    state, totals = _call_loop(loop, state, totals, step)
        return state, totals

    def _needs_separate_call(self, state: State, batch: Episodes) -> bool:
        """Tells whether a batch needs a separate call of `meta_step`, outside the compiled loop."""
        # Inside a loop, JAX could not name the operation that gave a NaN.
        debugging = any(jax.config.values[f"jax_debug_{name}"] for name in ("nans", "infs"))
        return (
            debugging or not is_stackable(batch) or thread_shares(self._learner, state, batch) > 1
        )


def _call_loop(
    loop: Callable[..., Any], state: State, totals: Info, stop: int
) -> tuple[State, Info]:
    """Calls a compiled loop with the constants apart, so that only the state is donated."""
    stepped, totals = loop(state.constants, state.replace(constants=None), totals, stop)
    return with_unchanged_constants(stepped, state.constants), totals


def take_steps(
    learner: Learner,
    tasks: int,
    sampler: Sampler,
    key: jax.Array,
    constants: Any,
    state: State,
    totals: Info,
    stop: int,
) -> tuple[State, Info]:
    """Samples batches and takes outer steps until the step `stop`, in a loop that can be jitted.

    `state` comes without its `constants`, so that it can be donated. Returns the state, with only
    the constants that changed, and the `totals` with each step's info added.
    """

    def take_step(state: State, sampler: Sampler, key: jax.Array) -> tuple[State, Info]:
        sample_key, step_key = step_keys(key, state.step)
        on_batch = functools.partial(meta_step, learner, state, step_key)
        return sampler.on_batch(on_batch, sample_key, tasks, learner.devices)

    loop = functools.partial(_loop, take_step)
    return on_mesh(learner, loop, state.replace(constants=constants), totals, stop, sampler, key)


_sampled_steps = Program(take_steps, CompileEffort.LOOP, static_argnums=(0, 1), donate_argnums=5)


@program(CompileEffort.LOOP, static_argnums=0, donate_argnums=4)
def _stacked_steps(
    learner: Learner,
    stack: Episodes,
    key: jax.Array,
    constants: Any,
    first: State,
    totals: Info,
    stop: int,
) -> tuple[State, Info]:
    """Works like `take_steps`, but reads one batch for each step from a `stack`."""

    def take_step(state: State, stack: Any, key: jax.Array, start: jax.Array) -> tuple[State, Info]:
        batch = jax.tree.map(lambda leaf: leaf[state.step - start], stack)
        return meta_step(learner, state, step_keys(key, state.step)[1], batch)

    loop, first = functools.partial(_loop, take_step), first.replace(constants=constants)
    return on_mesh(learner, loop, first, totals, stop, stack, key, first.step)


def _loop(
    take_step: Callable[..., tuple[State, Info]], state: State, totals: Info, stop: int, *given: Any
) -> tuple[State, Info]:
    """Repeats `take_step(state, *given)` until the step `stop`, or a value that is not finite.

    The loop carries only the constants that a step changes, and returns those by name.
    """
    constants = state.constants

    def advanced(carried: State) -> tuple[State, Info]:
        stepped, info = take_step(with_unchanged_constants(carried, constants), *given)
        return stepped.replace(constants=differing(stepped.constants, constants)), info

    def unfinished(carry: tuple[State, Info]) -> jax.Array:
        state, totals = carry
        return (state.step < stop) & jnp.isfinite(jnp.stack(totals)).all()

    def step(carry: tuple[State, Info]) -> tuple[State, Info]:
        state, info = advanced(carry[0])
        return state, _added(carry[1], info)

    later, _ = jax.eval_shape(advanced, state.replace(constants={}))
    named = by_name(constants)
    state = state.replace(constants={name: named[name] for name in later.constants})
    # An optimizer may widen its state in the first step, and a loop's types must not change.
    state = jax.tree.map(lambda leaf, like: _as_type(leaf, like.dtype), state, later)
    return jax.lax.while_loop(unfinished, step, (state, totals))


def _as_type(leaf: jax.Array, dtype: Any) -> jax.Array:
    """Casts a leaf to `dtype`, unless it has that dtype already."""
    return leaf if leaf.dtype == dtype else leaf.astype(dtype)


def _copied(state: State) -> State:
    """Copies a state so that it can be donated. Constants are never donated, so they are shared."""
    return _copied_arrays(state.replace(constants=None)).replace(constants=state.constants)


@program(CompileEffort.BRIEF)
def _copied_arrays(tree: Any) -> Any:
    """Copies every leaf of a pytree in one compiled call."""
    return jax.tree.map(jnp.copy, tree)


@jax.jit
def _step_key(key: jax.Array, step: int) -> jax.Array:
    """Returns the key that `meta_step` takes at an outer step."""
    return step_keys(key, step)[1]


@jax.jit
def _added(totals: Info, info: Info) -> Info:
    """Adds one step's info to the running totals, in float32."""
    return optax.tree.add(totals, optax.tree.cast(info, jnp.float32))
