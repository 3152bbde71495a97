"""A workload in metadeconf, through the public `meta_step` or the compiled loop of `md.train`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import linen as nn

import metadeconf as md
from experiments.harness.machine import devices_for, split_cpu
from experiments.speed import jax_machine
from experiments.speed.workloads import INNER_RATE, OUTER_RATE, Workload
from metadeconf._engine.speed.devices import copied_to, full_precision_matmuls
from metadeconf.training.stepper import CompiledStepper

accelerator_bytes = jax_machine.accelerator_bytes


def initial_weights(workload: Workload) -> Any:
    """Returns the weights that every contender starts from, as NumPy arrays."""
    state = md.init(learner_for(workload), jax.random.key(0), workload.episodes())
    return jax.device_get(state.params["weights"])


def prepare(
    workload: Workload,
    weights: Any,
    *,
    as_in_experiments: bool = True,
    convolution: Callable[..., jax.Array] | None = None,
    **options: Any,
) -> Callable[[int], float]:
    """Returns a function that takes a given number of outer steps, and returns their loss.

    Args:
        workload: The network and the batch of tasks.
        weights: The initial weights. If None, the learner initialises them.
        as_in_experiments: Whether to run as the experiments do, with CPU cores as separate devices
            and the steps in the compiled loop of `md.train`. The loss is then the mean over the
            steps. Otherwise each step is a call of `md.meta_step`, and the loss is the last one.
        convolution: Replaces the convolution that the library would choose.
        **options: Passed to `learner_for`.
    """
    if as_in_experiments:
        split_cpu(workload.tasks, workload.devices)
        # The peers get one accelerator.
        max_devices = workload.devices if jax.default_backend() == "cpu" else 1
        options["devices"] = devices_for(workload.tasks, max_devices)
    learner, episodes = learner_for(workload, **options), workload.episodes()
    if learner.head.groups > 1:  # The synthetic rows have no bins, so their inputs decide them.
        inputs = (jax.tree.leaves(rows.x)[0] for rows in episodes)
        bins = (x.reshape(*x.shape[:2], -1).argmax(-1) for x in inputs)
        episodes = md.Episodes._make(
            rows._replace(bins=row_bins % learner.head.groups)
            for rows, row_bins in zip(episodes, bins, strict=True)
        )
    state = md.init(learner, jax.random.key(0), episodes)
    if weights is not None:
        state = state.replace(params=state.params | {"weights": weights})
    state, key, episodes = copied_to(
        learner.devices, jax.device_put((state, jax.random.key(0), episodes))
    )
    stepper = CompiledStepper(learner, _SameBatch(episodes), key, workload.tasks, lambda _: None)

    def call_by_call(state: md.State, count: int) -> tuple[md.State, Any]:
        for _ in range(count):
            state, info = md.meta_step(learner, state, key, episodes)
        return state, info.loss

    def in_one_loop(state: md.State, count: int) -> tuple[md.State, Any]:
        state, means, _ = stepper.advance(state, int(state.step) + count)
        return state, means.loss

    def take_steps(count: int) -> float:
        nonlocal state
        interceptor = functools.partial(_with_convolution, convolution)
        convolution_override = (
            nn.intercept_methods(interceptor) if convolution else contextlib.nullcontext()
        )
        with full_precision_matmuls(), convolution_override:
            state, loss = (in_one_loop if as_in_experiments else call_by_call)(state, count)
        return float(loss)

    return take_steps


class _SameBatch(md.data.Sampler):
    """A sampler that returns the same batch of tasks at every step."""

    episodes: md.Episodes

    traceable = True

    def sample(self, key: jax.Array, tasks: int) -> md.Episodes:
        # The barrier ties the batch to the step's key, so that steps share no work on it.
        return jax.lax.optimization_barrier((self.episodes, key))[0]


def _with_convolution(
    convolve: Any, call: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    """Intercepts a Flax method call, and makes every `nn.Conv` use `convolve`."""
    if isinstance(context.module, nn.Conv):
        object.__setattr__(context.module, "conv_general_dilated", convolve)
    return call(*args, **kwargs)


def learner_for(
    workload: Workload, *, multi_step: bool = False, remat: bool = False, **options: Any
) -> md.Learner:
    """Builds the workload's learner, passing any other `options` to `md.learner`.

    With `multi_step`, the outer loss is the mean of the query losses after every inner step.
    """
    steps = workload.inner_steps
    return md.learner(
        workload.network.module(),
        md.regression() if workload.ways is None else md.classification(workload.ways),
        optimizer=optax.adam(OUTER_RATE),
        inner=md.InnerLoop(
            steps, INNER_RATE, step_weights=[1 / steps] * steps if multi_step else None, remat=remat
        ),
        transductive=True,
        **options,
    )
